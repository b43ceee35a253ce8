"""A kernel launch as data, so that it can be run, compiled ahead of time, or made into mono's tasks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
from torch import Tensor

from atomlike import envs
from atomlike.ops.triton.cards import Card, Tile

# Arguments that change from step to step. Triton would compile again for each new alignment of them.
VARYING = (
    "rows", "vectors", "sequences", "splits", "lse_row", "ids", "positions", "settings",
    "table", "table_row", "lanes", "lengths", "slots", "starts", "reads", "writes",
)  # fmt: skip
_AXES = {"row": 0, "block": 0, "head": 1}

# Triton's default for fused multiply-adds differs between releases, and it warns until one is chosen.
envs.offer("TRITON_DEFAULT_FP_FUSION", "1")
kernel = triton.jit(do_not_specialize=VARYING)


@dataclass(frozen=True)
class Launch:
    """Every kernel's first parameter, `at`, is None in a launch, or a tile's three coordinates when another
    kernel calls it. `args` holds the others by name."""

    kernel: Any
    grid: tuple[int, int, int]
    args: dict[str, Any]
    warps: int
    stages: int
    persistent: bool = False  # its workgroups wait for each other, so all must run at once
    reaches: tuple[Tensor, ...] = ()  # tensors whose addresses it finds in a table, not among `args`

    def __call__(self) -> None:
        self.kernel[self.grid](None, **self.args, num_warps=self.warps, num_stages=self.stages)


Step = Callable[[], object]  # a Launch, or a large product that torch runs


def launch(kernel: Any, grid: tuple[int, ...], tile: Tile, /, **args: Any) -> Launch:
    """Parameters such as `x_row`, `x_block` and `x_head` default to x's first and second strides."""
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
    """The power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


def by_head(x: Tensor) -> Tensor:
    return x if x.dim() == 3 else x.unsqueeze(1)


def whole_vectors(card: Card, width: int) -> Tile:
    """A tile of one or more whole vectors."""
    n = padded(width)
    return Tile(max(1, card.elements // n), n, warps=4 if n <= 4096 else 8, stages=1)


def cut_vectors(card: Card, width: int) -> Tile:
    return whole_vectors(card, min(width, card.elements))
