"""Finds the longest prefix from which every cache group can resume, in the pools or in the offload tiers."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.tokens import SequenceTokens


class PrefixHit(NamedTuple):
    length: int
    paged_length: int  # what the paged groups have, so where the prompt diverges from the earlier ones
    needs_load: bool = False  # whether some of its blocks are only in a tier


def longest_hit(
    pools: Sequence[BlockPool], tokens: SequenceTokens, max_hit: int, stored: Sequence[Container[bytes]] = ()
) -> PrefixHit:
    """`stored` has the hashes that the tiers hold, by cache group.

    In each group, a hit takes the pool's blocks up to the first that is missing, and the rest from the tiers.
    """
    paged = [pool for pool in pools if pool.kind.name == "paged"]
    others = [pool for pool in pools if pool.kind.name != "paged"]
    sources = [[pool.cached_hashes, *stored[pool.index : pool.index + 1]] for pool in pools]
    for pool in paged:
        length, size = 0, pool.block_tokens
        for hashes in sources[pool.index]:
            while length + size <= max_hit and tokens.block_hash(length + size) in hashes:
                length += size
        max_hit = length

    def resumable(pool: BlockPool, length: int) -> int:
        return max(_resumable(pool, hashes, tokens, length) for hashes in sources[pool.index])

    alignment = pools[0].hit_alignment
    hit = paged_hit = max_hit - max_hit % alignment
    while (lower := min([resumable(pool, hit) for pool in others], default=hit)) < hit:
        hit = lower - lower % alignment
    return PrefixHit(hit, paged_hit if paged else 0)


def block_ends(pool: BlockPool, length: int) -> range:
    """Where the blocks end that a group needs in order to resume after `length` tokens."""
    size = pool.block_tokens
    if pool.kind.name == "recurrent":
        return range(max(length, size), length + 1, size)
    return range((pool.window_start(length) // size + 1) * size, length + 1, size)


def _resumable(pool: BlockPool, hashes: Container[bytes], tokens: SequenceTokens, length: int) -> int:
    """`length` if a windowed or recurrent group can resume there, or else a shorter length to try."""
    size = pool.block_tokens
    if not pool.kind.window:
        return next((end for end in range(length, 0, -size) if tokens.block_hash(end) in hashes), 0)
    missing = (end for end in reversed(block_ends(pool, length)) if tokens.block_hash(end) not in hashes)
    return next(missing, length + size) - size
