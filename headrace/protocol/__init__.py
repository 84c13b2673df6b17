"""What the parts of a cluster say to each other. Only the request bodies need pydantic."""
