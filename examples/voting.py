"""Self-consistency: samples nine answers, and stops as soon as one has a majority.

python examples/voting.py http://127.0.0.1:8000
"""

import sys
from collections import Counter

from headrace import Client

votes: Counter[str] = Counter()
sampling = {"n": 9, "seed": 1, "temperature": 0.5, "regex": " [0-9]{1,2}"}
with Client(sys.argv[1]) as client, client.fan_out("The number of days in a week is", **sampling) as streams:
    for result in streams.as_completed():
        votes[result.text.strip()] += 1
        if max(votes.values()) > len(streams) // 2:
            break  # leaving the block cancels the rest
print("Answer: {} with {} votes".format(*votes.most_common(1)[0]))
