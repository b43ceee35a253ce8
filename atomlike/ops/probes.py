"""Probes: copies of a model's recorded calls, with its weights and layouts but with synthetic inputs.

The start-up guard, `doctor` and `kernels compile` use them. Decode, draft and prefill steps may each need a
differently compiled kernel, so an op gets a probe for every kind of step that its kernels tell apart.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from atomlike.ops import calls, sparse_probes
from atomlike.ops.backend import Backend
from atomlike.ops.batch import NO_REPLAY, PREVIOUS_ROW, AttentionMetadata, RecurrentMetadata, ReplayMetadata
from atomlike.ops.calls import Call
from atomlike.ops.kv_layout import values_in_keys
from atomlike.protocol.cache_spec import ZERO_STATE

StepShape = Sequence[tuple[int, int]]  # for each sequence in a step: (cached tokens, new tokens)

CACHES = ("k_cache", "v_cache", "cache", "records", "tails")
_ACTIVATIONS = (
    "x", "residual", "left", "right", "gate", "up", "q", "k", "v", "angles", "parts", "lse", "logits",
    "weights", "decay", "beta", "vectors", "head_weights", "scores", "other", "other_lse", "values", "gates",
    "streams", "mixing", "mean_squares",
)  # fmt: skip
_DECODE, _DRAFTS, _PREFILL = ((700, 1), (0, 1), (37, 1)), ((300, 2), (0, 1)), ((41, 90), (0, 45), (300, 1))
# These steps attend to a long cache in which one entry, an attention sink, outweighs each of the others by
# e^8. Together the others still hold much of the weight, which a kernel loses if it rounds small softmax
# weights to zero. The cache is just long enough for that, and for a merge of many splits.
_LONG_CACHE, _SINK_LOGIT = 2304, 8.0
_LONG_DECODE, _LONG_PREFILL = ((_LONG_CACHE - 1, 1),), ((_LONG_CACHE - 2, 2),)
# MLA's expanded form gets a small chunk. Then these are whole prompts, a turn that has so few rows that its
# keys are split, and a turn behind several chunks.
_PROBED_CHUNK = 512
_PROMPTS, _SPLIT_TURN, _CHUNKED_TURN = ((0, 140), (41, 130)), ((400, 20),), ((1100, 20), (0, 20))
_MIDDLE_TILE = 64  # (row, head) pairs of a sequence: too many for decode's tile, and few for prefill's
_REPLAYING_ROWS = 16  # under ReplaySSM, a sequence with more new tokens than this is a prefill chunk
# With the smaller steps, these reach each class of ops/triton/product_tiles.py.
_MANY_ROWS = (600, 1030)
_EXPERT_LOADS = (8, 32, 128, 160)  # rows for each expert
_SETTINGS = (
    (0, 0, 1, 0, 0), (1, 0, 1, 0, 0.3), (0.7, 20, 1, 0, 0.6), (1, 0, 0.8, 0, 0.4), (1.2, 40, 0.9, 0.02, 0.7),
)  # fmt: skip


def signature(value: Any) -> object:
    """A key that is equal for calls of one op with the same shapes, types and settings."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple):
        return tuple(map(signature, value))
    if isinstance(value, AttentionMetadata | RecurrentMetadata):
        return None
    if is_dataclass(value) and not isinstance(value, Backend):
        return type(value), *(signature(getattr(value, field.name)) for field in fields(value))
    return value


def distinct(recorded: Iterable[Call]) -> list[Call]:
    """Keep one call for each op and set of shapes. Collectives are left out, since they need other ranks."""
    own = (call for call in recorded if not isinstance(call, calls.COLLECTIVES))
    return list({signature(call): call for call in own}.values())


