"""Decides which replica runs a stream. Start at `policy.py`."""
