"""A step's rows as the ops see them. All tensors are int32. T is rows, B is sequences."""

from dataclasses import dataclass

from torch import Tensor

from atomlike.protocol.cache_spec import CacheKind

PREVIOUS_ROW = -2


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where the rows live in one paged or windowed cache. Entry e of a lane is row
    `e % block_size` of block `table[lane, e // block_size]`."""

    table: Tensor  # [lanes, blocks]; entries outside a row's length or window are stale
    lanes: Tensor  # [T]; a sequence's rows are adjacent, in order of position
    lengths: Tensor  # [T]: the row attends to entries below this. Position + 1, unless DCP thins the cache
    slots: Tensor  # [T]: block * block_size + row to write the row's key to; -1: nowhere
    starts: Tensor  # [B + 1]: each sequence's first row
    max_rows: int  # bounds, known without asking the device: most rows of one sequence,
    max_length: int  # and the greatest of `lengths`


@dataclass(frozen=True, eq=False)
class RecurrentMetadata:
    """Which recurrent blocks the rows read and write. No block is both read and written."""

    reads: Tensor  # [T]: for a sequence's first row a block or ZERO_STATE; PREVIOUS_ROW for the others
    writes: Tensor  # [T]: the block that gets the state after this row; -1: none
    starts: Tensor  # [B + 1]
    max_rows: int


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    input_ids: Tensor  # [T]
    positions: Tensor  # [T]
    attention: dict[CacheKind, AttentionMetadata]
    recurrent: RecurrentMetadata | None
    logits_indices: Tensor | None = None  # the rows whose hidden states are wanted, ascending; None: all
