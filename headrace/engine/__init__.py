"""The decode loop, from token ids to token ids. Start at `engine.py`."""
