"""The tiers below the device: host memory, a disk, and other replicas. Start at `tiers.py`."""
