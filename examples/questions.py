"""Asks several questions about one document, which each replica reads only once.

python examples/questions.py http://127.0.0.1:8000
"""

import sys

from headrace import Client

DOCUMENT = """A headrace is the channel that brings water to a mill's wheel. The water leaves by the tailrace.
A sluice gate at the top of the headrace lets the miller stop the wheel. Most wheels were made of oak."""
QUESTIONS = ["What is a headrace?", "How is the wheel stopped?", "What were wheels made of?"]

with Client(sys.argv[1]) as client:
    streams = client.fan_out(context=DOCUMENT, questions=QUESTIONS, max_tokens=20, temperature=0)
    for result in streams.as_completed():
        print(f"{QUESTIONS[result.index]} {result.text} ({result.usage.cached_tokens} tokens cached)")
