"""Starts Headrace: the Serve application, and the embedded Ray and Redis under it."""
