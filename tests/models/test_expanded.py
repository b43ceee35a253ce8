"""MLA's expanded form gives what its absorbed form gives, in whole models and however they are split."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from atomlike.models.shard import Shard
from atomlike.ops import calls
from atomlike.ops.backend import Backend, choose
from atomlike.ops.batch import DECODING
from atomlike.ops.expansion import BreakEven, CacheChunk, chunks_of
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from atomlike.protocol.cache_spec import ZERO_STATE, CacheGroup
from atomlike.protocol.plan import BlockTableUpdate, Plan
from atomlike.worker.input_batch import InputBatch
from atomlike.worker.kv_pools import KVPools
from tests.models.harness import BLOCK, ThreadGroup, assert_close, load, make_ops
from tests.support.checkpoints import tiny

CPU, BLOCKS_EACH = torch.device("cpu"), 40
# Each step's (sequence, tokens before, rows). The second mixes both forms, in four runs.
STEPS = (
    ((0, 0, 140), (1, 0, 9), (2, 0, 20)),
    ((1, 9, 1), (0, 140, 131), (3, 0, 128), (2, 20, 30), (4, 0, 129)),
)


def plan_of(step, groups):
    sequences, starts, rows = map(list, zip(*step, strict=True))
    tokens = np.random.default_rng(len(step)).integers(3, 300, sum(rows), dtype=np.int32)
    return Plan(
        req_pool_indices=sequences,
        start_positions=starts,
        query_lens=rows,
        num_samples=[1] * len(step),
        token_ids=tokens.tobytes(),
        state_reads=[ZERO_STATE] * len(step),
        block_table_updates=[
            BlockTableUpdate(group, each, 0, list(range(each, 5 * BLOCKS_EACH, 5))[::-1])
            for group in range(len(groups))
            for each in sequences
        ],
    )


def run_steps(family, ops, shard=None):
    shard = shard or Shard()
    decoder, dcp = load(tiny(family), shard, ops), shard.dcp_group
    parts, block_tokens = decoder.cache_parts(BLOCK, "float32"), BLOCK * (dcp.size if dcp else 1)
    kinds = sorted({part.kind for part in parts})
    groups = [CacheGroup(kind=kind, blocks=5 * BLOCKS_EACH, block_tokens=block_tokens) for kind in kinds]
    caches = KVPools(groups, parts, CPU, dcp).caches
    limits = {"max_num_seqs": 5, "max_num_tokens": 512, "max_model_len": BLOCKS_EACH * block_tokens}
    inputs, logits = InputBatch(groups, **limits, dcp_group=dcp, device=CPU, to_device=None), []
    for plan in (plan_of(step, groups) for step in STEPS):
        inputs.write_tables(plan)
        inputs.fill(plan)
        logits.append(decoder.logits(ops, *decoder.forward(ops, inputs.batch(plan, None), caches)))
    return torch.cat(logits).log_softmax(-1)


def expanding_ops(seen):
    def attend(call):
        seen.append(call.query_lens)
        REFERENCE.kernels[type(call)](call)

    return Ops(CPU, torch.float32, choose(Backend("expanding", {calls.AttendExpanded: attend}), REFERENCE))


@pytest.mark.parametrize("family", ["deepseek_v3", "kimi_k3"])
def test_a_mixed_step_gives_what_the_absorbed_form_gives(family):
    seen = []
    assert_close(run_steps(family, expanding_ops(seen)), run_steps(family, make_ops()))
    assert set(seen) == {(140,), (131, 128), (129,)}


@pytest.mark.parametrize("dcp", [1, 2])
def test_it_does_under_tp_and_dcp(dcp):
    seen, groups, contexts = [], ThreadGroup.of(2), ThreadGroup.of(2)

    def rank(group, context):
        try:
            return run_steps(
                "deepseek_v3", expanding_ops(seen), Shard(group, dcp_group=context if dcp > 1 else None)
            )
        except BaseException:
            group.barrier.abort(), context.barrier.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        first, _ = pool.map(rank, groups, contexts)
    assert_close(first, run_steps("deepseek_v3", make_ops()))
    assert {rows for call in seen for rows in call} == {140, 131, 128, 129}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_cpu_stays_absorbed(backend):
    assert not make_ops(backend).has_kernel(calls.AttendExpanded)


@pytest.mark.parametrize(
    ("prefix_len", "rows", "expands"),
    [(0, 127, False), (0, 128, True), (200, 128, False), (100_000, 170, False), (100_000, 171, True),
     (DECODING, 500, False)],
)  # fmt: skip
def test_deepseeks_break_even(prefix_len, rows, expands):
    """Expanding a token takes 2 x 512 x 256 FLOPs a head, and saves each row 2 x (1,024 - 256)."""
    assert BreakEven(512, 128, 128)(prefix_len, rows) == expands


def test_short_sequences_share_a_chunk_and_long_ones_take_several():
    assert list(chunks_of((0, 20, 220, 0, 30), (30, 40, 10, 5, 150), capacity=100)) == [
        CacheChunk(slice(0, 70), (30, 40), (30, 60)),
        CacheChunk(slice(70, 80), (10,), (100,), 0, causal=False),
        CacheChunk(slice(70, 80), (10,), (30,), 100, causal=False),
        CacheChunk(slice(70, 80), (10,), (100,), 130),
        CacheChunk(slice(80, 85), (5,), (5,)),
        CacheChunk(slice(85, 235), (150,), (30,), 0, causal=False),
        CacheChunk(slice(85, 235), (150,), (150,), 30),
    ]
