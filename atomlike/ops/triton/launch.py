"""A kernel launch as data, so that it can be run, compiled ahead of time, or made into mono's tasks."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import triton
from torch import Tensor

from atomlike import envs
from atomlike.ops.triton.cards import CardConfig, Tile

# Arguments that change from step to step. Triton would compile again for each new alignment of them.
VARYING = (
    "num_tokens", "num_vectors", "num_seqs", "splits", "lse_row", "ids", "positions", "settings",
    "block_table", "block_table_row", "req_pool_indices", "seq_lens", "slot_mapping", "query_start_loc",
    "state_reads", "state_writes", "state_lens", "fold_lens", "fold_writes",
    "busy_splits", "lse_part", "lse_head", "key_start_loc", "first_entry", "causal", "first_row", "end_row",
    "earlier_rounds", "own_rank", "entry_slots", "token_ids",
)  # fmt: skip
_AXES = {"row": 0, "block": 0, "head": 1}

# Triton's default for fused multiply-adds differs between releases, and it warns until one is chosen.
envs.offer("TRITON_DEFAULT_FP_FUSION", "1")
kernel = triton.jit(do_not_specialize=VARYING)


@dataclass(frozen=True)
class Launch:
    """One launch of a kernel.

    Every kernel's first parameter is `at`. It is None in a launch of its own, where the program ids say which
    tile to compute. When mono's kernel calls it, `at` holds the tile's three coordinates instead. `args` has
    the other parameters by name.
    """

    kernel: Any
    grid: tuple[int, int, int]
    args: dict[str, Any]
    warps: int
    stages: int
    persistent: bool = False  # its workgroups wait for each other, so all must run at once
    reaches: tuple[Tensor, ...] = ()  # tensors that it accesses through a table of addresses, not `args`
    options: Mapping[str, Any] = field(default_factory=dict)  # for the compiler, beyond warps and stages

    @property
    def settings(self) -> dict[str, Any]:
        return {"num_warps": self.warps, "num_stages": self.stages, **self.options}

    def __call__(self) -> None:
        if listener := LISTENER.get():
            listener(self)
        else:
            self.kernel[self.grid](None, **self.args, **self.settings)


# While this is set, launches are passed to it and not run. The cost model finds a step's launches this way.
LISTENER = ContextVar[Callable[[Launch], None] | None]("listener", default=None)
Launchable = Callable[[], object]  # a Launch, or work that torch does, such as a large GEMM


def launch(kernel: Any, grid: tuple[int, ...], tile: Tile, /, **args: Any) -> Launch:
    """Build a `Launch`. Unless given, `x_row` and `x_block` are `x.stride(0)`, and `x_head` is the next."""
    for name in kernel.arg_names[1:]:
        if name not in args:
            owner, _, axis = name.rpartition("_")
            args[name] = 0 if args[owner] is None else args[owner].stride(_AXES[axis])
    i, j, k = (*grid, 1, 1)[:3]
    return Launch(
        kernel, (i, j, k), {name: args[name] for name in kernel.arg_names[1:]}, tile.warps, tile.stages
    )


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int, least: int = 1) -> int:
    """Round `size` up to a power of two, and to at least `least`."""
    return max(least, 1 << (size - 1).bit_length())


def by_head(x: Tensor) -> Tensor:
    """View [T, width] as [T, 1, width], and leave [T, heads, width] as it is."""
    return x if x.dim() == 3 else x.unsqueeze(1)


def whole_vectors(card: CardConfig, width: int) -> Tile:
    """A tile of one or more whole vectors of `width` elements, for kernels that reduce along them."""
    n = padded(width)
    return Tile(max(1, card.elements // n), n, warps=4 if n <= 4096 else 8, stages=1)


def cut_vectors(card: CardConfig, width: int) -> Tile:
    """A tile for an elementwise kernel, which may cover only a part of each vector."""
    return whole_vectors(card, min(width, card.elements))
