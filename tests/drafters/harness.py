"""The real engine over a real model runner in this process, and drafters that have learned its answers."""

import contextlib
import functools
import os
from unittest import mock

import torch

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.engine.core import EngineCore
from atomlike.engine.spec_decode import speculator
from atomlike.ops.calls import Sample
from atomlike.protocol import metrics
from atomlike.protocol.metrics import SharedStats
from atomlike.worker.gpu import GpuModelRunner
from atomlike.worker.startup import make_model_runner
from tests.engine.rig import Rig
from tests.support.checkpoints import tiny
from tests.support.drafters import tiny_drafter, tiny_mtp, trained_drafter, trained_mtp
from tests.support.pd import ids

PROMPTS = [ids(21, seed=1), ids(21, seed=2)]
NUM_LEARNED, NUM_DRAFTS = 28, 3
_SMALL = {"threads": 1, "block_size": 4, "max_model_len": 256, "max_num_seqs": 8, "num_kv_blocks": 256}


class RealRig(Rig):
    """A step costs the same however many drafts it has, so that their number does not depend on the clock."""

    def __init__(self, model, env=None, fake_gpu=None, multi_step_s=0, proposer=None, **settings):
        config = make_config(model=model, **_SMALL | settings)
        with mock.patch.dict(os.environ, env or {}):
            parallel = ParallelState(config)
            self.runner = (
                GpuModelRunner(config, parallel, fake_gpu)
                if fake_gpu
                else make_model_runner(config, parallel)
            )
        self.worker, self.info, self.plans, self.outputs = self, self.runner.info, [], []
        self.core = EngineCore(config, self.info, SharedStats(), self.send, proposer=proposer)
        self.start_loop(None, 0, multi_step_s)

    def set_interrupts(self, interrupts):
        self.runner.interrupts = interrupts

    def submit(self, plan):
        self.plans.append(plan)
        self.runner.submit(plan)

    def collect(self):
        self.outputs.append(self.runner.collect())
        return self.outputs[-1]

    def step(self):
        with mock.patch.object(speculator, "perf_counter", lambda: float(len(self.outputs))):
            return super().step()

    def generate(self, *requests):
        """Each request is a prompt and its parameters. They run together."""
        answers = [self.add(prompt, **params) for prompt, params in requests]
        self.run_until_idle()
        self.assert_empty()
        return [
            [(answer.tokens(i), [s for d in deltas for s in d.logprobs or ()], answer.reason(i))
             for i, deltas in enumerate(answer.deltas)]
            for answer in answers
        ]  # fmt: skip

    def greedy(self, prompt, count):
        [[(tokens, _, _)]] = self.generate((prompt, {"temperature": 0, "max_tokens": count}))
        return tokens

    @property
    def acceptance(self):
        return self.metric(metrics.ACCEPTED_TOKENS), self.metric(metrics.DRAFT_TOKENS)

    def watch_draft_logits(self):
        """A list that gets the logits of each draft that is drawn by a launch, and not within a segment."""
        seen, greedy = [], self.runner.draft_runner._greedy

        def observer(call):
            if isinstance(call, Sample) and call.settings.data_ptr() == greedy.data_ptr():
                seen.append(call.logits[0].clone())
            return contextlib.nullcontext()

        self.runner.ops.observer = observer
        return seen


def random_drafter(family, kind, **changes):
    """The model's folder, and the settings that give it this kind of drafter."""
    if kind == "mtp":
        return tiny_mtp(family), {"method": "mtp"}
    return tiny(family), {"method": kind[:6], "draft_model": tiny_drafter(kind, tiny(family), **changes)}


@functools.cache
def learned_drafter(family, kind):
    """The same, for a drafter that knows most of the first `NUM_LEARNED` greedy tokens after `PROMPTS`."""
    plain, settings = RealRig(tiny(family)), {"num_speculative_tokens": NUM_DRAFTS}
    learned = [prompt + plain.greedy(prompt, NUM_LEARNED) for prompt in PROMPTS], len(PROMPTS[0]), NUM_DRAFTS
    with torch.enable_grad():
        if kind == "mtp":
            return trained_mtp(family, *learned), settings | {"method": "mtp"}
        drafter = trained_drafter(kind, tiny(family), *learned)
    return tiny(family), settings | {"method": kind[:6], "draft_model": drafter}
