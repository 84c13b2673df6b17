"""What runs inside a replica actor: the engine's thread, and the way from its tokens to Redis."""
