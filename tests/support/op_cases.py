"""Seeded, ragged example calls for every op, and `check`, which compares a back end with the reference.

The calls are awkward on purpose: inputs are views whose neighbours are NaN, sizes are no multiple of a tile,
stale cache entries are NaN, and batches end in padding rows. Case names are "op" or "op-variant".
"""

import math
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from atomlike.ops import calls, formats
from atomlike.ops.batch import NO_REPLAY, PREVIOUS_ROW, AttentionMetadata, RecurrentMetadata, ReplayMetadata
from atomlike.ops.calls import Activation, Routing
from atomlike.ops.record import operands
from atomlike.ops.reference import REFERENCE
from atomlike.ops.weights import Weight, quantize
from atomlike.protocol.cache_spec import ZERO_STATE
from tests.support import sparse_cases

FP8 = torch.float8_e4m3fn
# For each kind of INT4 weight: its group, its scales' type, and whether it has zero points and a `g_idx`.
_INT4 = {
    "int4": (64, torch.bfloat16, True, False),
    "int4_compact": (32, torch.bfloat16, False, False),
    "int4_symmetric": (32, torch.float16, False, False),
    "int4_odd": (12, torch.float32, True, False),  # as a tensor-parallel rank's share may have
    "int4_act_order": (32, torch.float16, True, True),
}
FORMATS = (
    "float32", "bfloat16", "float16", "int8", "int8_rows", "int8_64", "fp8", "fp8_rows", "mxfp4", "nvfp4",
    *_INT4,
)  # fmt: skip
ACTIVATIONS = {
    "silu": Activation(),
    "sigmoid": Activation("sigmoid"),
    "gelu": Activation("gelu"),
    "product": Activation("product"),
    "clamped": Activation("clamped", 1.702, 1.5),
    "clamped_silu": Activation("clamped_silu", 0.0, 1.5),
    "situ": Activation("situ", 4.0, 25.0),
}
# Sequences, as (entries already cached, new rows). PAD is a padding row.
PAD = (-1, 1)
DECODE = ((36, 1), (0, 1), (150, 1), (15, 1), PAD)
DRAFTS = ((36, 3), (0, 1), (70, 4), PAD)
PREFILL = ((0, 37), (21, 1), (45, 70), PAD)
# Under ReplaySSM, a sequence that replays has two more numbers: `state_len`, and `fold_len` or None.
RING_LEN = 11
REPLAYING = (
    (31, 4, 24, 30),  # fills its ring, and wraps while it records
    (13, 1, 9, 10),  # wraps while it replays, and folds less than a convolution's state
    (5, 3, 5, None),  # has nothing to replay
    (2, 2, 0, 2),  # starts from zeros, and folds all its records
    (8, 2),
    (41, 2, 40, None),
    PAD,
)
REPLAYING_MIXED = ((0, 37), *REPLAYING)

CASES = {}


