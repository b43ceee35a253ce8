"""One workload for any model runner: prefills, decodes and a late arrival, with `depth` plans in flight."""

from collections import deque
from unittest import mock

import numpy as np
import torch

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.protocol.cache_spec import ZERO_STATE, disjoint_blocks
from atomlike.protocol.plan import FAILED_TOKEN, PLACEHOLDER_TOKEN, BlockTableUpdate, Plan, SamplingMetadata
from atomlike.protocol.token_masks import TokenMasks
from atomlike.worker.cpu_model_runner import CpuModelRunner
from atomlike.worker.gpu import GpuModelRunner
from atomlike.worker.gpu.device import Gpu, Interpreter
from tests.support.checkpoints import VOCAB_SIZE, tiny

PROMPTS = {2: 21, 0: 5, 1: 14}  # prompt lengths, by request-pool index
# The sequences in each plan. Sequence 1's prefill joins a decode step, and sequence 0 skips a step.
# Throughout, `seq` is a sequence's request-pool index.
STEPS = ((2, 0), (2, 0), (0, 2), (2, 0, 1), (1, 2), (0, 1, 2), (1,))
MASKS = TokenMasks(b"\x55" * 42, {b"": np.arange(100, dtype=np.int32).tobytes()}, 0)  # even ids from 100 on
_BLOCKS = 2  # for each sequence
_STATES = 3  # recurrent blocks for each sequence: the committed one, and one for each plan in flight


def settings(family, device="cpu", **changes):
    fixed = {"max_model_len": 64, "max_num_seqs": 5, "max_num_batched_tokens": 64, "threads": 1}
    fixed |= {"dtype": "float32", "num_kv_blocks": 16}
    return make_config(**{"model": tiny(family), "device": device} | fixed | changes)


def run_steps(runner, depth, steps=STEPS, before=lambda index: None):
    """Run the steps and return their outputs. `before(i)` is called just before plan i is submitted."""
    results, in_flight, lengths, steps_done, known = [], deque(), {}, {}, {}
    for memory in runner.pools.memory:
        memory.fill_(0xFF)  # NaN, as what another cache group has left in a block may be
    groups = runner.info.groups
    most = [min(_BLOCKS, group.blocks_for(runner.info.max_model_len)) for group in groups]
    each = [_STATES if group.kind.name == "recurrent" else n for group, n in zip(groups, most, strict=True)]
    blocks = disjoint_blocks(groups, [count * len(PROMPTS) for count in each])
    states = blocks[-1] if groups[-1].kind.name == "recurrent" else range(_STATES * len(PROMPTS))

    def collect():
        results.append(runner.collect())
        known.update(zip(in_flight.popleft(), results[-1].sampled_token_ids, strict=True))
        assert known.get(1, 100) in (FAILED_TOKEN, *range(100, VOCAB_SIZE, 2))

    for index, seqs in enumerate(steps):
        new = [seq for seq in seqs if seq not in lengths]
        ids = [
            list(range(9 * seq + 3, 9 * seq + 3 + PROMPTS[seq]))
            if seq in new
            else [PLACEHOLDER_TOKEN if in_flight and seq in in_flight[-1] else known[seq]]
            for seq in seqs
        ]
        counts = list(map(len, ids))
        plan = Plan(
            req_pool_indices=list(seqs),
            start_positions=[lengths.get(seq, 0) for seq in seqs],
            query_lens=counts,
            num_samples=[1] * len(seqs),
            token_ids=np.concatenate(ids).astype(np.int32).tobytes(),
            sampling_metadata=[
                SamplingMetadata(
                    req_pool_idx=seq,
                    prompt_len=PROMPTS[seq],
                    temperature=0.7 * seq,
                    seed=seq,
                    logprobs=2,
                    token_masks=MASKS if seq == 1 else None,
                )
                for seq in new
            ],
            block_table_updates=[
                BlockTableUpdate(group, seq, 0, list(blocks[group][count * seq : count * (seq + 1)]))
                for group, count in enumerate(each)
                for seq in new
                if groups[group].kind.name != "recurrent"
            ],
            state_reads=[
                ZERO_STATE if seq in new else _state(states, seq, steps_done[seq] - 1) for seq in seqs
            ],
            state_writes=[
                (int(end) - 1, _state(states, seq, steps_done.get(seq, 0)))
                for seq, end in zip(seqs, np.cumsum(counts), strict=True)
            ],
        )
        for seq, count in zip(seqs, counts, strict=True):
            lengths[seq], steps_done[seq] = lengths.get(seq, 0) + count, steps_done.get(seq, 0) + 1
        before(index)
        runner.submit(plan)
        in_flight.append(seqs)
        if len(in_flight) == depth:
            collect()
    while in_flight:
        collect()
    return results


def _state(states, seq, step_number):
    return states[_STATES * seq + step_number % _STATES]


def expected(family, steps=STEPS):
    """The outputs of the CPU's model runner, which runs one plan at a time."""
    config = settings(family)
    with mock.patch.dict("os.environ", ATOMLIKE_BACKEND="cpu", ATOMLIKE_EMULATE="0"):
        return run_steps(CpuModelRunner(config, ParallelState(config)), 1, steps)


def agree(results, wanted, within=0.0):
    assert [result.sampled_token_ids for result in results] == [result.sampled_token_ids for result in wanted]
    assert not any(FAILED_TOKEN in result.sampled_token_ids for result in results)
    ours, theirs = (
        [[score.logprob, *score.top_logprobs] for result in some for score in result.logprobs.values()]
        for some in (results, wanted)
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=within)


class FakeGpu(Interpreter):
    """CPU tensors under a GPU's rules: copies arrive only when waited for, and graphs have fixed outputs."""

    simulated, compiles = False, True
    graph_wins = frozenset()

    def __init__(self, free=3 << 30):
        self.free, self.replays, self.waits, self._copies = free, [], 0, []

    def to_host(self, tensor):
        self._copies.append((torch.full_like(tensor, 99), tensor.clone()))
        return self._copies[-1][0]

    def record_event(self):
        copies, self._copies = self._copies, []

        def wait():
            self.waits += 1
            for host, values in copies:
                host.copy_(values)

        return wait

    def capture(self, forward):
        outputs = [output.clone() for output in forward()]

        def replay():
            self.replays.append(len(outputs[0]))
            return [fixed.copy_(output) for fixed, output in zip(outputs, forward(), strict=True)]

        return replay

    def seconds(self, work):
        """Every step takes as long, except for the graphs of the sizes in `graph_wins`."""
        self.replays = []
        work()
        sizes, self.replays = self.replays, []
        return 1.0 if set(sizes) & self.graph_wins else 2.0

    def measure_free_memory(self, work, share):
        work()
        return int(self.free * share)


def gpu_runner(family, device="cpu", fake_gpu=None, **changes):
    config = settings(family, device, **changes)
    with mock.patch.object(
        Gpu, "seconds", return_value=1.0
    ):  # a real card's timings must not choose the path
        return GpuModelRunner(config, ParallelState(config), fake_gpu)
