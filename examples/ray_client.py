"""Streams an answer over Ray Client, then uses the same client inside Ray tasks.

python examples/ray_client.py ray://HEAD:10001
"""

import sys

import ray

from headrace import Client


@ray.remote(num_cpus=0)
def capital(client: Client, country: str) -> str:
    return client.generate(f"The capital of {country} is", max_tokens=1, temperature=0).text


with Client(sys.argv[1]) as client:
    for piece in client.stream(messages="Why is the sky blue?", max_tokens=20):
        print(piece, end="", flush=True)
    print("\n", ray.get([capital.remote(client, country) for country in ("France", "Japan")]))
