"""What layers declare about their caches.

Layers with the same kind of cache form a cache group, which has one pool of blocks. The KV cache manager
and the planner of KV transfers go by these declarations, and know nothing about models.

If a model has several groups, their pools share one allocation on each rank, which is called the arena. It is
cut into pages, and a page is lent to one group at a time. Each pool is a view of the whole arena, so block
numbers of different groups can name the same bytes.
"""

import bisect
import functools
import sys
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

ZERO_STATE = -1  # in place of a recurrent block: the sequence starts here, from a state of zeros
INDEX_KEY = "index_key"  # the name of every part that an indexer scores, which takes scratch memory on a GPU
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e4m3fnuz": 1}
# A prefix hit ends at a block boundary of every group, so a compressed block spans no more tokens than this.
_MAX_COMPRESSED_BLOCK_TOKENS = 256


class CacheKind(Struct, frozen=True, order=True, omit_defaults=True):
    """What a cache group's blocks hold, and so where a sequence can resume from the prefix cache.

    paged: a block holds the KV of consecutive tokens. A sequence resumes after any unbroken run of blocks.
    windowed: the same, but attention reads only the last `window` tokens, the newest one included.
    recurrent: a block holds the whole state after some token. A sequence resumes only at that token.

    A paged cache is compressed if one entry stands for several tokens. Entry j then covers the positions from
    `j * tokens_per_entry`, and is written by the last of them.
    """

    name: Literal["paged", "windowed", "recurrent"]
    window: int = field(default_factory=int)  # with a factory, even 0 is sent to P/D peers
    tokens_per_entry: int = 1

    def __str__(self) -> str:
        if self.tokens_per_entry > 1:
            return f"{self.name} ({self.tokens_per_entry} tokens an entry)"
        return f"{self.name} ({self.window} tokens)" if self.window else self.name

    def block_entries(self, block_size: int) -> int:
        """The entries that a block has on one rank under --block-size, which are its parts' `rows`."""
        most = max(block_size, _MAX_COMPRESSED_BLOCK_TOKENS) // self.tokens_per_entry
        return max(min(block_size, most), 1)

    def block_tokens(self, block_size: int, dcp_size: int = 1) -> int:
        """The positions that a block spans, over all the ranks that split it."""
        return self.block_entries(block_size) * self.tokens_per_entry * dcp_size


class CachePart(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An array that one layer has in every block, such as its keys. It is a dense [rows, heads, width].

    P/D peers exchange this and `PoolLayout`, so their field names are part of the layout version.
    """

    kind: CacheKind
    layer: int  # counted over the whole model, and not within a pipeline stage
    name: str
    dtype: str  # a key of ITEM_BYTES
    rows: int  # `kind.block_entries`, or a constant for recurrent parts
    first_head: int  # this rank's first of `total_heads`; ranks that replicate a head have the same range
    heads: int
    total_heads: int
    width: int  # head_dim for attention; the last axis of a recurrent state
    for_drafter: bool = False  # if so, wrong contents can spoil drafts, but never a token

    @property
    def nbytes(self) -> int:
        return self.rows * self.heads * self.width * ITEM_BYTES[self.dtype]


class PoolLayout(Struct, frozen=True, kw_only=True):
    """One rank's memory for one cache group. Its address never changes.

    The layout is block-major: part i of block b is at `address + b * block_bytes + offsets[i]`. A block may
    end in padding, and pools that share an arena have the same address.

    Under decode context parallelism (DCP) a paged block has `rows * context_size` entries, of which this
    rank holds the run of `rows` that starts at `rows * context_rank`.
    """

    kind: CacheKind
    parts: tuple[CachePart, ...]  # empty on a pipeline stage that has no layer of this kind
    offsets: tuple[int, ...]
    block_bytes: int
    blocks: int
    address: int
    device: str
    context_rank: int = 0
    context_size: int = 1
    shared_path: str | None = None  # where a process on this host can map a CPU pool from


class CacheGroup(Struct, frozen=True, kw_only=True):
    """The scheduler's view of one cache group, which is the same on every rank."""

    kind: CacheKind
    blocks: int  # the most that can be in use at once
    block_tokens: int  # positions that a block spans; recurrent snapshots fall on multiples of it
    shared_pages: int = 0  # the arena's size, or 0 if the group has memory of its own
    blocks_per_page: int = 1
    reserved_pages: int = 0  # how many pages the other groups must always leave to this one
    states_per_sequence: int = 0  # the recurrent blocks with which a running sequence is never held up
    num_records: int = 0  # with ReplaySSM: how many tokens each running sequence's ring of records holds

    @property
    def addressable_blocks(self) -> int:
        """Block numbers are below this."""
        return self.shared_pages * self.blocks_per_page or self.blocks

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_tokens)

    def pages_for(self, blocks: int) -> int:
        return -(-blocks // self.blocks_per_page)


def fit_together(groups: Sequence[CacheGroup], blocks: Sequence[int], live_pages: Sequence[int] = ()) -> bool:
    """Whether each group can have that many blocks in use, if they are spread over at least `live_pages`."""
    pages = 0
    for group, count, live in zip(groups, blocks, live_pages or [0] * len(groups), strict=True):
        if count > group.blocks:
            return False
        if group.shared_pages:
            pages += max(group.pages_for(count), live, group.reserved_pages)
    return pages <= max(group.shared_pages for group in groups)


def disjoint_blocks(groups: Sequence[CacheGroup], counts: Sequence[int]) -> list[range]:
    """For plans that no scheduler makes: that many blocks of each group, of which no two overlap."""
    ranges, page = [], 0
    for group, count in zip(groups, counts, strict=True):
        first = page * group.blocks_per_page if group.shared_pages else 0
        ranges.append(range(first, first + count))
        page += group.pages_for(count) if group.shared_pages else 0
    return ranges


def window_blocks(kind: CacheKind, block_tokens: int) -> int:
    """The most blocks that one token's sliding window touches."""
    return -(-(kind.window - 1) // block_tokens) + 1


def capacity(groups: Sequence[CacheGroup]) -> int:
    """The longest sequence that fits these groups if nothing else is running."""

    def longest(group: CacheGroup) -> int:
        if group.kind.name == "recurrent":
            return sys.maxsize if group.blocks >= 2 else 0
        if group.kind.window and group.blocks >= window_blocks(group.kind, group.block_tokens):
            return sys.maxsize
        return group.blocks * group.block_tokens

    return min(paged_capacity(groups), *map(longest, groups))


def paged_capacity(groups: Sequence[CacheGroup]) -> int:
    """How many tokens the paged groups hold. If there are several, each token takes room in all of them."""
    alone = [group.blocks * group.block_tokens for group in groups if group.kind.name == "paged"]
    return _joint_capacity(tuple(groups), min(alone)) if len(alone) > 1 else min(alone, default=sys.maxsize)


@functools.cache  # every request asks for it
def _joint_capacity(groups: tuple[CacheGroup, ...], most: int) -> int:
    def too_long(length: int) -> bool:
        return not fit_together(groups, [g.blocks_for(length) * (g.kind.name == "paged") for g in groups])

    return bisect.bisect_left(range(1, most + 1), True, key=too_long)
