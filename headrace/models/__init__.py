"""Finding, loading and defining models."""
