"""Runs one sequence through decoders without an engine. Stages run in turn, and each TP rank is a thread."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import torch
from safetensors.torch import load_file, save_file

from atomlike.config import make_config
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.models.loader.load import load_decoder
from atomlike.models.shard import Shard
from atomlike.ops import select
from atomlike.ops.batch import PREVIOUS_ROW, AttentionMetadata, ForwardBatch, RecurrentMetadata
from atomlike.ops.shared_buffers import SharedBuffer, as_tensors
from atomlike.protocol.cache_spec import ZERO_STATE
from tests.support.checkpoints import tiny

BLOCK = 8
TOKENS = torch.randint(3, 300, (45,), generator=torch.Generator().manual_seed(0)).tolist()
CHUNKS = (29, 12, 1, 1, 1, 1)  # the tokens in each step: two prefill chunks, then four decodes


def make_ops(backend="reference"):
    return select.make_ops(torch.device("cpu"), torch.float32, 1, backend)


def load(folder, shard=None, ops=None, **settings):
    config = make_config(model=folder, **settings)
    return load_decoder(open_checkpoint(config), config, ops or make_ops(), shard or Shard())


SHARED = object()


class ThreadGroup:
    """Its peer memory is real, so all members must allocate together. A member that runs alone needs other
    `peers`: None, or `MetaPeers` on the meta device."""

    def __init__(self, rank, inputs, barrier, peers):
        self.rank, self.size, self.inputs, self.barrier = rank, len(inputs), inputs, barrier
        self.peers = peers if peers is not SHARED else self

    @classmethod
    def of(cls, size, peers=SHARED):
        inputs, barrier = [None] * size, threading.Barrier(size)
        return [cls(rank, inputs, barrier, peers) for rank in range(size)]

    def _exchange(self, x):
        self.inputs[self.rank] = x
        self.barrier.wait()
        gathered = torch.stack(self.inputs, dim=1)
        self.barrier.wait()
        return gathered

    def allocate(self, nbytes, cached=False):
        self.inputs[self.rank] = SharedBuffer.create(nbytes)
        self.barrier.wait()
        buffers = as_tensors(list(self.inputs), nbytes)
        self.barrier.wait()
        return buffers

    def all_reduce(self, x, out):
        out.copy_(self._exchange(x).sum(1))

    def all_gather(self, x, out):
        out.copy_(self._exchange(x))

    def all_to_all(self, x, out):
        out.copy_(self._exchange(x)[:, :, self.rank])


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def make_metadata(kind, tokens, start, end, context=None):
    """Block b of the sequence is block b of the pool."""
    rank, size = (context.rank, context.size) if context else (0, 1)
    ratio, entries, rows = kind.tokens_per_entry, kind.block_entries(BLOCK), end - start
    stores = [(p + 1) % ratio == 0 and p // ratio // entries % size == rank for p in range(end)]
    seq_lens = list(accumulate(map(int, stores)))
    return AttentionMetadata(
        ints(range(len(tokens) // BLOCK + 1))[None],
        ints([0] * rows),
        ints(seq_lens[start:]),
        ints(seq_lens[position] - 1 if stores[position] else -1 for position in range(start, end)),
        ints([0, rows]),
        rows,
        max(seq_lens[-1], 1),
    )


def make_batch(parts, tokens, start, end, step, context=None, logits_indices=None):
    """Recurrent state alternates between two blocks."""
    rows = end - start
    reads = [(step + 1) % 2 if start else ZERO_STATE] + [PREVIOUS_ROW] * (rows - 1)
    states = RecurrentMetadata(ints(reads), ints([-1] * (rows - 1) + [step % 2]), ints([0, rows]), rows)
    kinds = {part.kind for part in parts if part.kind.name != "recurrent"}
    attention = {kind: make_metadata(kind, tokens, start, end, context) for kind in kinds}
    return ForwardBatch(ints(tokens[start:end]), ints(range(start, end)), attention, states, logits_indices)


def make_caches(parts, tokens):
    blocks = len(tokens) // BLOCK + 2
    return {(part.layer, part.name): torch.zeros(blocks, part.rows, part.heads, part.width) for part in parts}


def run(ops, stages, tokens=TOKENS, chunks=CHUNKS, context=None):
    parts = [part for stage in stages for part in stage.cache_parts(BLOCK, "float32")]
    caches, logits = make_caches(parts, tokens), []
    for step, (start, end) in enumerate(pairwise([0, *accumulate(chunks)])):
        batch, outputs = make_batch(parts, tokens, start, end, step, context), ()
        for stage in stages:
            declared = stage.empty_inputs(ops, end - start)
            assert [(x.shape, x.is_floating_point()) for x in outputs] == [
                (x.shape, x.is_floating_point()) for x in declared
            ]
            outputs = stage.forward(ops, batch, caches, outputs)
        logits.append(stages[-1].logits(ops, *outputs))
    return torch.cat(logits).log_softmax(-1)


def logprobs(folder, *, backend="reference", tp=1, pp=1, dcp=1, ep=False, **settings):
    """Returns [len(TOKENS), vocab_size] logprobs, and checks that every rank computed the same bits."""
    groups = ThreadGroup.of(tp)
    contexts = [member for _ in range(tp // dcp) for member in ThreadGroup.of(dcp)]

    def rank(group, context):
        try:
            ops = make_ops(backend)
            for member in group, context:
                ops.connect(member)
            stages = [
                load(folder, Shard(group, stage, pp, context, ep), ops, **settings) for stage in range(pp)
            ]
            return run(ops, stages, context=context)
        except threading.BrokenBarrierError:
            return None  # the rank that broke it reports why
        except BaseException:
            for member in (*groups, *contexts):
                member.barrier.abort()
            raise

    with ThreadPoolExecutor(tp) as pool:
        first, *others = pool.map(rank, groups, contexts)
    assert all(torch.equal(first, other) for other in others)
    return first


def assert_close(actual, expected):
    """Compares every logprob at every position. Summing float32 in another order changes them by 1e-6."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < 2e-4


def edited(folder, target, tensors=None, **config_changes):
    """Copies a checkpoint. `tensors(dict)` edits its tensors in place, and a value of ... removes a key."""
    shutil.copytree(folder, target)
    config = json.loads((target / "config.json").read_text()) | config_changes
    (target / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
    if tensors is not None:
        stored = load_file(folder / "model.safetensors")
        tensors(stored)
        save_file(
            {name: each.contiguous().clone() for name, each in stored.items()}, target / "model.safetensors"
        )
    return target


def config_of(family, **changes):
    return json.loads((tiny(family) / "config.json").read_text()) | changes