def _shapes(call: Call, max_num_tokens: int) -> list[StepShape]:
    if isinstance(call, calls.Attend):
        group = call.q.shape[1] // call.k_cache.shape[2]
        many_drafts = (300, max(2, _MIDDLE_TILE // group)), (0, 1)
        return [_DECODE, _DRAFTS, many_drafts, _PREFILL, _LONG_DECODE, _LONG_PREFILL]
    if isinstance(call, calls.SelectEntries | calls.AttendSelected):
        return sparse_probes.steps(call)
    if isinstance(call, calls.AttendExpanded):
        return [_PROMPTS, _SPLIT_TURN, _CHUNKED_TURN]
    if isinstance(call, calls.GatedDeltaRule):
        return [_DECODE, _DRAFTS, _PREFILL]
    if isinstance(call, calls.RopeWrite | calls.CausalConv1d):
        return [_DECODE, _PREFILL]
    if isinstance(call, calls.Compress):  # some rows end a group, and it may be their sequence's first
        ratio = len(call.position_bias)
        ending = (3 * ratio - 1, 1), (ratio - 1, 1)
        return [(*ending, (0, 1), (2 * ratio - 2, 3)), ((41, 90 + ratio), (0, 45), *ending)]
    rows = [len(_SETTINGS)]
    if isinstance(call, calls.MixStreams):
        rows += [130, _MANY_ROWS[-1]]
    if isinstance(call, calls.Linear | calls.HeadLinear | calls.FusedMoE):
        rows = [1, 48, 130]
    # A GPU leaves a large product of one type to torch, which compiles nothing.
    by_torch = isinstance(call, calls.Linear) and call.weight.data.dtype == call.x.dtype == call.out.dtype
    if isinstance(call, calls.Linear | calls.HeadLinear) and not by_torch:
        rows += _MANY_ROWS
    if isinstance(call, calls.FusedMoE):
        rows += [load * call.num_experts // call.ids.shape[1] for load in _EXPERT_LOADS]
    return [((0, min(count, max_num_tokens)),) for count in rows]


def probes(call: Call, max_num_tokens: int) -> Iterator[Call]:
    """Yield the probes of `call`. Their caches are the first blocks of its own, with unchanged contents."""
    for shape in dict.fromkeys(map(tuple, _shapes(call, max_num_tokens))):
        probe = probe_at(call, shape)
        if isinstance(probe, calls.Attend) and _has_sink(probe):
            # An entry's logit is now its key's last feature, plus noise with a deviation of about 0.25.
            probe.q.mul_(0.25 / (probe.scale * math.sqrt(probe.q.shape[2])))
            probe.q[..., -1] = 1 / probe.scale
        if isinstance(probe, calls.Activate | calls.FusedMoE) and probe.activation.kind == "clamped_silu":
            # Inputs of unit size would stay below the limit, so a kernel that ignores it would pass.
            for x in (probe.gate, probe.up) if isinstance(probe, calls.Activate) else (probe.x,):
                x.mul_(max(probe.activation.b, 1))
        yield probe


def _has_sink(probe: calls.Attend) -> bool:
    return probe.metadata.max_seq_len == _LONG_CACHE


def cache_contents(probe: Call) -> dict[str, Tensor]:
    """Random float32 values for each of the probe's caches, with NaN in stale entries and records."""
    generator = torch.Generator().manual_seed(0)
    contents = {name: torch.randn(x.shape, generator=generator) for name, x in caches_of(probe).items()}
    if isinstance(probe, calls.Attend) and _has_sink(probe):
        _add_sink(probe, contents["k_cache"], contents["v_cache"])
    if isinstance(probe, calls.SelectEntries):
        sparse_probes.small_integers(contents["k_cache"])
    if isinstance(probe, calls.Attend | calls.SelectEntries | calls.AttendSelected):
        for slot in probe.metadata.slot_mapping[probe.metadata.query_start_loc[1:] - 1].tolist():
            block, row = divmod(slot, probe.k_cache.shape[1])
            for values in contents.values():
                values[block, row + 1 :] = math.nan
    if isinstance(probe, calls.CausalConv1d | calls.GatedDeltaRule) and probe.metadata.replay is not None:
        _spoil_stale_records(probe.metadata.replay, probe.metadata.query_start_loc[:-1], contents["records"])
    return contents


def _spoil_stale_records(replay: ReplayMetadata, first_rows: Tensor, records: Tensor) -> None:
    stale = torch.ones(records.shape[:2], dtype=torch.bool)
    columns = (x[first_rows].tolist() for x in (replay.req_pool_indices, replay.state_lens, replay.positions))
    for ring, state_len, position in zip(*columns, strict=True):
        if state_len != NO_REPLAY:
            stale[ring, torch.arange(state_len, position) % records.shape[1]] = False
    records[stale] = math.nan


def _add_sink(probe: calls.Attend, keys: Tensor, values: Tensor) -> None:
    """The sink is the oldest entry that every row sees. Its value is zero and the other values have a mean of
    one, so the output shrinks by the share of their weight that a kernel loses."""
    block, row = divmod(int(probe.oldest_entries(torch.tensor(_LONG_CACHE))), keys.shape[1])
    sink = int(probe.metadata.block_table[0, block]), row
    values += 1
    keys[..., -1] = keys[sink] = values[sink] = 0
    keys[sink][:, -1] = _SINK_LOGIT


def _ints(values: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def make_attention_metadata(
    shape: StepShape, block_size: int, device: torch.device
) -> tuple[AttentionMetadata, int]:
    """Return a step's attention metadata and its number of blocks, which are assigned in reverse order."""
    counts = [-(-(cached + new) // block_size) for cached, new in shape]
    blocks = iter(reversed(range(sum(counts))))
    block_table = [[next(blocks) for _ in range(count)] + [0] * (max(counts) - count) for count in counts]
    rows = [
        (req_pool_idx, cached + row) for req_pool_idx, (cached, new) in enumerate(shape) for row in range(new)
    ]
    req_pool_indices, seq_lens = (
        [req_pool_idx for req_pool_idx, _ in rows],
        [position + 1 for _, position in rows],
    )
    slot_mapping = [
        block_table[req_pool_idx][position // block_size] * block_size + position % block_size
        for req_pool_idx, position in rows
    ]
    query_lens = [new for _, new in shape]
    metadata = AttentionMetadata(
        _ints(block_table, device),
        _ints(req_pool_indices, device),
        _ints(seq_lens, device),
        _ints(slot_mapping, device),
        _ints([0, *accumulate(query_lens)], device),
        max(query_lens),
        max(seq_lens),
        query_lens=tuple(query_lens),
        prefix_lens=tuple(cached for cached, _ in shape),
    )
    return metadata, sum(counts)


def make_recurrent_metadata(
    shape: StepShape, device: torch.device, ring_len: int = 0
) -> tuple[RecurrentMetadata, int]:
    """Return a step's recurrent metadata and its block count. Sequence s reads block 2s and writes 2s + 1.

    With a `ring_len`, a sequence that is decoding has ring s, and replays as many records as that has room
    for. The block that it writes is then a fold of the first half of them.
    """
    reads, writes, replay_rows = [], [], []
    for sequence, (cached, new) in enumerate(shape):
        write = 2 * sequence + 1
        reads += [2 * sequence if cached else ZERO_STATE] + [PREVIOUS_ROW] * (new - 1)
        state_len, fold_len, fold_write = NO_REPLAY, 0, -1
        if cached and new <= min(ring_len, _REPLAYING_ROWS):
            state_len = max(cached + new - ring_len, 0)
            fold_len = (state_len + cached + 1) // 2
            fold_write, write = write if fold_len > state_len else -1, -1
        writes += [-1] * (new - 1) + [write]
        replay_rows += [(sequence, cached + row, state_len, fold_len, fold_write) for row in range(new)]
    replay = None
    if ring_len:
        replay = ReplayMetadata(*(_ints(column, device) for column in zip(*replay_rows, strict=True)))
    query_lens = [new for _, new in shape]
    tensors = _ints(reads, device), _ints(writes, device), _ints([0, *accumulate(query_lens)], device)
    return RecurrentMetadata(*tensors, max(query_lens), replay), 2 * len(shape)


class _Activations:
    """Random rows with the strides of recorded ones. Slices of one buffer stay slices of one buffer."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self.generator = None if device.type == "meta" else torch.Generator(device).manual_seed(rows)
        self._buffers: dict[tuple[int, int, int], Tensor] = {}

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def like(self, x: Tensor) -> Tensor:
        row, offset = divmod(int(x.storage_offset()), x.stride(0))
        key = id(x if x._base is None else x._base), x.stride(0), row
        if key not in self._buffers:
            self._buffers[key] = self.normal((self.rows + 1) * x.stride(0), dtype=x.dtype)
        return self._buffers[key].as_strided((self.rows, *x.shape[1:]), x.stride(), offset)


def probe_at(call: Any, shape: StepShape) -> Call:
    rows, device = sum(new for _, new in shape), getattr(call, call.writes[0]).device
    activations, changes = _Activations(rows, device), dict[str, Any]()
    for field in fields(call):
        value = getattr(call, field.name)
        if value is None or field.name in CACHES:
            continue
        if field.name in call.writes:
            changes[field.name] = value.new_empty(rows, *value.shape[1:])
        elif field.name in _ACTIVATIONS:
            changes[field.name] = (
                tuple(map(activations.like, value)) if isinstance(value, tuple) else activations.like(value)
            )
    counting = torch.arange(rows, dtype=torch.int32, device=device)
    match call:
        case calls.Embed():
            changes["ids"] = call.first + counting * 7919 % call.weight.n
        case calls.Take():
            changes["rows"] = counting.flip(0)
        case calls.NormAllHeads():
            changes["mean_squares"].abs_().add_(0.5)
        case calls.Angles() | calls.ScaleByPosition():
            changes["positions"] = counting * 20011
        case calls.FusedMoE():
            top_k = call.ids.shape[1]
            changes["ids"] = (
                call.first + activations.normal(rows, max(top_k, len(call.down.data))).topk(top_k)[1].int()
            )
        case calls.SelectExperts() if call.table is not None:
            changes["token_ids"] = counting * 7919 % len(call.table)
        case calls.Compress():
            changes |= _compressor_caches(call, shape)
        case calls.Sample():  # a few tokens hold most of the mass, so that rounding does not decide the draw
            changes |= {
                "logits": changes["logits"].mul_(6),
                "settings": torch.tensor(_SETTINGS[:rows]).float().to(device),
            }
        case calls.Attend() | calls.RopeWrite() | calls.SelectEntries() | calls.AttendSelected():
            changes["metadata"], blocks = make_attention_metadata(shape, call.k_cache.shape[1], device)
            changes |= _first_blocks(call, caches_of(call), blocks)
        case calls.AttendExpanded():
            metadata, blocks = make_attention_metadata(shape, call.k_cache.shape[1], device)
            for name in ("block_table", "req_pool_indices", "prefix_lens", "query_lens"):
                changes[name] = getattr(metadata, name)
            changes |= {"chunk_entries": _PROBED_CHUNK, **_first_blocks(call, caches_of(call), blocks)}
        case calls.CausalConv1d() | calls.GatedDeltaRule():
            ring_len = 0 if call.records is None else call.records.shape[1]
            changes["metadata"], blocks = make_recurrent_metadata(shape, device, ring_len)
            changes |= _first_blocks(call, {"cache": call.cache}, blocks)
            if call.records is not None:
                changes |= _first_blocks(call, {"records": call.records}, len(shape))
    seq_lens = [cached + row + 1 for cached, new in shape for row in range(new)]
    return replace(call, **changes | sparse_probes.inputs(call, seq_lens, changes))


def _compressor_caches(call: calls.Compress, shape: StepShape) -> dict[str, Any]:
    """The two caches may lie in one arena, so the entries' blocks begin where the tails' bytes end."""
    metadata, blocks = make_attention_metadata(shape, call.tails.shape[1], call.tails.device)
    lengths = torch.tensor([cached + row + 1 for cached, new in shape for row in range(new)])
    ends = lengths % len(call.position_bias) == 0
    slots = torch.where(ends, ends.cumsum(0) - 1, -1)
    tails_bytes, entries_bytes = (x.stride(0) * x.itemsize for x in (call.tails, call.cache))
    first = -(-blocks * tails_bytes // entries_bytes)
    entries = _first_blocks(call, {"cache": call.cache}, first + int(slots.max()) // call.cache.shape[1] + 1)
    return {
        "metadata": metadata, "slot_mapping": _ints(slots, call.tails.device),
        "cache": entries["cache"][first:], **_first_blocks(call, {"tails": call.tails}, blocks),
    }  # fmt: skip


def caches_of(call: Call) -> dict[str, Tensor]:
    return {name: cache for name in CACHES if (cache := getattr(call, name, None)) is not None}


def _first_blocks(call: Call, caches: dict[str, Tensor], count: int) -> dict[str, Tensor]:
    """Stand-ins for some of the call's caches, with `count` blocks or rings, for a probe.

    They are views of the real pool if it is large enough, because Triton compiles a different kernel for a
    pool of over 2 GB.
    """
    if all(len(cache) >= count for cache in caches.values()):
        return {name: cache[:count] for name, cache in caches.items()}
    fresh = {name: cache.new_zeros(count, *cache.shape[1:]) for name, cache in caches.items()}
    if isinstance(call, calls.Attend | calls.AttendSelected) and values_in_keys(call.k_cache, call.v_cache):
        fresh["v_cache"] = fresh["k_cache"][..., : call.v_cache.shape[3]]
    return fresh