class Maker:
    """Makes a case's operands: the same values on every device."""

    def __init__(self, device="cpu", dtype=torch.float32, pack=lambda weight: weight, fp8=FP8, seed=0):
        self.device, self.dtype, self.pack, self.fp8 = torch.device(device), dtype, pack, fp8
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, low, high, *shape, dtype=torch.uint8):
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype)

    def floats(self, *shape, mean=0.0, spread=1.0):
        return (mean + spread * self.normal(*shape)).to(self.device)

    def ints(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def view(self, values, dtype=None):
        """`values` in the corner of a larger tensor of NaN, so that only the last axis is dense."""
        sizes = [size + 1 for size in values.shape[:-1]] + [values.shape[-1] + 3]
        whole = torch.full(sizes, math.nan, dtype=dtype or self.dtype, device=self.device)
        return whole[tuple(slice(1, size + 1) for size in values.shape)].copy_(values)

    def x(self, *shape, spread=1.0, dtype=None):
        return self.view(spread * self.normal(*shape), dtype)

    def out(self, *shape, dtype=None):
        """A dense output, between two rows that must not change."""
        return torch.full((shape[0] + 2, *shape[1:]), 77, dtype=dtype or self.dtype, device=self.device)[1:-1]

    def weight(self, format, *shape):
        """`format` is one of FORMATS, or "own" for the activations' type."""
        values, k = self.normal(*shape) * shape[-1] ** -0.5, shape[-1]
        if format in ("mxfp4", "nvfp4", *_INT4):
            weight = self._four_bits(format, shape[:-1], k)
        elif format == "int8_64":
            weight = quantize(values, formats.INT8, 64)
            weight = replace(weight, scale=weight.scale.bfloat16())
        elif format.startswith(("int8", "fp8")):
            codes, group = (formats.INT8, 32) if format.startswith("int8") else (formats.FP8, 128)
            weight = quantize(values, codes, k if format.endswith("rows") else group)
        else:
            weight = Weight.plain(values.to(self.dtype if format == "own" else getattr(torch, format)))
        return self.pack(weight.map(lambda tensor: tensor.to(self.device)))

    def _four_bits(self, format, rows, k):
        data, n = self.integers(0, 256, *rows, k // 2), rows[-1]
        if format == "mxfp4":
            return Weight(formats.MXFP4, data, n, k, self.integers(120, 124, *rows, k // 32), 32)
        if format == "nvfp4":
            scale = (60 * self.normal(*rows, k // 16).abs()).clamp(max=448).to(FP8)
            row_scale = (0.3 * self.normal(*rows, 1)).exp() * k**-0.5 / 180
            return Weight(formats.NVFP4, data, n, k, scale, 16, row_scale=row_scale)
        group, dtype, has_zeros, act_order = _INT4[format]
        groups = -(-k // group)
        # A symmetric scale takes the sign of its group's largest value, so some are negative.
        scale = (self.normal(*rows, groups) * k**-0.5 / 6).to(dtype)
        zeros = self.integers(0, 16, *rows, groups) if has_zeros else None
        g_idx = (self.normal(*rows[:-1], k).argsort() // group).int() if act_order else None
        codes = formats.INT4_COMPACT if format == "int4_compact" else formats.INT4
        return Weight(codes, data, n, k, scale, group, zeros, g_idx=g_idx)

    def pool(self, values, dtype):
        """[blocks, ...] with other data between the blocks, as in a block-major pool."""
        dtype = {"own": self.dtype, "fp8": self.fp8}.get(dtype) or getattr(torch, dtype)
        gap = torch.full((values.shape[0], 16), math.nan)
        whole = torch.cat((gap, values.flatten(1)), dim=1).to(dtype).to(self.device)
        return whole[:, 16:].unflatten(1, values.shape[1:])

    def attention_metadata(self, sequences, block_size, window=0, dcp=False, causal=True):
        """The metadata, and a [blocks, block_size] mask of the cache entries that some row may read.

        With `dcp`, this is the view of the second of two DCP ranks, which holds every other block.
        """
        max_blocks = max(-(-(cached + new) // block_size) for cached, new in sequences) + 1
        count = len(sequences) + 1
        block_table = torch.randperm(count * max_blocks, generator=self.generator).view(count, max_blocks)
        live = torch.zeros(count * max_blocks, block_size, dtype=torch.bool)
        req_pool_indices, seq_lens, slot_mapping = [], [], []
        for index, (cached, new) in enumerate(sequences):
            req_pool_idx = count - 1 - index
            for position in range(cached, cached + new):
                length, stored = position + 1 if causal else cached + new, position >= 0
                if dcp and stored:
                    turns, rest = divmod(length, 2 * block_size)
                    length = turns * block_size + max(rest - block_size, 0)
                    stored = position // block_size % 2 == 1
                entries = torch.arange(max(length - window, 0) if window else 0, length)
                slots = block_table[req_pool_idx, entries // block_size] * block_size + entries % block_size
                live.view(-1)[slots] = True
                req_pool_indices.append(req_pool_idx)
                seq_lens.append(length)
                slot_mapping.append(int(slots[-1 if causal else position - length]) if stored else -1)
        counts = [new for _, new in sequences]
        tensors = map(
            self.ints, (block_table, req_pool_indices, seq_lens, slot_mapping, [0, *accumulate(counts)])
        )
        known = tuple(counts), tuple(cached for cached, _ in sequences)
        return AttentionMetadata(*tensors, max(counts), max(seq_lens), causal, *known), live

    def recurrent_metadata(self, sequences, snapshots, *shape):
        """The metadata and its cache. A sequence saves its state at its end, and every `snapshots` tokens."""
        reads, writes, blocks = [], [], len(sequences)
        for index, (cached, new, *replay) in enumerate(sequences):
            reads += [index if (replay[0] if replay else cached) > 0 else ZERO_STATE] + [PREVIOUS_ROW] * (
                new - 1
            )
            for length in range(cached + 1, cached + new + 1):
                saved = length > 0 and not replay and (length == cached + new or length % snapshots == 0)
                writes.append(blocks if saved else -1)
                blocks += saved
        replay, blocks = self._replay_metadata(sequences, blocks)
        values = self.normal(blocks + 1, *shape)
        values[[block for block in range(blocks + 1) if block not in reads]] = math.nan
        counts = [new for _, new, *_ in sequences]
        tensors = map(self.ints, (reads, writes, [0, *accumulate(counts)]))
        return RecurrentMetadata(*tensors, max(counts), replay), self.pool(values, "float32")

    def _replay_metadata(self, sequences, blocks):
        """The metadata if any sequence replays, and the number of blocks once each fold has a new one."""
        if not _any_replays(sequences):
            return None, blocks
        rows = []
        for index, (cached, new, *replay) in enumerate(sequences):
            state_len, fold_len = replay or (NO_REPLAY, None)
            fold = (fold_len, blocks) if fold_len else (cached, -1)
            rows += [(len(sequences) - index, cached + row, state_len, *fold) for row in range(new)]
            blocks += bool(fold_len)
        return ReplayMetadata(*map(self.ints, zip(*rows, strict=True))), blocks

    def records(self, sequences, ring_len, width):
        """The rings if any sequence replays. All but the records to be replayed are NaN."""
        if not _any_replays(sequences):
            return None
        records = torch.full((len(sequences) + 1, ring_len, width), math.nan)
        for index, (cached, _, *replay) in enumerate(sequences):
            for position in range(replay[0], cached) if replay else ():
                records[len(sequences) - index, position % ring_len] = self.normal(width)
        return records.to(self.device, self.dtype)


def _any_replays(sequences):
    return any(len(sequence) > 2 for sequence in sequences)


def case(**variants):
    """Register a builder, once for each variant's keywords."""

    def register(builder):
        for variant, keywords in (variants or {"": {}}).items():
            CASES[f"{builder.__name__}-{variant}".rstrip("-")] = partial(builder, **keywords)
        return builder

    return register


def _formats(*names, prefix="", **keywords):
    return {prefix + format: {"format": format, **keywords} for format in names}


@case(
    **_formats("own", "bfloat16", "int8", "fp8_rows", "mxfp4", "nvfp4", "int4", "int4_compact"),
    residual={"out": torch.float32},
)
def embed(m, format="own", out=None):
    ids = m.ints([10, 46, 9, 47, 0, 23, 23])
    return calls.Embed(ids, m.weight(format, 37, 96), 10, 1.5, m.out(7, 96, dtype=out))


@case()
def take(m):
    return calls.Take(m.x(9, 70), m.ints([0, 3, 8]), m.out(3, 70))


@case(
    **{"": {}},
    float32=dict.fromkeys(("x", "residual", "out"), torch.float32),
    float32_x={"x": torch.float32},
    float32_residual={"residual": torch.float32},
)
def add(m, x=None, residual=None, out=None):
    return calls.Add(m.x(5, 70, dtype=x), m.x(5, 70, dtype=residual), 0.22, m.out(5, 70, dtype=out))


@case()
def concat(m):
    return calls.Concat(m.x(5, 3, 24), m.x(5, 3, 10), m.out(5, 3, 34))


@case(rows={}, heads={"shape": (5, 3, 20)}, residual={"dtype": torch.float32})
def norm(m, shape=(5, 70), dtype=None):
    return calls.RMSNorm(m.x(*shape, dtype=dtype), m.floats(shape[-1], mean=1.0), 1e-2, m.out(*shape))


# A pipeline stage receives its residual in the activations' type.
@case(plain={}, pipeline={"residual": None})
def add_norm(m, residual=torch.float32):
    weight, total = m.floats(70, mean=1.0), m.out(5, 70, dtype=torch.float32)
    return calls.AddRMSNorm(m.x(5, 70), m.x(5, 70, dtype=residual), 0.22, weight, 1e-2, m.out(5, 70), total)


@case(
    **_formats(*FORMATS),
    **_formats("own", "int8", "fp8", "mxfp4", "int4", prefix="many_", rows=83),
    one_row={"rows": 1, "bias": False},
    logits={"out": torch.float32, "bias": False},
    many_logits={"out": torch.float32, "rows": 83},
    deep={"rows": 2, "k": 4170},
    deep_fp8={"rows": 2, "k": 4170, "format": "fp8"},
    deep_int4={"rows": 2, "k": 4096, "format": "int4"},
)
def linear(m, format="own", rows=5, k=None, bias=True, out=None):
    n, k = 75, k or {"mxfp4": 160, "nvfp4": 144}.get(format, 150)
    bias = m.floats(n) if bias else None
    return calls.Linear(m.x(rows, k), m.weight(format, n, k), bias, m.out(rows, n, dtype=out))


@case(**_formats("own", "bfloat16", "fp8", "int4_odd"), many={"rows": 83})
def head_linear(m, format="own", rows=5):
    return calls.HeadLinear(m.x(rows, 3, 24), m.weight(format, 3, 20, 24), m.out(rows, 3, 20))


@case(
    **{kind: {"kind": kind} for kind in ACTIVATIONS},
    heads={"shape": (5, 3, 20)},
    broadcast={"kind": "sigmoid", "gate_width": 1},
    routing_weight={"kind": "product", "gate_width": 1, "gate_dtype": torch.float32},
    extreme={"kind": "situ", "spread": 300.0},
    extreme_gelu={"kind": "gelu", "spread": 50.0},
)
def activate(m, kind="silu", shape=(5, 70), gate_width=None, spread=2.0, gate_dtype=None):
    gate = m.x(*shape[:-1], gate_width or shape[-1], spread=spread, dtype=gate_dtype)
    return calls.Activate(gate, m.x(*shape, spread=spread), ACTIVATIONS[kind], m.out(*shape))


@case(**{"": {}}, wide={"q_width": 6144, "k_width": 1024})
def mean_squares(m, q_width=70, k_width=20):
    q, k = m.x(5, q_width), m.x(5, k_width, spread=2.0)
    return calls.MeanSquares(q, k, 2 * q_width, 4 * k_width, m.out(5, 2, dtype=torch.float32))


@case(**{"": {}}, wide={"q_width": 6144, "k_width": 1024})
def norm_all_heads(m, q_width=70, k_width=20):
    squares = m.view(m.normal(5, 2).square(), torch.float32)
    weights = m.floats(q_width, mean=1.0), m.floats(k_width, mean=1.0)
    out = m.out(5, q_width + k_width)
    return calls.NormAllHeads(m.x(5, q_width), m.x(5, k_width), squares, *weights, 1e-2, out)


@case()
def scale_by_position(m):
    return calls.ScaleByPosition(m.x(5, 70), m.ints([0, 10, 11, 23, 600001]), 0.3, 12, 1, m.out(5, 70))


@case()
def angles(m):
    frequencies = (10000.0 ** -(torch.arange(10) / 10)).to(m.device)
    return calls.Angles(m.ints([0, 1, 77, 4095, 600001]), frequencies, 1.2, m.out(5, 20, dtype=torch.float32))


@case(
    plain={},
    normed={"normed": True, "sequences": DRAFTS},
    partial={"normed": True, "rotary": 8},
    unrotated={"rotary": 0},
    latent={"latent": True, "rotary": 8, "start": 16},
    bfloat16={"cache": "bfloat16"},
    fp8={"cache": "fp8", "spread": 250.0},
    interleaved={"latent": True, "normed": True, "rotary": 8, "start": 16, "interleaved": True},
)
def rope_write(
    m, sequences=DECODE, normed=False, rotary=24, start=0, latent=False, cache="own", spread=1.0,
    interleaved=False,
):  # fmt: skip
    metadata, live = m.attention_metadata(sequences, 6)
    rows, kv_heads = len(metadata.req_pool_indices), 1 if latent else 3
    q, k = m.x(rows, 6, 24), m.x(rows, kv_heads, 24, spread=spread)
    v = None if latent else m.x(rows, kv_heads, 20, spread=spread)
    q_norm, k_norm = (m.floats(24, mean=1.0) if normed else None for _ in range(2))
    turns = 3 * m.normal(rows, rotary // 2)
    cos_sin = torch.cat((turns.cos(), turns.sin()), dim=1).to(m.device) if rotary else None
    k_cache = m.pool(m.normal(*live.shape, kv_heads, 24), cache)
    v_cache = None if latent else m.pool(m.normal(*live.shape, kv_heads, 20), cache)
    where, out = (metadata, k_cache, v_cache), m.out(rows, 6, 24)
    return calls.RopeWrite(q, k, v, q_norm, k_norm, 1e-2, cos_sin, start, *where, out, interleaved)


@case(forwards={"backwards": False}, backwards={}, merged={"merged": True})
def rotate(m, backwards=True, merged=False, heads=3, head_dim=40, rotary=12):
    turns, shape = 3 * m.normal(5, rotary // 2), (5, heads, head_dim)
    cos_sin = torch.cat((turns.cos(), turns.sin()), dim=1).to(m.device)
    call = calls.Rotate(m.x(*shape), cos_sin, backwards, m.out(*shape))
    if not merged:
        return call
    other, lse, other_lse = m.normal(*shape), 3 * m.normal(5, heads), 3 * m.normal(5, heads)
    other[1], other_lse[1], other_lse[2] = 0, -math.inf, 200
    lse, other_lse = m.view(lse, torch.float32), m.view(other_lse, torch.float32)
    return replace(call, lse=lse, other=m.view(other), other_lse=other_lse)


@case(
    decode={"sequences": ((35, 1), (0, 1), (3, 1), (150, 1), PAD)},
    drafts={"sequences": (*DRAFTS, (9, 4)), "cache": "bfloat16"},
    prefill={},
    fp8={"cache": "fp8", "gain": 250.0},
    disjoint={"ratio": 20, "overlap": False},
    long={"sequences": ((127, 1), (100, 170), (254, 1)), "ratio": 128, "overlap": False},
)
def compress(m, sequences=PREFILL, ratio=4, overlap=True, head_dim=40, rotary=12, cache="own", gain=1.0):
    width = (1 + overlap) * head_dim
    metadata, live = m.attention_metadata(sequences, 6, window=(1 + overlap) * ratio)
    tail_slots, seq_lens = metadata.slot_mapping.cpu().long(), metadata.seq_lens.cpu()
    live.view(-1)[tail_slots[tail_slots >= 0]] = False  # the step's own tokens are not there yet
    tails = m.pool(m.normal(*live.shape, 1, 2 * width).masked_fill(~live[:, :, None, None], math.nan), "own")
    rows = len(seq_lens)
    slots = torch.randperm(3 * rows, generator=m.generator)[:rows]
    slots[(seq_lens % ratio != 0) | (seq_lens == 0)] = -1
    frequencies = (10000.0 ** -(torch.arange(rotary // 2) / (rotary // 2))).to(m.device)
    return calls.Compress(
        m.x(rows, width), m.x(rows, width, spread=2.0), m.floats(ratio, width),
        gain * m.floats(head_dim, mean=1.0), 1e-2, frequencies, metadata, tails, m.ints(slots),
        m.pool(m.normal(rows, 3, 1, head_dim), cache),
    )  # fmt: skip


_ATTENTION = {
    "": {},
    "_window": {"window": 19, "sinks": True, "block_size": 6},
    "_chunked": {"window": 18, "chunked": True, "block_size": 6},
    "_bfloat16": {"cache": "bfloat16"},
    "_fp8": {"cache": "fp8"},
    "_latent": {"heads": 5, "kv_heads": 1, "head_dim": 40, "v_head_dim": 32, "latent": True},
    "_dcp": {"kv_heads": 1, "latent": True, "dcp": True},
}
_MLA = {"heads": 20, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}
# Every row sees all the rows of its sequence. The first sequence's rows straddle two blocks.
_DRAFT_BLOCKS = {"sequences": ((30, 4), (0, 4), (70, 4), PAD), "causal": False}


@case(
    **{f"decode{name}": keywords for name, keywords in _ATTENTION.items()},
    **{f"prefill{name}": {"sequences": PREFILL, **keywords} for name, keywords in _ATTENTION.items()},
    drafts={"sequences": DRAFTS},
    gemma={"sequences": PREFILL, "head_dim": 256, "v_head_dim": 256, "window": 19},
    mimo={"sequences": DRAFTS, "head_dim": 192, "v_head_dim": 128, "window": 19, "sinks": True},
    ungrouped={"sequences": DRAFTS, "heads": 2},
    long={"sequences": ((1100, 1), (3, 1)), "sinks": True},
    mla={"sequences": DRAFTS, **_MLA},
    noncausal=_DRAFT_BLOCKS,
    noncausal_mla=_DRAFT_BLOCKS | _MLA,
)
def attend(
    m, sequences=DECODE, heads=6, kv_heads=2, head_dim=24, v_head_dim=20, block_size=16, window=0,
    sinks=False, cache="own", latent=False, dcp=False, causal=True, chunked=False,
):  # fmt: skip
    metadata, live = m.attention_metadata(sequences, block_size, window, dcp, causal)

    def filled(head_dim):
        values = m.normal(*live.shape, kv_heads, head_dim)
        return m.pool(values.masked_fill(~live[:, :, None, None], math.nan), cache)

    rows, k_cache = len(metadata.req_pool_indices), filled(head_dim)
    v_cache = k_cache[..., :v_head_dim] if latent else filled(v_head_dim)
    q, sinks = m.x(rows, heads, head_dim, spread=2.0), m.floats(heads, mean=2.0) if sinks else None
    lse = m.out(rows, heads, dtype=torch.float32) if dcp else None
    out = m.out(rows, heads, v_head_dim)
    return calls.Attend(q, k_cache, v_cache, metadata, head_dim**-0.5, window, sinks, out, lse, chunked)


@case(
    prompts={},
    chunks={"sequences": ((150, 37), (0, 9), (5, 70), (64, 3)), "chunk_entries": 64, "cache": "fp8"},
    unrotated={"sequences": ((300, 5),), "rotated": False, "format": "int4_odd"},
    mla={"sequences": ((170, 20),), "dims": (512, 128, 64, 128), "heads": 2, "format": "fp8", "cache": "fp8"},
)
def attend_expanded(
    m, sequences=((0, 37), (21, 1), (45, 140)), dims=(40, 16, 8, 20), heads=3, chunk_entries=1024,
    cache="own", format="own", rotated=True,
):  # fmt: skip
    (latent, key, rope, value), (metadata, live) = dims, m.attention_metadata(sequences, 16)
    entries = m.normal(*live.shape, 1, latent + rope).masked_fill(~live[:, :, None, None], math.nan)
    rows = len(metadata.req_pool_indices)
    turns = 3 * m.normal(rows, rope // 2)
    cos_sin = torch.cat((turns.cos(), turns.sin()), dim=1).to(m.device) if rotated else None
    w_uk = Weight.plain((m.normal(heads, latent, key) * latent**-0.5).to(m.device, m.dtype))
    return calls.AttendExpanded(
        m.x(rows, heads, key + rope), cos_sin, m.pool(entries, cache), metadata.block_table,
        metadata.req_pool_indices, metadata.prefix_lens, metadata.query_lens, w_uk,
        m.weight(format, heads, value, latent), (key + rope) ** -0.5, chunk_entries,
        m.out(rows, heads, value),
    )  # fmt: skip


@case(**{"": {}}, many={"parts": 70, "head_dim": 40})
def merge(m, parts=3, head_dim=20):
    lse = 3 * m.normal(5, parts, 2)
    lse[1, 0] = lse[2, 1:] = -math.inf
    return calls.MergeAttnStates(
        m.x(5, parts, 2, head_dim), m.view(lse, torch.float32), m.out(5, 2, head_dim)
    )


@case(
    softmax={"routing": Routing(3)},
    raw={"routing": Routing(2, renormalize=False)},
    biased={"routing": Routing(5, "sigmoid", scale=2.5), "bias": True},
    grouped={"routing": Routing(4, "sigmoid", scale=2.5, groups=5, top_groups=2), "bias": True},
    sqrtsoftplus={"routing": Routing(6, "sqrtsoftplus", scale=1.5), "bias": True, "spread": 12.0},
    hashed={"routing": Routing(3, "sqrtsoftplus", scale=1.5), "hashed": True, "spread": 12.0},
)
def route(m, routing, bias=False, hashed=False, spread=2.0):
    logits = spread * m.normal(7, 30)
    logits[2] = 0.5  # all tied
    bias = m.floats(30, mean=-0.7, spread=0.2) if bias else None
    ids, weights = (m.out(7, routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    call = calls.SelectExperts(m.view(logits, torch.float32), bias, routing, ids, weights)
    if hashed:
        experts = m.normal(11, 30).topk(routing.top_k).indices
        call.table = m.ints(torch.cat((experts, torch.arange(experts.numel()).view_as(experts) % 4), 1))
        call.token_ids = m.ints([4, 10, 0, -1, 4, 11, 7])
    return call


@case(
    **_formats(
        "own", "bfloat16", "int8", "fp8", "fp8_rows", "nvfp4", "int4", "int4_compact", "int4_act_order"
    ),
    mxfp4={"format": "mxfp4", "kind": "clamped", "bias": True},
    one_row={"rows": 1, "kind": "situ"},
    clamped_silu={"format": "mxfp4", "kind": "clamped_silu"},
    shard={"first": 2, "num_local": 3, "bias": True},
    many={"rows": 83, "bias": True},
    many_shard={"rows": 83, "first": 2, "num_local": 3, "format": "mxfp4"},
)
def experts(m, format="own", rows=5, kind="silu", bias=False, first=0, num_local=6):
    sizes = {"mxfp4": (96, 32), "nvfp4": (80, 48)} | dict.fromkeys(_INT4, (70, 42))
    hidden, intermediate_size = sizes.get(format, (70, 41))
    scores = m.normal(rows, 6) + torch.tensor([0, -99, 2, 0, 0, 0])  # one expert is idle, one is busy
    weights, ids = scores.softmax(-1).topk(2)
    gate_up, down = (
        m.weight(format, num_local, 2 * intermediate_size, hidden),
        m.weight(format, num_local, hidden, intermediate_size),
    )
    biases = (m.floats(num_local, width) if bias else None for width in (2 * intermediate_size, hidden))
    x, out = m.x(rows, hidden), m.out(rows, hidden)
    return calls.FusedMoE(
        x, m.ints(ids), weights.to(m.device), gate_up, down, *biases, ACTIVATIONS[kind], first, 6, out
    )


_STEPS = {
    "decode": {"sequences": DECODE},
    "drafts": {"sequences": DRAFTS, "snapshots": 1},
    "prefill": {"sequences": PREFILL},
}


@case(**_STEPS, two_taps={"sequences": DRAFTS, "conv_kernel_size": 2}, replay={"sequences": REPLAYING})
def conv(m, sequences, snapshots=48, conv_kernel_size=4, ring_len=RING_LEN):
    metadata, cache = m.recurrent_metadata(sequences, snapshots, conv_kernel_size - 1, 70)
    rows = len(metadata.state_reads)
    x, weight = m.x(rows, 70), m.floats(conv_kernel_size, 70)
    return calls.CausalConv1d(x, weight, metadata, cache, m.out(rows, 70), m.records(sequences, ring_len, 70))


@case(
    **_STEPS,
    **{f"{name}_keyed": {**keywords, "keyed": True} for name, keywords in _STEPS.items()},
    decode_bounded={"sequences": DECODE, "keyed": True, "bound": -5.0},
    prefill_bounded={"sequences": PREFILL, "keyed": True, "bound": -5.0},
    prefill_forgetful={"sequences": PREFILL, "keyed": True, "rate": 30.0},
    replay={"sequences": REPLAYING},
    replay_mixed_keyed={"sequences": REPLAYING_MIXED, "keyed": True},
)
def delta(m, sequences, snapshots=48, keyed=False, bound=None, rate=0.1, v_head_dim=24, ring_len=RING_LEN):
    heads, key_heads, k_head_dim = 2, 2 if keyed else 1, 20
    metadata, cache = m.recurrent_metadata(sequences, snapshots, heads, k_head_dim, v_head_dim)
    rows, decays = len(metadata.state_reads), k_head_dim if keyed else 1
    q, k, v = m.x(rows, key_heads, k_head_dim), m.x(rows, key_heads, k_head_dim), m.x(rows, heads, v_head_dim)
    decay, beta = m.x(rows, heads, decays, spread=2.0), m.x(rows, heads)
    decay_bias = m.floats(heads, decays, mean=-2.0 if bound else 0.0)
    rates = m.floats(heads, spread=0.3).exp() * (1.0 if bound else rate)
    out = m.out(rows, heads, v_head_dim)
    records = m.records(sequences, ring_len, sum(x[0].numel() for x in (k, v, decay, beta)))
    return calls.GatedDeltaRule(q, k, v, decay, beta, decay_bias, rates, bound, metadata, cache, out, records)


@case(one={"count": 1}, three={"count": 3})
def mix(m, count):
    vectors = tuple(m.x(5, 70, spread=1.0 + index) for index in range(count))
    return calls.AttentionResidual(vectors, m.floats(70, spread=0.2), 1e-2, m.out(5, 70))


@case(
    between={},
    first={"added": False, "single": True},
    given={"added": False},
    head={"head": True},
    many={"rows": 83, "hidden": 300},
)
def mix_streams(m, rows=5, hidden=70, n=4, added=True, single=False, head=False):
    size = n if head else 2 * n + n * n
    x = m.x(rows, hidden) if added else None
    mixing = m.view(m.normal(rows, n + n * n).sigmoid(), torch.float32) if added else None
    projection = m.floats(size, n * hidden, spread=(n * hidden) ** -0.5)
    return calls.MixStreams(
        m.x(rows, hidden if single else n * hidden), x, mixing, projection,
        m.floats(1 if head else 3, mean=1.0, spread=0.3), m.floats(size), 3, 1e-2,
        m.floats(hidden, mean=1.0), 2e-2, m.out(rows, hidden), m.out(rows, n * hidden),
        None if head else m.out(rows, n + n * n, dtype=torch.float32),
    )  # fmt: skip


# temperature, top_k, top_p, min_p
_SETTINGS = (
    (0, 0, 1, 0), (0, 3, 0.5, 0.1), (1, 0, 1, 0), (0.7, 5, 1, 0), (1.3, 0, 0.8, 0), (1, 0, 1, 0.05),
    (2, 40, 0.9, 0.01), (1, 1, 1, 0), (1, 0, 1e-6, 0), (1, 2**31, 1, 0), (1, 0, 1, 1), (1e-4, 0, 0.9, 0),
)  # fmt: skip


@case(small={}, wide={"vocab_size": 9001}, ties={"ties": True}, broken={"broken": True})
def sample(m, vocab_size=301, ties=False, broken=False):
    logits = 3 * m.normal(len(_SETTINGS), vocab_size)
    logits[:, ::7] = -math.inf
    if ties:
        logits = (logits / 2).round().clamp(max=2)
    if broken:
        logits[0, 5] = logits[2, -1] = math.nan
        logits[1, 9] = logits[3, 0] = math.inf
        logits[4] = -math.inf
    uniform = torch.rand(len(_SETTINGS), 1, generator=m.generator)
    uniform[3], uniform[4] = 0.0, 1 - 2**-24
    settings = torch.cat((torch.tensor(_SETTINGS), uniform), dim=1).to(m.device)
    return calls.Sample(m.view(logits, torch.float32), settings, m.out(len(_SETTINGS), dtype=torch.int32))


@case(small={"vocab_size": 301}, wide={"vocab_size": 9001})
def log_sum_exp(m, vocab_size):
    logits = 30 * m.normal(4, vocab_size)
    logits[1, : vocab_size - 9] = -math.inf
    return calls.LogSumExp(m.view(logits, torch.float32), m.out(4, dtype=torch.float32))


case()(sparse_cases.layer_norm)
case(**sparse_cases.SELECTIONS)(sparse_cases.select_entries)
case(**sparse_cases.JOINS)(sparse_cases.join_selections)
case(**sparse_cases.ATTENTIONS)(sparse_cases.attend_selected)

# Between them these reach every GPU kernel, every way of reading a weight, and every type of cache.
REPRESENTATIVE = (
    "embed-int4", "take", "add", "concat", "norm-heads", "add_norm-plain", "linear-int8_64", "linear-fp8",
    "linear-mxfp4", "linear-nvfp4", "linear-int4_odd", "linear-int4_act_order", "linear-many_logits",
    "linear-deep_int4", "head_linear-own", "activate-situ", "angles", "rope_write-normed", "rope_write-fp8",
    "attend-decode_fp8", "attend-prefill_window", "attend-long", "attend-mla", "merge", "route-grouped",
    "experts-own", "experts-int4", "experts-many_shard", "conv-prefill", "delta-drafts",
    "delta-prefill_keyed", "mix-three", "sample-wide", "log_sum_exp-wide", "linear-int4_compact",
    "experts-int4_compact", "attend_expanded-chunks", "layer_norm", "select_entries-drafts",
    "join_selections", "attend_selected-runs_decode", "rotate-merged", "compress-fp8", "mix_streams-between",
    "mean_squares", "norm_all_heads", "scale_by_position",
)  # fmt: skip


def names(*ops):
    """The cases of these call types. Collectives have none: they need ranks."""
    return [name for name in CASES if name.partition("-")[0] in {op.name for op in ops}]


def build(name, device="cpu", dtype=torch.float32, pack=lambda weight: weight, fp8=FP8, seed=0):
    return CASES[name](Maker(device, dtype, pack, fp8, seed))


def check(name, run, device="cpu", dtype=torch.float32, pack=lambda weight: weight, fp8=FP8, seed=0):
    """Give `run` (such as `ops.run`) the case's call, and compare all it could touch with the reference's."""
    call, expected = (
        build(name, device, dtype, pack, fp8, seed),
        build(name, "cpu", dtype, fp8=fp8, seed=seed),
    )
    run(call)
    REFERENCE.kernels[type(expected)](expected)
    for (ours, written), (theirs, _) in zip(operands(call), operands(expected), strict=True):
        # Sums differ by their order and by rounded intermediates; a result may round the other way.
        noise = max(2e-5, 2 * torch.finfo(dtype).eps) if written else 0
        step = torch.finfo(ours.dtype).eps if written and ours.is_floating_point() else 0
        size = float(theirs.float().nan_to_num(0, 0, 0).square().mean().sqrt()) if step else 0
        torch.testing.assert_close(
            _whole(ours), _whole(theirs), rtol=noise + step if step else 0, atol=noise * size, equal_nan=True
        )


def _whole(tensor):
    return (tensor if tensor._base is None else tensor._base).cpu().double()
