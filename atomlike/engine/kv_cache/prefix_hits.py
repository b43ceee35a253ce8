"""Finds the longest prefix from which every cache group can resume, in the pools or in the offload tiers.

A prompt may have tens of thousands of blocks and the step loop waits, so hashes are tested in bulk.
"""

from collections.abc import Container, Iterable, Sequence
from itertools import compress, filterfalse
from typing import NamedTuple

from atomlike.engine.kv_cache.block_pool import BlockPool
from atomlike.engine.kv_cache.tokens import SequenceTokens

HashSets = Sequence[Container[bytes]]  # one for each place that may hold a block

_HASHED_AT_ONCE = 128  # blocks. A prompt is hashed only about as far as it hits.


class PrefixHit(NamedTuple):
    length: int
    paged_length: int  # what the paged groups have, so where the prompt diverges from the earlier ones
    needs_load: bool = False  # whether some of its blocks are only in a tier


def longest_hit(
    pools: Sequence[BlockPool], tokens: SequenceTokens, max_hit: int, stored: Sequence[HashSets] = ()
) -> PrefixHit:
    """`stored` has the hashes that each tier holds, by cache group.

    In each group, a hit takes the pool's blocks up to the first that is missing, and the rest from the tiers.
    """
    stored = stored or [()] * len(pools)
    paged = [pool for pool in pools if pool.kind.name == "paged"]
    others = [pool for pool in pools if pool.kind.name != "paged"]
    for pool in paged:
        max_hit = _num_held(pool, stored[pool.index], tokens, block_ends(pool, max_hit)) * pool.block_tokens
    alignment = pools[0].hit_alignment
    paged_hit = max_hit - max_hit % alignment

    def can_resume(length: int) -> bool:
        needed = ((pool, block_ends(pool, length)) for pool in others)
        return all(_num_held(pool, stored[pool.index], tokens, ends) == len(ends) for pool, ends in needed)

    hit = paged_hit
    if not can_resume(hit):  # so try the places at which every group has a block that ends
        lengths = range(alignment, paged_hit, alignment)
        hashes = tokens.block_hashes(lengths)
        lacking = [lacked_by([pool.cached_hashes, *stored[pool.index]], hashes) for pool in others]
        held = set(hashes).difference(*lacking)
        candidates = compress(reversed(lengths), map(held.__contains__, reversed(hashes)))
        hit = next(filter(can_resume, candidates), 0)
    return PrefixHit(hit, paged_hit if paged else 0)


def block_ends(pool: BlockPool, length: int) -> range:
    """Where the blocks end that a group needs in order to resume after `length` tokens."""
    size = pool.block_tokens
    if pool.kind.name == "recurrent":
        return range(max(length, size), length + 1, size)
    return range((pool.window_start(length) // size + 1) * size, length + 1, size)


def lacked_by(holders: HashSets, hashes: Iterable[bytes]) -> Iterable[bytes]:
    """Those of the hashes that none of the holders has."""
    for held in holders:
        hashes = filterfalse(held.__contains__, hashes)
    return hashes


def _num_held(pool: BlockPool, stored: HashSets, tokens: SequenceTokens, ends: range) -> int:
    """How many of the blocks that end at `ends` a hit can take, from the first."""
    in_pool = num_leading([pool.cached_hashes], tokens, ends)
    return in_pool + num_leading(stored, tokens, ends[in_pool:]) if stored else in_pool


def num_leading(holders: HashSets, tokens: SequenceTokens, ends: range) -> int:
    """How many of the blocks that end at `ends` come before the first that none of the holders has."""
    for start in range(0, len(ends), _HASHED_AT_ONCE):
        hashes = tokens.block_hashes(ends[start : start + _HASHED_AT_ONCE])
        if missing := next(iter(lacked_by(holders, hashes)), None):
            return start + hashes.index(missing)
    return len(ends)
