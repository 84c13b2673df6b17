"""Adds a column of generated text to a Ray Data set. Needs `pip install 'ray[data]'`.

python examples/ray_data.py
"""

from typing import Any

import ray.data

from headrace import Client


class AddCapitals:
    def __init__(self, client: Client) -> None:
        self._client = client

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        prompts = [f"The capital of {country} is" for country in batch["country"]]
        with self._client.fan_out(prompts, max_tokens=1, temperature=0, priority=1) as streams:
            return batch | {"capital": [result.text.strip() for result in streams.results()]}


client = Client("auto")
countries = ray.data.from_items([{"country": each} for each in ("France", "Italy", "Japan")])
print(countries.map_batches(AddCapitals, fn_constructor_args=[client], batch_size=64).take_all())
