"""On the CPU kernels, ReplaySSM gives the very bits that running each token once does."""

import math
import random
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import pytest
import torch

from atomlike.layers.delta import DeltaRule
from atomlike.ops.batch import NO_REPLAY, PREVIOUS_ROW, RecurrentMetadata, ReplayMetadata
from atomlike.ops.cpu import supported_isas
from atomlike.protocol.cache_spec import ZERO_STATE
from tests.models import harness
from tests.models.harness import ints
from tests.ops.test_cpu import cpu_ops
from tests.support import op_cases
from tests.support.checkpoints import tiny

LENGTH = 200  # tokens in each sequence
PROMPTS = (0, 5, 90)  # the last is still being prefilled, in chunks, while the others decode
CHUNK = 30
INPUTS = {"conv": ("x",), "delta": ("q", "k", "v", "decay", "beta")}
LAYERS = {
    "conv": op_cases.conv,
    "gated_deltanet": op_cases.delta,
    "kda": partial(op_cases.delta, keyed=True, bound=-5.0),
}


@dataclass
class Rows:
    """One sequence's part of a step."""

    sequence: int
    start: int
    count: int
    kept: int  # the rows after these are rejected drafts
    read: int
    write: int = -1
    state_len: int = NO_REPLAY
    fold_len: int = 0
    fold_write: int = -1


def metadata_of(step):
    reads = [read for rows in step for read in [rows.read] + [PREVIOUS_ROW] * (rows.count - 1)]
    writes = [write for rows in step for write in [-1] * (rows.count - 1) + [rows.write]]
    replay = [
        (rows.sequence, rows.start + row, rows.state_len, rows.fold_len, rows.fold_write)
        for rows in step
        for row in range(rows.count)
    ]
    counts = [rows.count for rows in step]
    tensors = map(ints, (reads, writes, [0, *accumulate(counts)]))
    return RecurrentMetadata(*tensors, max(counts), ReplayMetadata(*map(ints, zip(*replay, strict=True))))


def state_block(sequence, length):
    """Each state that is ever saved has a block of its own."""
    return sequence * LENGTH + length - 1 if length else ZERO_STATE


def schedule(sequence, ring_len, max_rows, rng):
    """Yield a sequence's rows for each step: its prompt, and then random drafts, rejections and folds."""
    length, prompt, block = 0, PROMPTS[sequence], partial(state_block, sequence)
    while length < prompt:
        count = min(CHUNK, prompt - length)
        yield Rows(sequence, length, count, count, block(length), block(length + count))
        length += count
    state_len = length
    while length < LENGTH:
        count = rng.randint(1, min(max_rows, state_len + ring_len - length, LENGTH - length))
        rows = Rows(sequence, length, count, rng.randint(1, count), block(state_len), state_len=state_len)
        full = length + rows.kept - state_len == ring_len  # the next step's rows would not fit
        if length > state_len and (full or rng.random() < 0.3):
            rows.fold_len = state_len = rng.randint(state_len + 1, length)
            rows.fold_write = block(state_len)
        yield rows
        length += rows.kept


def same_bits(actual, expected):
    return torch.equal(actual.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(("ring_len", "max_rows"), [(3, 1), (11, 5), (70, 64)])
@pytest.mark.parametrize("layer", LAYERS)
def test_drafts_rejections_and_folds_leave_every_bit_as_it_is(layer, ring_len, max_rows, isa):
    ops, make, rng = cpu_ops(2, isa), op_cases.Maker(), random.Random(ring_len)
    whole = LAYERS[layer](make, [(0, LENGTH)] * len(PROMPTS), snapshots=1)
    ops.run(whole)
    states = whole.cache[whole.metadata.state_writes]  # after each token, and so numbered as `state_block`
    cache = torch.full_like(states, math.nan)
    width = sum(getattr(whole, name)[0].numel() for name in INPUTS[whole.name] if name != "q")
    records = torch.full((len(PROMPTS), ring_len, width), math.nan)

    schedules, folds = [schedule(each, ring_len, max_rows, rng) for each in range(len(PROMPTS))], 0
    while step := [rows for each in schedules if (rows := next(each, None))]:
        tokens = [rows.sequence * LENGTH + rows.start + row for rows in step for row in range(rows.count)]
        kept = torch.tensor([row < rows.kept for rows in step for row in range(rows.count)])
        inputs = {name: getattr(whole, name)[tokens] for name in INPUTS[whole.name]}
        for values in inputs.values():
            values[~kept] = math.nan
        for rows in step:
            stale = [position % ring_len for position in range(rows.start, rows.state_len + ring_len)]
            records[rows.sequence, stale] = math.nan
        call = replace(whole, **inputs, metadata=metadata_of(step), cache=cache, records=records)
        for _ in range(2):  # a step can be redone
            call.out = make.out(len(tokens), *whole.out.shape[1:])
            ops.run(call)
            assert same_bits(call.out[kept], whole.out[tokens][kept])
        folds += sum(rows.fold_write >= 0 for rows in step)
        saved = [block for rows in step for block in (rows.write, rows.fold_write) if block >= 0]
        assert same_bits(cache[saved], states[saved])
    assert folds > len(PROMPTS)


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear"])
def test_a_model_replays_from_the_records_that_its_layers_ask_for(family):
    ops, tokens, ring_len, prompt = harness.make_ops("cpu"), harness.TOKENS[:16], 8, 9
    decoder = harness.load(tiny(family), ops=ops)
    parts = decoder.cache_parts(harness.BLOCK, "float32")
    caches = harness.make_caches(parts, tokens)
    mixers = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, DeltaRule)]
    widths = {key: width for mixer in mixers for key, width in mixer.record_widths().items()}
    assert widths and not widths.keys() & caches.keys()
    caches |= {key: torch.full((1, ring_len, width), math.nan) for key, width in widths.items()}

    decoder.forward(ops, harness.make_batch(parts, tokens, 0, prompt, 0), caches)
    logits = []
    for start, end in ((prompt, 12), (12, 13), (13, 16)):
        recurrent = metadata_of([Rows(0, start, end - start, end - start, read=0, state_len=prompt)])
        batch = replace(harness.make_batch(parts, tokens, start, end, 1), recurrent=recurrent)
        logits.append(decoder.logits(ops, *decoder.forward(ops, batch, caches)))
    expected = harness.run(ops, [decoder], tokens, [len(tokens)])
    assert torch.equal(torch.cat(logits).log_softmax(-1), expected[prompt:])
    assert not any(caches[key][0, prompt % ring_len].isnan().any() for key in widths)
