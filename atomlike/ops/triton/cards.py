"""Launch settings for each architecture. They follow from its registers and LDS, not from timings."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import torch

from atomlike.ops.device import architecture
from atomlike.ops.triton import tuned_tiles


@dataclass(frozen=True)
class Tile:
    """What one workgroup takes: `m` rows by `n` columns (or cache entries), `k` inputs at a time."""

    m: int
    n: int
    k: int = 0
    warps: int = 4
    stages: int = 2


@dataclass(frozen=True)
class CardConfig:
    """The launch settings for one GPU architecture.

    Tiles are sized for two-byte values. Where there are several, the first that holds the rows is used.
    """

    units: int  # compute units: work is split until each has a workgroup
    lds: int  # bytes that a workgroup may use
    linear: tuple[Tile, ...]
    experts: tuple[Tile, ...]
    attention: tuple[Tile, ...]  # at head_dim 128; m counts (row, head) pairs
    latent: tuple[Tile, ...]  # attention with values wider than 256
    chunk: Tile  # the delta rule: m rows in a chunk, n value features in a workgroup
    # An indexer's scores at head_dim 128; m counts (row, head) pairs.
    scoring: tuple[Tile, ...] = (Tile(16, 128), Tile(128, 128))
    # The update of hyper-connections' streams, for few rows and for many: m rows by n columns of each.
    streams: tuple[Tile, Tile] = (Tile(16, 32, stages=1), Tile(32, 16, stages=1))
    elements: int = 2048  # in a tile of an elementwise op
    logits: int = 8192  # how many logits a sampling workgroup reads at a time
    k_splits: int = 32  # the most workgroups that share one output of a narrow matrix (split-K)
    kv_span: int = 64  # the fewest cache entries in one split of a row's KV (split-KV)
    scaled_dot: bool = False  # MXFP4 is decoded in hardware
    split_dot: bool = False  # the registers hold the delta rule's float32 operands as bfloat16 pairs
    xcds: int = 1  # dies, each with an L2 cache that the others do not see
    # The tiles that `atomlike doctor --tune` has found best on this card, by `product_tiles.Product.name`.
    tuned: Mapping[str, Tile] = field(default_factory=dict, compare=False)


PORTABLE = CardConfig(
    units=64,
    lds=48 << 10,
    linear=(Tile(16, 64, 128), Tile(64, 64, 64), Tile(128, 64, 32, warps=8)),
    experts=(Tile(16, 64, 128), Tile(64, 64, 64)),
    attention=(Tile(16, 32), Tile(64, 32, stages=1)),
    latent=(Tile(16, 16, warps=8, stages=1),),
    chunk=Tile(16, 32, warps=8, stages=1),
    scoring=(Tile(16, 64, stages=1), Tile(64, 64, stages=1)),
    logits=4096,
)
CARDS = {
    "gfx950": CardConfig(
        units=256,
        lds=160 << 10,
        linear=(Tile(16, 64, 128, stages=3), Tile(64, 64, 128, stages=3), Tile(128, 128, 64, warps=8)),
        experts=(Tile(16, 64, 256), Tile(64, 64, 128), Tile(128, 128, 64, warps=8)),
        attention=(Tile(16, 64, warps=2), Tile(64, 32, warps=2), Tile(128, 32)),
        # With 64 queries and 32 entries, Triton would compute every score on two of the four waves.
        latent=(Tile(16, 32), Tile(64, 16, stages=3)),
        chunk=Tile(32, 32, stages=1),
        streams=(Tile(16, 32, stages=1), Tile(64, 32, warps=2, stages=1)),
        scaled_dot=True,
        split_dot=True,
        xcds=8,
    ),
    "gfx942": CardConfig(
        units=304,
        lds=64 << 10,
        linear=(Tile(16, 64, 128), Tile(64, 64, 128), Tile(128, 128, 64, warps=8)),
        experts=(Tile(16, 64, 128), Tile(64, 64, 128), Tile(128, 128, 64, warps=8)),
        attention=(Tile(16, 32, warps=2), Tile(64, 32, warps=2), Tile(128, 32)),
        latent=(Tile(16, 16), Tile(32, 16, stages=1)),
        chunk=Tile(32, 32, stages=1),
        streams=(Tile(16, 32, stages=1), Tile(64, 32, warps=2, stages=1)),
        xcds=8,
    ),
    "gfx1201": replace(PORTABLE, lds=64 << 10),
}
# The interpreter's time depends on the number of tiles and hardly on their size, so these are large.
INTERPRETER = CardConfig(
    units=1,
    lds=1 << 30,
    linear=(Tile(16, 512, 256), Tile(64, 512, 256)),
    experts=(Tile(16, 256, 256), Tile(64, 256, 256)),
    attention=(Tile(16, 128), Tile(256, 128)),
    latent=(Tile(64, 128),),
    chunk=Tile(32, 128),
    scoring=(Tile(16, 512), Tile(256, 512)),
    streams=(Tile(16, 128), Tile(64, 128)),
    elements=16384,
)


# The card that the meta device stands for, while the cost model runs a back end there.
PLANNED_CARD = ContextVar("planned_card", default=INTERPRETER)


def card_of(device: torch.device) -> CardConfig:
    if device.type == "meta":
        return PLANNED_CARD.get()
    return _real_card(device) if device.type == "cuda" else CARDS.get(architecture(device), INTERPRETER)


@cache
def _real_card(device: torch.device) -> CardConfig:
    units = torch.cuda.get_device_properties(device).multi_processor_count
    tuned = {name: Tile(*tile) for name, tile in tuned_tiles.read(tuned_tiles_path(device)).items()}
    return replace(CARDS.get(architecture(device), PORTABLE), units=units, tuned=tuned)


def tuned_tiles_path(device: torch.device) -> Path:
    """A card that is partitioned keeps its name, so the file's name has its compute units too."""
    properties = torch.cuda.get_device_properties(device)
    return tuned_tiles.path_for(
        f"{properties.name} {architecture(device)} {properties.multi_processor_count}"
    )


def tile_for_rows(tiles: tuple[Tile, ...], rows: int) -> Tile:
    return next((tile for tile in tiles if tile.m >= rows), tiles[-1])
