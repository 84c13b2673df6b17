"""Takes a prompt's blocks through the tiers below the device."""

from headrace.protocol.blocks import BLOCK_SIZE
from tests.engine.driving import assert_same, make_engine, make_sequence, random_ids, run

PROMPT = random_ids(75, seed=3)
NUM_CACHED = 4 * BLOCK_SIZE


class LocalPeer:
    """Another engine of this process."""

    name, is_optional = "peer", True

    def __init__(self, engine, hashes):
        self.reader, self.is_closed = engine.tiers.reader, False
        self.held = [
            set(group.needed_at(hashes, [self.reader.depth(hashes)])) for group in engine.cache.groups
        ]

    def stored(self, group):
        return self.held[group]

    def fetch(self, chunks):
        for chunk in chunks:
            yield self.reader.read(chunk.group, chunk.hashes)

    def close(self):
        self.is_closed = True


def make_request(prompt=PROMPT, max_tokens=3):
    return make_sequence("request", prompt, max_tokens, seed=7, logprobs=3)


def forget_device(engine):
    """Its memory is overwritten too, so that nothing is right by having stayed."""
    flush_disk(engine)
    engine.cache.clear()
    engine.runner.device.synchronize()
    for planes in engine.runner.copier._planes:
        for plane in planes:
            plane.fill_(0x7B)


def flush_disk(engine):
    if engine.tiers.disk:
        engine.tiers.disk._writer.result()


def unlock_folder(engine):
    """As the end of its process would."""
    engine.tiers.disk._lock_file.close()


def hit_tokens(engine):
    counts = engine.tiers.meter.counts()
    return {
        key.split()[1]: count for key, count in counts.items() if key.startswith("tier_hit_tokens") and count
    }


def assert_same_from_every_tier(model, folder, **settings):
    """From host memory, from a peer's, and from the disk after a restart."""
    settings |= {"kv_cache_tokens": 256, "max_num_seqs": 1}
    first = make_engine(model, kv_offloading_size=0.02, kv_offloading_dir=str(folder), **settings)
    computed = run(first, make_request())
    forget_device(first)
    unlock_folder(first)
    pulling, restarted = (
        make_engine(model, **settings),
        make_engine(model, kv_offloading_dir=str(folder), **settings),
    )
    for tier, engine in {"peer": pulling, "host": first, "disk": restarted}.items():
        sequence = make_request()
        sequence.peer = LocalPeer(first, sequence.block_hashes()) if tier == "peer" else None
        assert_same(run(engine, sequence), computed)
        assert sequence.num_cached_tokens == NUM_CACHED and hit_tokens(engine) == {tier: NUM_CACHED}
