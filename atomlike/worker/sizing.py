"""Sizes a rank's KV cache from its free memory and, if several groups share it, cuts it into pages.

This module loads no torch, so that `atomlike plan` can apply the same rules to a recipe.
"""

import bisect
import itertools
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from atomlike.config import EngineConfig
from atomlike.distributed import SEND_BUFFERS
from atomlike.errors import ConfigError
from atomlike.protocol.cache_spec import CacheGroup, CacheKind, CachePart, window_blocks

CPU_STEP_TOKENS, GPU_STEP_TOKENS = 512, 16384  # the defaults of --max-num-batched-tokens
CPU_WORKING_BYTES = 256 << 20  # kept free for a step's activations
# The shares of a host's free memory that the pools should take, and may take. Other programs need some too.
CPU_SHARES = 0.5, 0.9
_ALIGNMENT = 64
_MAX_BLOCKS = 1 << 22
_MAX_SLOTS = 1 << 31  # `slot_mapping` is int32
# A page holds several of the largest blocks, up to this many, only if that is needed to keep padding small.
_MAX_LARGE_BLOCKS_PER_PAGE = 8
_SMALL_PADDING = 1 / 16
_BLOCKS_PER_SNAPSHOT = 16  # the cache takes no more memory than it needs for snapshots this close together
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankMemory:
    """The bytes that one rank has for pools, and those that a block of each kind takes on that rank."""

    preferred: int  # what the pools should take; on a GPU this equals `most`
    most: int  # what they may take, if one full context or --num-kv-blocks needs it
    block_bytes: Sequence[tuple[CacheKind, int]]
    record_bytes: int = 0  # of one token's ReplaySSM records; 0 on every rank turns ReplaySSM off


@dataclass(frozen=True)
class PoolSizes:
    groups: tuple[CacheGroup, ...]
    max_num_seqs: int
    max_model_len: int


def cache_dtype(setting: str, weight_dtype: str, arch: str) -> str:
    """The type that --kv-cache-dtype stands for on the architecture `arch`. gfx942 has its own FP8."""
    if setting == "fp8":
        return "float8_e4m3fnuz" if arch.startswith("gfx94") else "float8_e4m3fn"
    return {"auto": weight_dtype, "bf16": "bfloat16"}.get(setting, setting)


def intermediates_held(received: int, sent: int) -> int:
    """The bytes of intermediate tensors that a pipeline stage holds, if it receives and sends so many.

    A received tensor is held twice: in the buffer that receives it, and as the model's input.
    """
    return 2 * received + SEND_BUFFERS * sent


def num_records(config: EngineConfig, depth: int) -> int:
    """The length of a ring of ReplaySSM records. Without drafts there is nothing to save, so it is 0.

    The ring holds the steps in flight, as many again that are being folded in, and two more, because a fold
    that stops at a block boundary leaves some behind.
    """
    num_steps = 2 * _decodes_in_flight(config, depth) + 2
    return num_steps * (1 + config.num_speculative_tokens) if config.method else 0


def _decodes_in_flight(config: EngineConfig, depth: int) -> int:
    """Of one sequence. In a pipeline, its next step waits for its token."""
    return depth if config.pipeline_parallel_size == 1 else 1


