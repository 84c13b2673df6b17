"""Runs streams under faults, on real processes, and compares each with its undisturbed run."""
