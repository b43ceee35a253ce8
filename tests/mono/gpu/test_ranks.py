"""Two rank processes, each an emulated MI355X with weak memory, whose resident grids wait for each other."""

import re
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from atomlike.emulator import Conditions, Kernel
from atomlike.models.shard import Shard
from atomlike.mono.compare import distance
from atomlike.mono.gpu import GpuRuntime, collectives
from atomlike.mono.program import Program
from atomlike.ops import calls
from atomlike.ops.guard import row_error
from atomlike.ops.select import make_ops
from atomlike.ops.triton.emulation import emulated_gpu
from tests.models import harness
from tests.mono.gpu.steps import poison
from tests.support.checkpoints import tiny
from tests.support.ranks import on_ranks
from tests.support.tiers import EXHAUSTIVE

CPU = torch.device("cpu")
EMULATING = {"ATOMLIKE_EMULATE": "gfx950"}
TOKENS = harness.TOKENS
# The fences around messages. A sending tile's write-back is the one whose atomic returns a count; without the
# greeting's, the launch would only time out.
SYSTEM_FENCES = {
    "buffer_wbl2": r"buffer_wbl2 sc0 sc1(?=(?:(?!_atomic_)[\s\S])*_atomic_add.* sc0 sc1)",
    "buffer_inv": r"buffer_inv sc0 sc1",
}
pytestmark = pytest.mark.slow


def on_two_gpus(work, folder, **layout):
    return on_ranks(work, folder, environment=EMULATING, tensor_parallel_size=2, **layout)


def runtime_of(parallel, dtype, peer_wait_s=120):
    emulated_gpu("gfx950").conditions = Conditions(
        weak_memory=True, seed=parallel.rank, peer_wait_s=peer_wait_s
    )
    return GpuRuntime(ops := make_ops(CPU, dtype, 1, "triton")), ops


def last_step(folder, shard, dtype, rows):
    """The reference ops do the prompt. Returns a function of `Ops` for its last rows, and those ops."""
    ops, first = replace(harness.make_ops(), dtype=dtype), len(TOKENS) - rows
    decoder = harness.load(folder, shard, ops)
    parts = decoder.cache_parts(harness.BLOCK, str(dtype).removeprefix("torch."))
    caches = harness.make_caches(parts, TOKENS)
    decoder.forward(ops, harness.make_batch(parts, TOKENS, 0, first, 0, shard.dcp_group), caches)
    batch = harness.make_batch(parts, TOKENS, first, len(TOKENS), 1, shard.dcp_group)
    return (lambda ops: [decoder.logits(ops, *decoder.forward(ops, batch, caches))]), ops


def _decode(folder, dtype, rows, parallel):
    shard = Shard(parallel.tp_group, dcp_group=parallel.dcp_group)
    forward, reference = last_step(folder, shard, dtype, rows)
    runtime, ops = runtime_of(parallel, dtype)
    program = Program(runtime, ops, forward)
    assert (program.segments, program.launched) == (1, set())
    assert sum(isinstance(call, calls.AllReduce) for call in program.calls) > 4
    poison(program.calls)
    [logits] = program.run(rows)
    error = 0.0 if dtype == torch.float32 else distance(reference, program, rows, forward, logits=True)
    assert not runtime.failed()
    return logits.tolist(), error


@pytest.mark.parametrize(
    ("family", "dcp", "rows"),
    [
        ("kimi_k3", 1, 1),
        ("deepseek_v3", 2, 3),
        pytest.param("qwen3_moe", 1, 20, marks=EXHAUSTIVE),
        pytest.param("glm_moe_dsa", 2, 3, marks=EXHAUSTIVE),
        pytest.param("minimax_m2", 1, 3, marks=EXHAUSTIVE),  # it also all-reduces two floats for each row
    ],
)
def test_two_ranks_are_one_segment_each_and_match_one_rank(tmp_path, family, dcp, rows):
    work = partial(_decode, tiny(family), torch.float32, rows)
    (first, _), (second, _) = on_two_gpus(work, tmp_path, decode_context_parallel_size=dcp)
    assert first == second
    forward, ops = last_step(tiny(family), Shard(), torch.float32, rows)
    harness.assert_close(torch.tensor(first).log_softmax(-1), forward(ops)[0].log_softmax(-1))


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=EXHAUSTIVE) for each in ("kimi_k3", "deepseek_v3")]
)
def test_two_ranks_in_bfloat16(tmp_path, family):
    (first, error), (second, _) = on_two_gpus(partial(_decode, tiny(family), torch.bfloat16, 2), tmp_path)
    assert first == second
    assert error < 8 * torch.finfo(torch.bfloat16).eps


