"""Targets that are libraries, each in a process of its own. See `protocol`."""
