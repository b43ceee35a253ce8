"""One workload for any worker: prefills, decodes and a late arrival, with `depth` plans in flight."""

from collections import deque
from unittest import mock

import numpy as np
import torch

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.protocol.cache_spec import ZERO_STATE
from atomlike.protocol.plan import PLACEHOLDER_TOKEN, BlockTableUpdate, Plan, SamplingMetadata
from atomlike.worker.gpu import GpuModelRunner
from atomlike.worker.gpu.device import Interpreter
from atomlike.worker.model_runner import ModelRunner
from tests.support.checkpoints import tiny

PROMPTS = {2: 21, 0: 5, 1: 14}  # lengths, by lane
# The lanes of each plan. Lane 1 brings its prompt into a decode step, and lane 0 sits one out.
STEPS = ((2, 0), (2, 0), (0, 2), (2, 0, 1), (1, 2), (0, 1, 2), (1,))
_BLOCKS = 2  # for each lane
_STATES = 3  # the committed one, and one for each plan in flight


def settings(family, device="cpu", **changes):
    fixed = {"max_model_len": 64, "max_num_seqs": 5, "max_num_batched_tokens": 64, "threads": 1}
    fixed |= {"dtype": "float32", "num_kv_blocks": 16}
    return make_config(**{"model": tiny(family), "device": device} | fixed | changes)


def play(worker, depth, steps=STEPS, before=lambda index: None):
    """The results. `before(i)` is called ahead of submitting plan i."""
    results, flying, lengths, turns, known = [], deque(), {}, {}, {}

    def collect():
        results.append(worker.collect())
        known.update(zip(flying.popleft(), results[-1].sampled_token_ids, strict=True))

    for index, lanes in enumerate(steps):
        new = [lane for lane in lanes if lane not in lengths]
        ids = [
            list(range(9 * lane + 3, 9 * lane + 3 + PROMPTS[lane]))
            if lane in new
            else [PLACEHOLDER_TOKEN if flying and lane in flying[-1] else known[lane]]
            for lane in lanes
        ]
        counts = list(map(len, ids))
        plan = Plan(
            req_pool_indices=list(lanes),
            start_positions=[lengths.get(lane, 0) for lane in lanes],
            query_lens=counts,
            num_samples=[1] * len(lanes),
            token_ids=np.concatenate(ids).astype(np.int32).tobytes(),
            sampling_metadata=[
                SamplingMetadata(
                    req_pool_idx=lane, prompt_len=PROMPTS[lane], temperature=0.7 * lane, seed=lane, logprobs=2
                )
                for lane in new
            ],
            block_table_updates=[
                BlockTableUpdate(group, lane, 0, [_BLOCKS * lane + block for block in range(_BLOCKS)])
                for group, each in enumerate(worker.info.groups)
                for lane in new
                if each.kind.name != "recurrent"
            ],
            state_reads=[ZERO_STATE if lane in new else _state(lane, turns[lane] - 1) for lane in lanes],
            state_writes=[
                (int(end) - 1, _state(lane, turns.get(lane, 0)))
                for lane, end in zip(lanes, np.cumsum(counts), strict=True)
            ],
        )
        for lane, count in zip(lanes, counts, strict=True):
            lengths[lane], turns[lane] = lengths.get(lane, 0) + count, turns.get(lane, 0) + 1
        before(index)
        worker.submit(plan)
        flying.append(lanes)
        if len(flying) == depth:
            collect()
    while flying:
        collect()
    return results


def _state(lane, turn):
    return _STATES * lane + turn % _STATES


def expected(family, steps=STEPS):
    """From the plain worker, one plan at a time, on the CPU kernels."""
    config = settings(family)
    with mock.patch.dict("os.environ", ATOMLIKE_BACKEND="cpu", ATOMLIKE_EMULATE="0"):
        return play(ModelRunner(config, ParallelState(config)), 1, steps)


def agree(results, wanted, within=0.0):
    assert [result.sampled_token_ids for result in results] == [result.sampled_token_ids for result in wanted]
    ours, theirs = (
        [[score.logprob, *score.top_logprobs] for result in some for score in result.logprobs.values()]
        for some in (results, wanted)
    )
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=within)


class Pretend(Interpreter):
    """CPU tensors under a GPU's rules: copies land only when waited for, and graphs have fixed results."""

    simulated, compiles = False, True

    def __init__(self, free=2 << 30):
        self.free, self.replays, self.waits, self._copies = free, [], 0, []

    def fetch(self, tensor):
        self._copies.append((torch.full_like(tensor, 99), tensor.clone()))
        return self._copies[-1][0]

    def mark(self):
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

    def room(self, work, share):
        work()
        return int(self.free * share)


def gpu_worker(family, device="cpu", stand_in=None, **changes):
    config = settings(family, device, **changes)
    return GpuModelRunner(config, ParallelState(config), stand_in)
