"""Pool layouts for made-up models, and where each value lives, worked out without the planner."""

from dataclasses import dataclass

import numpy as np

from atomlike.protocol.cache_spec import ITEM_BYTES, CacheKind, CachePart, PoolLayout
from atomlike.protocol.kv_connector import BlockSpan

PAGED, WINDOWED, RECURRENT = CacheKind("paged"), CacheKind("windowed", 24), CacheKind("recurrent")


@dataclass(frozen=True)
class Cache:
    kind: CacheKind
    name: str
    dtype: str
    heads: int
    width: int
    rows: int = 0  # recurrent only


def attention(kind=PAGED, heads=4, width=8):
    return [Cache(kind, name, "bfloat16", heads, width) for name in "kv"]


def delta(heads, width):
    convs = [Cache(RECURRENT, f"conv_{name}", "bfloat16", heads, width, rows=3) for name in "qkv"]
    return [Cache(RECURRENT, "state", "float32", heads, width * width, rows=1), *convs]


def latent(width):
    return [Cache(PAGED, "latent", "bfloat16", 1, width)]


KIMI_K3 = [latent(576) if layer % 4 == 0 or layer == 93 else delta(96, 128) for layer in range(1, 94)]
MIXED = [attention(), attention(WINDOWED), delta(8, 6), attention(heads=2, width=5)] * 2
BY_4, BY_128 = (CacheKind("paged", tokens_per_entry=ratio) for ratio in (4, 128))
COMPRESSED = [
    [*attention(kind, heads=1), Cache(WINDOWED, "tail", "float32", 1, 6)] for kind in (BY_4, BY_128)
] * 2


@dataclass(frozen=True)
class Shape:
    tp: int = 1
    pp: int = 1
    dcp: int = 1
    block_size: int = 16


def layouts_by_rank(model, shape, blocks):
    kinds = sorted({cache.kind for layer in model for cache in layer})
    stages = np.array_split(np.arange(len(model)), shape.pp)
    return [
        [_layout(model, kind, layers.tolist(), rank, shape, blocks) for kind in kinds]
        for layers in stages
        for rank in range(shape.tp)
    ]


def _layout(model, kind, layers, rank, shape, blocks):
    parts = tuple(
        CachePart(
            kind=kind,
            layer=layer,
            name=cache.name,
            dtype=cache.dtype,
            rows=cache.rows or kind.block_entries(shape.block_size),
            first_head=rank * cache.heads // shape.tp,
            heads=max(1, cache.heads // shape.tp),
            total_heads=cache.heads,
            width=cache.width,
        )
        for layer in layers
        for cache in model[layer]
        if cache.kind == kind
    )
    ends = np.cumsum([0] + [-(-part.nbytes // 64) * 64 for part in parts]).tolist()
    context = shape.dcp if kind.name == "paged" else 1
    return PoolLayout(
        kind=kind,
        parts=parts,
        offsets=tuple(ends[:-1]),
        block_bytes=ends[-1],
        blocks=blocks,
        address=0,
        device="cpu",
        context_rank=rank % context,
        context_size=context,
    )


def spans_for(layouts, shape, length, random, cached=0, free=None):
    """Blocks for a prompt, drawn from `free` (per group) or from the whole pool."""
    spans = []
    for group, layout in enumerate(layouts):
        tokens = layout.kind.block_tokens(shape.block_size, layout.context_size)
        hit = cached // tokens * tokens
        start = {WINDOWED: max(cached, length - WINDOWED.window + 1), RECURRENT: 0}.get(layout.kind, hit)
        count = 1 if layout.kind == RECURRENT else -(-length // tokens) - start // tokens
        blocks = random.sample(sorted(free[group]) if free else range(layout.blocks), count)
        if free:
            free[group] -= set(blocks)
        spans.append(BlockSpan(start, blocks))
    return spans


def cells(layout, span, length):
    """The (name, offset, size) of each head in each row of a rank's pool. Ranks agree on the names."""
    found = [np.zeros((3, 0), np.int64)]
    for part, offset in zip(layout.parts, layout.offsets, strict=True):
        ratio = layout.kind.tokens_per_entry
        tokens = part.rows * layout.context_size * ratio
        position = np.arange(part.rows) if layout.kind == RECURRENT else np.arange(span.start, length)
        position = position[(position + 1) % ratio == 0]  # an entry is named after its last token
        position = position[position % tokens // ratio // part.rows == layout.context_rank][:, None]
        block = np.array(span.blocks, np.int64)[position // tokens - span.start // tokens]
        head, size = np.arange(part.heads), part.width * ITEM_BYTES[part.dtype]
        offsets = (
            block * layout.block_bytes + offset + (position // ratio % part.rows * part.heads + head) * size
        )
        which = part.layer * 256 + ord(part.name[-1])
        names = (which << 32) + (position << 8) + part.first_head + head
        found.append(np.stack([names.ravel(), offsets.ravel(), np.full(names.size, size)]))
    return np.concatenate(found, axis=1)
