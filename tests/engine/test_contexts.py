from headrace.engine.block_pool import BlockPool
from headrace.engine.contexts import Contexts


def cache(pool, *hashes):
    for block_hash in hashes:
        pool.publish(block := pool.allocate(), block_hash)
        pool.release([block])


def test_a_live_keys_blocks_go_last_until_every_key_has_let_go():
    pool = BlockPool(3)
    contexts = Contexts([pool], ttl_s=3600)
    cache(pool, b"shared")
    contexts.keep("alice", [[b"shared"]])
    contexts.keep("bob", [[b"shared"]])
    contexts.release("alice")
    cache(pool, b"1", b"2", b"3", b"4")
    assert set(pool.hashes()) == {b"shared", b"3", b"4"}
    contexts.release("bob")
    cache(pool, b"5", b"6", b"7")
    assert b"shared" not in pool.hashes()


def test_kept_blocks_still_make_room():
    pool = BlockPool(2)
    cache(pool, b"head", b"tail")
    Contexts([pool], ttl_s=3600).keep("alice", [[b"head", b"tail"]])
    pool.allocate()
    assert pool.hashes() == [b"head"]


def test_keys_expire_and_are_bounded():
    pool = BlockPool(2)
    cache(pool, b"block")
    Contexts([pool], ttl_s=0).keep("alice", [[b"block"]])
    assert pool.num_kept == 0
    contexts = Contexts([pool], ttl_s=3600)
    for number in range(11_000):
        contexts.keep(str(number), [[]])
    assert len(contexts) == 10_000
