"""The builders and variants of op_cases.py's cases for sparse attention. Each takes a `Maker`.

Index queries, keys and weights are small integers. Their scores are then exact in any type and any order of
summation, so selections can be compared exactly, and many of the scores are tied.
"""

import math

import torch

from atomlike.ops import calls

# Sequences, as (entries already cached, new rows). The last of each is a padding row.
_DECODE = ((36, 1), (0, 1), (150, 1), (10, 1), (-1, 1))
_DRAFTS = ((36, 3), (0, 1), (270, 4), (-1, 1))
_PREFILL = ((0, 37), (21, 1), (110, 40), (-1, 1))
_LONG = ((2500, 1), (3, 1))

_PER_HEAD = {"weighted": False, "heads": 2, "span": 8, "num_local": 1, "top_k": 3}
SELECTIONS = {
    "decode": {},
    "drafts": {"sequences": _DRAFTS, "cache": "bfloat16", "block_size": 6},
    "prefill": {"sequences": _PREFILL, "cache": "fp8"},
    "long": {"sequences": _LONG, "heads": 32, "head_dim": 128, "top_k": 300, "cache": "bfloat16"},
    "dcp": {"sequences": _DRAFTS, "dcp": True},
    "runs_decode": _PER_HEAD,
    "runs_prefill": _PER_HEAD | {"sequences": _PREFILL, "span": 12, "num_local": 2, "top_k": 5},
    "runs_long": _PER_HEAD | {"sequences": _LONG, "heads": 1, "head_dim": 128, "span": 128, "top_k": 4},
}
JOINS = {"": {}, "wide": {"ranks": 8, "rank": 7, "top_k": 200}}
_RUNS = {"heads": 6, "kv_heads": 2, "latent": False, "span": 8, "top_k": 3}
ATTENTIONS = {
    "decode": {},
    "drafts": {"sequences": _DRAFTS, "cache": "bfloat16", "block_size": 6},
    "prefill": {"sequences": _PREFILL, "cache": "fp8"},
    "dcp": {"sequences": _DRAFTS, "dcp": True, "lse": True},
    "mla": {"sequences": _LONG, "heads": 20, "dims": (576, 512), "top_k": 300, "cache": "bfloat16"},
    "shared_kv": {"sequences": _DRAFTS, "heads": 4, "dims": (64, 64), "lse": True, "cache": "bfloat16"},
    "runs_decode": _RUNS,
    "runs_prefill": _RUNS | {"sequences": _PREFILL, "span": 12},
    "runs_long": _RUNS | {"sequences": _LONG, "heads": 32, "dims": (128, 128), "span": 128, "top_k": 4},
}


def layer_norm(m):
    x = m.view(3 + m.normal(5, 70))
    return calls.LayerNorm(x, m.floats(70, mean=1.0), m.floats(70), 1e-2, m.out(5, 70))


def _small_integers(m, *shape):
    return m.integers(-2, 3, *shape, dtype=torch.int32).float()


def _cache(m, values, live, dtype):
    return m.pool(values.masked_fill(~live[:, :, None, None], math.nan), dtype)


def _random_list(m, available, count, top_k):
    chosen = torch.randperm(available, generator=m.generator)[:count].sort().values.tolist()
    return chosen + [-1] * (top_k - len(chosen))


def select_entries(
    m, sequences=_DECODE, heads=3, head_dim=24, top_k=11, weighted=True, span=1, num_local=0, block_size=16,
    cache="own", dcp=False,
):  # fmt: skip
    metadata, live = m.attention_metadata(sequences, block_size, dcp=dcp)
    rows = len(metadata.seq_lens)
    q = m.view(_small_integers(m, rows, heads, head_dim))
    head_weights = m.view(_small_integers(m, rows, heads)) if weighted else None
    k_cache = _cache(m, _small_integers(m, *live.shape, 1, head_dim), live, cache)
    shape = rows, 1 if weighted else heads, top_k
    indices, scores = m.out(*shape, dtype=torch.int32), m.out(*shape, dtype=torch.float32) if dcp else None
    return calls.SelectEntries(q, head_weights, k_cache, metadata, 0.25, span, num_local, indices, scores)


def join_selections(m, ranks=3, rank=1, top_k=11, block_size=4):
    """The sequences range from an empty one to one of which every rank has more than `top_k` entries."""
    lengths = (0, 3, top_k, 2 * top_k, 5 * ranks * top_k)
    held = [
        (torch.arange(length) // block_size % ranks).bincount(minlength=ranks).tolist() for length in lengths
    ]
    indices = torch.tensor([[_random_list(m, count, top_k, top_k) for count in counts] for counts in held])
    scores = _small_integers(m, *indices.shape) * m.normal(*indices.shape).sign()  # zeros of both signs
    scores = m.view(scores.masked_fill(indices < 0, -math.inf), torch.float32)
    out = m.out(len(lengths), 1, top_k, dtype=torch.int32)
    return calls.JoinSelections(m.ints(indices), scores, rank, block_size, out)


def attend_selected(
    m, sequences=_DECODE, heads=5, kv_heads=1, dims=(40, 32), latent=True, top_k=11, span=1, block_size=16,
    cache="own", dcp=False, lse=False,
):  # fmt: skip
    """Under DCP, a rank keeps any number of its candidates, so the lists have all lengths."""
    (metadata, live), (head_dim, v_head_dim) = m.attention_metadata(sequences, block_size, dcp=dcp), dims
    k_cache = _cache(m, m.normal(*live.shape, kv_heads, head_dim), live, cache)
    v_cache = k_cache[..., :v_head_dim]
    if not latent:
        v_cache = _cache(m, m.normal(*live.shape, kv_heads, v_head_dim), live, cache)
    lists = [
        [
            _random_list(m, -(-seq_len // span), 3 * row % top_k if dcp else top_k, top_k)
            for _ in range(kv_heads)
        ]
        for row, seq_len in enumerate(metadata.seq_lens.tolist())
    ]
    rows = len(lists)
    q, out = m.x(rows, heads, head_dim, spread=2.0), m.out(rows, heads, v_head_dim)
    lse = m.out(rows, heads, dtype=torch.float32) if lse else None
    return calls.AttendSelected(q, k_cache, v_cache, metadata, m.ints(lists), span, head_dim**-0.5, out, lse)
