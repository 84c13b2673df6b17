"""Ray Serve deployments. Ray is here; the logic is in the library."""
