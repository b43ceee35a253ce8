"""Embeddings through the real scheduler and model runners, in one process, so that every step is known."""

from array import array
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.engine.core import EngineCore
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import AddRequest, EngineCoreRequest
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.pooling import PoolingParams
from atomlike.protocol.sampling import SamplingParams
from atomlike.worker.cpu_model_runner import CpuModelRunner
from atomlike.worker.gpu import GpuModelRunner
from tests.support.checkpoints import FAMILIES, tiny
from tests.support.embedders import embedder, oracle_embedding
from tests.support.pd import ids
from tests.worker.gpu.script import FakeGpu

METHODS = ("last", "mean")
PROMPTS = [ids(length, seed) for seed, length in enumerate((70, 1, 33, 16))]
QUICK = ("llama", "granitemoe", "qwen3_next")  # Granite scales its logits, and Qwen3-Next is a hybrid.
REPEATING = {"temperature": 0, "logit_bias": {10: 100}, "ignore_eos": True, "logprobs": 0}


class Engine:
    def __init__(self, model, gpu=False, proposer=None, **settings):
        fixed = {"threads": 1, "block_size": 8, "max_model_len": 128, "max_num_seqs": 8, "num_kv_blocks": 64}
        config = make_config(model=model, dtype="float32", **fixed | settings)
        parallel = ParallelState(config)
        self.runner = GpuModelRunner(config, parallel, FakeGpu()) if gpu else CpuModelRunner(config, parallel)
        self.core = EngineCore(config, self.runner.info, SharedStats(), self._receive, proposer=proposer)
        self.outputs, self.chunks = {}, defaultdict(list)  # by request id
        self.num_mixed_steps = self._num_requests = 0

    def _receive(self, outputs):
        for id, delta in outputs.by_request():
            if self.outputs.setdefault(id, delta) is not delta:
                self.outputs[id].merge(delta)

    def add(self, prompt, method=None, normalize=False, **params):
        pooling = method and PoolingParams(method=method, normalize=normalize)
        request = EngineCoreRequest(
            prompt=array("i", prompt).tobytes(), params=SamplingParams(**params), pooling=pooling
        )
        self._num_requests += 1
        self.core.start_request(self.core.add_request(AddRequest(self._num_requests, request, 0.0)))
        return self._num_requests

    def run(self):
        in_flight = deque()
        while self.core.seq_groups or in_flight:
            if len(in_flight) < self.runner.depth and (batch := self.core.schedule()):
                for sequence, start in zip(batch.sequences, batch.start_positions, strict=True):
                    self.chunks[sequence.seq_group.id].append(start)
                self.num_mixed_steps += len({s.seq_group.pooler is None for s in batch.sequences}) == 2
                self.runner.submit(batch.plan())
                in_flight.append(batch)
            else:
                self.core.commit(in_flight.popleft(), self.runner.collect())
                self.core.flush_outputs()
        assert self.core.scheduler.kv_cache.num_used_blocks == 0

    def embed(self, prompt, method):
        id = self.add(prompt, method)
        self.run()
        return self.outputs[id]


def vector(output):
    assert (output.finish_reason, output.token_ids) == ("stop", [])
    return np.frombuffer(output.embedding, "<f4")


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize(
    "family", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FAMILIES]
)
def test_embeddings_match_transformers_and_have_the_same_bits_in_any_batch(family):
    cases = [(prompt, method) for prompt in PROMPTS for method in METHODS]
    alone = Engine(tiny(family), enable_prefix_caching=False)
    wanted = [alone.embed(*case).embedding for case in cases]
    reply = alone.add(PROMPTS[2], max_tokens=40, **REPEATING)
    alone.run()
    if family != "kimi_k3":  # `transformers` lacks it.
        for (prompt, method), ours in zip(cases, wanted, strict=True):
            theirs = oracle_embedding(family, prompt, method, normalize=False)
            np.testing.assert_allclose(np.frombuffer(ours, "<f4"), theirs, rtol=0, atol=2e-4)

    busy = Engine(tiny(family), proposer=NgramProposer(), max_num_batched_tokens=13, method="ngram")
    beside = busy.add(PROMPTS[2], max_tokens=40, **REPEATING)
    for _ in range(2):  # The second round finds the first one's blocks in the prefix cache.
        added = [busy.add(*case) for case in cases]
        busy.run()
        assert [busy.outputs[id].embedding for id in added] == wanted
    assert busy.outputs[beside].logprobs == alone.outputs[reply].logprobs
    assert busy.num_mixed_steps > 5 and busy.core.stats.values[metrics.ACCEPTED_TOKENS] > 0
    last, mean = (busy.outputs[id].cached_tokens for id in added[:2])
    assert last > 0 and mean == 0


@pytest.mark.parametrize("caching", [True, False])
def test_a_preempted_mean_counts_each_row_once(caching):
    wanted = Engine(tiny("llama")).embed(PROMPTS[0], "mean").embedding
    engine = Engine(tiny("llama"), num_kv_blocks=12, max_num_batched_tokens=3, enable_prefix_caching=caching)
    engine.add([5], max_tokens=40, **REPEATING)
    id = engine.add(PROMPTS[0], "mean")
    engine.run()
    assert engine.core.scheduler.num_preemptions  # The embedding is the younger, so it was the victim.
    assert engine.chunks[id].count(0) == (1 if caching else 2)
    assert engine.outputs[id].embedding == wanted


def test_a_prompt_may_fill_the_whole_context():
    prompt = ids(128)
    ours = vector(Engine(tiny("llama"), num_kv_blocks=16).embed(prompt, "last"))
    np.testing.assert_allclose(ours, oracle_embedding("llama", prompt, "last", normalize=False), atol=2e-4)


@pytest.mark.parametrize(("family", "headless"), [("qwen3_next", False), ("mistral", True)])
def test_the_gpu_model_runner_embeds_with_two_plans_in_flight(family, headless, tmp_path):
    model = embedder(tmp_path, family, "mean", headless=headless)
    engine = Engine(model, gpu=True, max_num_batched_tokens=16)
    if not headless:
        engine.add(PROMPTS[2], max_tokens=12, **REPEATING)
    cases = [(prompt, method) for prompt in PROMPTS for method in METHODS]
    added = [engine.add(*case, normalize=True) for case in cases]
    engine.run()
    assert engine.runner.info.async_scheduling and (headless or engine.num_mixed_steps)
    for id, case in zip(added, cases, strict=True):
        np.testing.assert_allclose(vector(engine.outputs[id]), oracle_embedding(family, *case), atol=5e-5)
    replays = len(engine.runner.device.replays)
    lone = vector(engine.embed(PROMPTS[1], "mean"))  # A step of one row is replayed from a graph.
    assert len(engine.runner.device.replays) == replays + 1
    np.testing.assert_allclose(lone, oracle_embedding(family, PROMPTS[1], "mean", normalize=False), atol=2e-4)


@pytest.mark.parametrize("method", METHODS)
def test_hidden_states_that_are_not_finite_fail_only_their_request(method, tmp_path):
    weights = load_file(embedder(tmp_path, "qwen2", method) / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    weights["model.embed_tokens.weight"][7] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    engine = Engine(tmp_path, max_num_batched_tokens=16)
    bad, good = engine.add([7] + [8] * 40, method), engine.add([8] * 40, method)
    engine.run()
    assert engine.outputs[bad].embedding is None and "not finite" in engine.outputs[bad].error
    assert np.isfinite(vector(engine.outputs[good])).all()
