"""What the parts of a cluster say to each other. Only `requests` needs pydantic."""