def _collectives(parallel, runtime):
    """Every kind of collective, in more exchanges than there are slots. Returns the segment and a check."""
    group, x = parallel.tp_group, torch.zeros(3, 2, 50)
    kinds = {calls.AllReduce: x.shape, calls.AllGather: (3, 2, 2, 50), calls.AllToAll: x.shape}
    step = [op(x, group, torch.empty(shape)) for _ in range(2) for op, shape in kinds.items()]

    def error_of(segment, launch):
        x.copy_(torch.randn(x.shape, generator=torch.Generator().manual_seed(2 * launch + parallel.rank)))
        segment(3)
        expected = [torch.empty_like(call.out) for call in step]
        for call, out in zip(step, expected, strict=True):
            getattr(group, call.name)(x, out)
        return max(
            row_error(call.out.flatten(1), out.flatten(1)) for call, out in zip(step, expected, strict=True)
        )

    return step, error_of


def _launches_and_fences(parallel):
    runtime, _ = runtime_of(parallel, torch.float32)
    step, error_of = _collectives(parallel, runtime)
    segments = runtime.build(step), runtime.build(step)  # they share the mailbox and its counters
    errors = {"intact": max(error_of(segments[each], launch) for launch, each in enumerate((0, 0, 1, 0, 1)))}
    for launch, fence in enumerate(SYSTEM_FENCES, 10):

        def at_device_scope(assembly, *args, fence=fence, **keywords):
            edited, count = re.subn(SYSTEM_FENCES[fence], f"{fence} sc1", assembly)
            assert count
            return Kernel(edited, *args, **keywords)

        with (
            mock.patch("atomlike.ops.triton.emulation.Kernel", at_device_scope),
            mock.patch.object(emulated_gpu("gfx950"), "_kernels", {}),
        ):
            errors[fence] = error_of(segments[0], launch)
    assert not runtime.failed()
    return errors


@pytest.mark.compiled
def test_launches_follow_each_other_and_need_fences_of_system_scope(tmp_path):
    by_rank = on_two_gpus(_launches_and_fences, tmp_path)
    assert [errors["intact"] for errors in by_rank] == [0, 0]
    for fence in SYSTEM_FENCES:
        assert max(errors[fence] for errors in by_rank) > 0.1, fence


def _reduced_both_ways(parallel):
    runtime, _ = runtime_of(parallel, torch.bfloat16)
    x = torch.randn(20, 600, generator=torch.Generator().manual_seed(parallel.rank)).bfloat16()
    whole, scattered = (calls.AllReduce(x, parallel.tp_group, torch.zeros_like(x)) for _ in range(2))
    runtime.build([whole])(19)
    with mock.patch.object(collectives, "LARGE_BYTES", x.nbytes):
        segment = runtime.build([scattered] * 3)
    segment(19)
    assert len(segment.stages) == 9
    assert not runtime.failed()
    return x.tolist(), whole.out.tolist(), scattered.out.tolist()


def test_a_large_reduction_gives_the_bits_of_a_small_one(tmp_path):
    by_rank = on_ranks(_reduced_both_ways, tmp_path, environment=EMULATING, tensor_parallel_size=3)
    expected = sum(torch.tensor(x) for x, _, _ in by_rank).bfloat16()
    expected[19] = 0  # this row is not in use
    for _, whole, scattered in by_rank:
        assert whole == scattered == expected.tolist()


def _peer_is_absent(parallel):
    runtime, _ = runtime_of(parallel, torch.float32, peer_wait_s=0.2)
    step, _ = _collectives(parallel, runtime)
    segment = runtime.build(step)
    segment.greeting_timeout_ns = 1_000_000
    if parallel.rank == 0:
        poison(step)
        segment(3)
    parallel.share(None, None)  # the absent rank lives until the other has given up
    return runtime.failed(), parallel.rank == 0 and all(call.out.isnan().all() for call in step)


def test_a_rank_that_never_launches_ends_its_peers_wait(tmp_path):
    assert on_two_gpus(_peer_is_absent, tmp_path) == [(True, True), (False, False)]
