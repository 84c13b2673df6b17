"""Changes what a running cluster serves: its models, their weights and adapters. Start at `manager.py`."""