def separate_groups(
    config: EngineConfig, parts: Sequence[CachePart], num_tokens: int, num_records: int = 0
) -> tuple[CacheGroup, ...]:
    """For steps that only measure: groups that share no arena, each with room for so many tokens."""
    sizes = {part.kind: _block_tokens(config, part.kind) for part in parts}
    return tuple(
        CacheGroup(kind=kind, blocks=-(-num_tokens // size), block_tokens=size, num_records=num_records)
        for kind, size in sorted(sizes.items())
    )


def _block_tokens(config: EngineConfig, kind: CacheKind) -> int:
    return kind.block_tokens(config.block_size, config.decode_context_parallel_size)


def part_offsets(parts: Iterable[CachePart]) -> list[int]:
    """The byte offset of each part in a block, followed by the block's size."""
    return list(itertools.accumulate((part.nbytes + -part.nbytes % _ALIGNMENT for part in parts), initial=0))


def block_bytes(parts: Sequence[CachePart]) -> list[tuple[CacheKind, int]]:
    kinds = sorted({part.kind for part in parts})
    return [(kind, part_offsets(part for part in parts if part.kind == kind)[-1]) for kind in kinds]


def block_strides(groups: Sequence[CacheGroup], block_bytes: Sequence[tuple[CacheKind, int]]) -> list[int]:
    """For each group, the bytes from one block to the next on a rank, or 0 if it has no such layer."""
    sizes = dict(block_bytes)
    page = _page_bytes({group.kind: group.blocks_per_page for group in groups}, block_bytes)
    return [
        page // group.blocks_per_page
        if group.shared_pages and group.kind in sizes
        else sizes.get(group.kind, 0)
        for group in groups
    ]


def _page_bytes(per_page: Mapping[CacheKind, int], block_bytes: Sequence[tuple[CacheKind, int]]) -> int:
    """The smallest page on a rank that holds each group's blocks, all of them aligned."""
    size = max((per_page[kind] * size for kind, size in block_bytes), default=0)
    slots = math.lcm(*(per_page[kind] for kind, _ in block_bytes))
    return size if slots == 1 else size + -size % (slots * _ALIGNMENT)


def _blocks_per_page(ranks: Sequence[RankMemory]) -> dict[CacheKind, int]:
    """How many blocks of each kind fill a page about equally. This is the same on every rank.

    The stages of a pipeline have blocks of different sizes. What counts for each kind is the rank whose
    memory its blocks use up first, since padding on any other rank takes only memory that is left over.
    """
    shares: dict[CacheKind, Fraction] = {}
    for rank in ranks:
        for kind, size in rank.block_bytes:
            shares[kind] = max(shares.get(kind, Fraction()), Fraction(size, max(rank.most, 1)))

    def padding(per_page: dict[CacheKind, int]) -> float:
        filled = [count * shares[kind] for kind, count in per_page.items()]
        # A page is rounded up until all its blocks are aligned, which counts if they have no common factor.
        rounding = [
            1 - max(per_page[kind] * size for kind, size in blocks) / _page_bytes(per_page, blocks)
            for blocks in {tuple(rank.block_bytes) for rank in ranks if rank.block_bytes}
        ]
        return max(float(1 - min(filled) / max(filled)), *rounding, _SMALL_PADDING)

    # Rounding up comes first. It pads the large blocks, so the small ones stay adjacent for KV transfers.
    candidates = (
        {
            kind: rounded(count * max(shares.values()) / shares[kind])
            for kind, rounded in zip(shares, ways, strict=True)
        }
        for count in range(1, _MAX_LARGE_BLOCKS_PER_PAGE + 1)
        for ways in itertools.product((math.ceil, math.floor), repeat=len(shares))
    )
    return min(candidates, key=padding)


def size_pools(
    config: EngineConfig,
    ranks: Sequence[RankMemory],
    max_model_len: int,
    max_num_batched_tokens: int,
    depth: int,
) -> PoolSizes:
    """Pool sizes that fit every rank, with `depth` plans in flight.

    The result's `max_model_len` and `max_num_seqs` may be lower than those that were asked for.
    """
    budget = _Budget(config, ranks, max_model_len, max_num_batched_tokens, depth)
    num_seqs = budget.num_seqs
    blocks = config.num_kv_blocks or budget.blocks(num_seqs)
    capacity = blocks * budget.block_tokens
    if capacity < max_model_len:
        if capacity == 0 or (config.max_model_len and not config.num_kv_blocks):
            advice = f"--max-model-len {capacity} would" if capacity else "nothing does"
            raise ConfigError(
                f"a context of {max_model_len} tokens does not fit the memory left for KV; {advice}"
            )
        # --num-kv-blocks wins even over an explicit --max-model-len. Both are the user's own choice, and
        # shrinking only the pool is the usual way to try an existing command line with less memory.
        warning = f"the KV pool holds {capacity} tokens, so that is the longest context, not {max_model_len}"
        if config.max_model_len:
            needed = -(-max_model_len // budget.block_tokens)
            warning += f"; --max-model-len {max_model_len} needs --num-kv-blocks {needed}"
        logger.warning(warning)
    if budget.least_pages(blocks) > budget.most_pages:
        raise ConfigError(f"--num-kv-blocks {blocks} does not fit in memory; {budget.blocks(num_seqs)} would")
    if config.num_kv_blocks:
        groups = budget.groups(min(budget.pages_beside(num_seqs, blocks), budget.most_pages), blocks, blocks)
    else:
        groups = budget.groups(budget.pages(num_seqs), blocks, sys.maxsize)
    return PoolSizes(groups, num_seqs, min(max_model_len, capacity))


class _Budget:
    """Finds the numbers of sequences and of pages that fit. With one cache group, a page is a block.

    `blocks` is always a number of attention blocks that one sequence could fill, if it ran alone. They are
    blocks of `block_tokens`, as --num-kv-blocks counts them, so a compressed group needs fewer of its own.
    """

    def __init__(
        self,
        config: EngineConfig,
        ranks: Sequence[RankMemory],
        max_model_len: int,
        max_num_batched_tokens: int,
        depth: int,
    ) -> None:
        self.kinds = sorted({kind for rank in ranks for kind, _ in rank.block_bytes})
        self.block_tokens = config.block_size * config.decode_context_parallel_size
        self._tokens_by_kind = {kind: _block_tokens(config, kind) for kind in self.kinds}
        self._ranks, self._max_num_seqs = ranks, config.max_num_seqs
        self._context_blocks = -(-max_model_len // self.block_tokens)
        self._step_blocks = depth * (max_num_batched_tokens // self.block_tokens + 1)
        drafts = config.num_speculative_tokens if config.method else 0
        drafts *= (
            _decodes_in_flight(config, depth) if config.has_drafter else 1
        )  # a proposer's do not overlap
        self._num_records = num_records(config, depth) if any(rank.record_bytes for rank in ranks) else 0
        # A sequence has its committed state, a snapshot for the prefix cache, and the states being written.
        # With ReplaySSM it writes one state at a time, and the committed one doubles as its snapshot.
        self._states_per_seq = 2 if self._num_records else 2 + depth + drafts
        self.num_seqs = self._most_seqs()
        self._num_paged = sum(kind.name == "paged" for kind in self.kinds)
        self._per_page = _blocks_per_page(ranks)
        page_bytes = [max(_page_bytes(self._per_page, rank.block_bytes), 1) for rank in ranks]
        slots = [
            count * kind.block_entries(config.block_size)
            for kind, count in self._per_page.items()
            if kind.name != "recurrent"
        ]
        addressable = _MAX_SLOTS // max(slots, default=config.block_size)
        rings = [self.num_seqs * self._num_records * rank.record_bytes for rank in ranks]
        by_rank = list(zip(ranks, rings, page_bytes, strict=True))
        self.most_pages = min(
            addressable, *(max(rank.most - used, 0) // size for rank, used, size in by_rank)
        )
        self._preferred_pages = min(
            addressable, *(max(rank.preferred - used, 0) // size for rank, used, size in by_rank)
        )

    def _most_seqs(self) -> int:
        """--max-num-seqs, or fewer if their recurrent state would take over half of the preferred memory."""

        def too_many(count: int) -> bool:
            return any(
                (count + 1) * (self._states_per_seq * size + self._num_records * rank.record_bytes)
                > rank.preferred / 2
                for rank in self._ranks
                for kind, size in rank.block_bytes
                if kind.name == "recurrent"
            )

        return max(1, bisect.bisect_left(range(1, self._max_num_seqs + 1), True, key=too_many))

    def pages(self, num_seqs: int) -> int:
        """As many as the preferred memory holds and are of use, or more if one full context needs them."""
        blocks = self._useful_blocks(num_seqs)
        useful = {kind: blocks for kind in self.kinds if kind.name != "recurrent"}
        states = (num_seqs + 1) * self._states_per_seq + blocks // _BLOCKS_PER_SNAPSHOT
        pages = min(
            self._pages_for(dict.fromkeys(self.kinds, states) | useful, blocks), self._preferred_pages
        )
        return min(max(pages, self.least_pages(min(self._context_blocks, blocks))), self.most_pages)

    def blocks(self, num_seqs: int) -> int:
        """What one sequence can fill of `pages`."""
        counts = range(1, self._useful_blocks(num_seqs) + 1)
        return bisect.bisect_right(counts, self.pages(num_seqs), key=self.least_pages)

    def least_pages(self, blocks: int) -> int:
        return self._pages_for({kind: blocks for kind in self.kinds if self._grows(kind)}, blocks)

    def pages_beside(self, num_seqs: int, blocks: int) -> int:
        """Pages for `blocks` and, beside those, for the states and windows of `num_seqs` sequences."""
        counts = dict.fromkeys(self.kinds, blocks)
        for kind in self.kinds:
            if kind.name == "recurrent":
                counts[kind] = (num_seqs + 1) * self._states_per_seq
            elif not self._grows(kind):
                running = num_seqs * (kind.window // self.block_tokens + 2) + self._step_blocks
                counts[kind] = min(blocks, 2 * running)  # the second half is for the prefix cache
        return self._pages_for(counts, blocks)

    def groups(self, pages: int, blocks: int, limit: int) -> tuple[CacheGroup, ...]:
        """The groups in an arena of `pages`. Those that grow with the context get `limit` blocks at most."""
        if len(self.kinds) == 1:
            [(kind, block_tokens)] = self._tokens_by_kind.items()
            return (
                CacheGroup(kind=kind, blocks=pages, block_tokens=block_tokens, num_records=self._num_records),
            )
        reserved = {kind: self._reserved_pages(kind, blocks) for kind in self.kinds}
        unreserved = pages - sum(reserved.values())
        most = {kind: (unreserved + reserved[kind]) * self._per_page[kind] for kind in self.kinds}
        return tuple(
            CacheGroup(
                kind=kind,
                blocks=min(most[kind], self._own_blocks(kind, limit)) if self._grows(kind) else most[kind],
                block_tokens=self._tokens_by_kind[kind],
                shared_pages=pages,
                blocks_per_page=self._per_page[kind],
                reserved_pages=reserved[kind],
                states_per_sequence=self._states_per_seq if kind.name == "recurrent" else 0,
                num_records=self._num_records if kind.name == "recurrent" else 0,
            )
            for kind in self.kinds
        )

    def _grows(self, kind: CacheKind) -> bool:
        """Whether this is a group whose blocks --num-kv-blocks counts."""
        return kind.name == ("paged" if self._num_paged else "windowed")

    def _useful_blocks(self, num_seqs: int) -> int:
        return max(min(num_seqs * self._context_blocks, _MAX_BLOCKS), 4096)

    def _own_blocks(self, kind: CacheKind, blocks: int) -> int:
        return -(-blocks * self.block_tokens // self._tokens_by_kind[kind])

    def _own_pages(self, kind: CacheKind, blocks: int) -> int:
        return -(-self._own_blocks(kind, blocks) // self._per_page[kind])

    def _pages_for(self, counts: Mapping[CacheKind, int], blocks: int) -> int:
        return sum(
            max(self._own_pages(kind, counts.get(kind, 0)), self._reserved_pages(kind, blocks))
            for kind in self.kinds
        )

    def _reserved_pages(self, kind: CacheKind, blocks: int) -> int:
        """Pages for the blocks that one sequence needs, even if each of them lies in a page of its own."""
        if kind.name == "recurrent":
            return self._states_per_seq
        blocks = min(blocks, self._context_blocks)
        if kind.name == "paged":
            # It can fill the gaps in its own pages, but another paged group's hit may hold all the rest.
            return self._own_pages(kind, blocks) if self._num_paged > 1 else 0
        window = min(window_blocks(kind, self.block_tokens), blocks)
        with_a_full_step = min(window + self._step_blocks, blocks)
        return max(window, -(-with_a_full_step // self._per_page[kind]))
