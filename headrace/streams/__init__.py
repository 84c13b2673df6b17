"""Streams in Redis: the stored request, the replay log, and the pub/sub channel."""
