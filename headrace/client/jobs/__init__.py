"""Jobs: a file of requests in, and a file of results out."""
