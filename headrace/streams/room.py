"""Makes room in a full Redis, at the cost of the streams that finished first."""

from redis.asyncio import Redis

from headrace.streams.keys import Keyspace

_MOST_STREAMS = 20_000  # looked at in one go
_GRACE_S = 5  # for a finished stream's readers


async def drop_finished_streams(redis: Redis, keyspace: Keyspace) -> None:
    """The older half of them."""
    prefix, stream_ids = keyspace.channel(""), []
    async for key in redis.scan_iter(f"{prefix}*:state", count=2000):
        stream_ids.append(key.decode().removeprefix(prefix).removesuffix(":state"))
        if len(stream_ids) == _MOST_STREAMS:
            break
    async with redis.pipeline(transaction=False) as asking:
        for stream_id in stream_ids:
            asking.hexists(state := keyspace.keys(stream_id)[0], "done")
            asking.ttl(state)
        answers = await asking.execute()
    finished = sorted(
        (ttl, stream_id)
        for stream_id, is_done, ttl in zip(stream_ids, answers[::2], answers[1::2], strict=True)
        if is_done and ttl <= keyspace.finished_ttl_s - _GRACE_S
    )
    if keys := [key for _, each in finished[: (len(finished) + 1) // 2] for key in keyspace.keys(each)]:
        await redis.delete(*keys)
