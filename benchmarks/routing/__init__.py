"""Measures the router: in a simulator, against round robin on a live cluster, and under load."""
