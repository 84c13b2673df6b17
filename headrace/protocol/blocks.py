"""The chained block hash, shared by the prefix cache and the router."""

import json
import struct
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from headrace.protocol.spec import PromptImage

BLOCK_SIZE = 16
HASH_VERSION = 1  # of this file's hashes, which a report states
_STRIDE = 8  # an estimate looks at one block in so many
_pack_block = struct.Struct(f"<{BLOCK_SIZE}I").pack


def root_hash(fingerprint: str, cache_salt: str = "", weights: str = "", adapter: str = "") -> bytes:
    """The parent of a sequence's first block. The last two are keys in the registry."""
    parts = [fingerprint, cache_salt, weights, adapter] if weights or adapter else [fingerprint, cache_salt]
    return blake2b(json.dumps(parts).encode(), digest_size=16).digest()


def long_root_hash(root: bytes) -> bytes:
    """For a sequence beyond its model's short context, whose keys have other rotary factors."""
    return blake2b(root + b"long", digest_size=16).digest()


def context_of(context_key: str) -> str:
    """Stands for the key inside the cluster. The default key has none."""
    return context_key and blake2b(context_key.encode(), digest_size=16).hexdigest()


def hash_blocks(
    parent: bytes, token_ids: Sequence[int], images: Sequence[PromptImage] = (), first: int = 0
) -> list[bytes]:
    """One hash per full block from position `first` on. Each covers its content and all that came before."""
    hashes = []
    for start in range(first, len(token_ids) - BLOCK_SIZE + 1, BLOCK_SIZE):
        block = _pack_block(*token_ids[start : start + BLOCK_SIZE])
        for image in images:
            if start <= image.start < start + BLOCK_SIZE:
                block += image.digest.encode()
        parent = blake2b(parent + block, digest_size=16).digest()
        hashes.append(parent)
    return hashes


def is_sampled(block_hash: bytes) -> bool:
    """Of the tiers below the device, the router hears only of these blocks: about one in eight."""
    return block_hash[1] % _STRIDE == 0


def distinct_tokens(prompts: Iterable[list[bytes]], beside: Iterable[list[bytes]] = ()) -> int:
    """Roughly, from their block hashes. A shared prefix counts once, and not at all if it is in `beside`."""
    own, others = (
        {each for hashes in part for each in hashes[_STRIDE - 1 :: _STRIDE]} for part in (prompts, beside)
    )
    return len(own - others) * _STRIDE * BLOCK_SIZE
