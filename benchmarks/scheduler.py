"""The CPU time of the engine itself, with a worker that answers at once: python benchmarks/scheduler.py"""

import statistics
import time

import numpy as np

from atomlike.config import make_config
from atomlike.engine.core import EngineCore
from atomlike.protocol.cache_spec import CacheKind
from atomlike.protocol.engine_messages import AddRequest, EngineCoreRequest
from atomlike.protocol.executor import MonoInfo, WorkerInfo
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.plan import ModelRunnerOutput
from atomlike.protocol.sampling import SamplingParams
from atomlike.worker.sizing import RankMemory, size_pools

PAGED, WINDOWED, RECURRENT = CacheKind("paged"), CacheKind("windowed", 128), CacheKind("recurrent")


def make_core(*kinds: CacheKind) -> EngineCore:
    block_bytes = [(kind, 4096 * (100 if kind == RECURRENT else 1)) for kind in kinds]
    config = make_config(model="none", num_kv_blocks=200_000, max_num_seqs=512)
    sizes = size_pools(config, [RankMemory(1 << 40, 1 << 40, block_bytes)], 1 << 21, 16384, 1)
    info = WorkerInfo(
        architecture="none",
        fingerprint="",
        device="cpu",
        dtype="bfloat16",
        kv_cache_dtype="bfloat16",
        threads=1,
        vocab_size=50_000,
        eos_token_ids=(0,),
        max_model_len=1 << 21,
        max_num_batched_tokens=16384,
        max_num_seqs=512,
        groups=sizes.groups,
        depth=1,
        async_scheduling=False,
        ops={},
        mono=MonoInfo(enabled=False),
    )
    return EngineCore(config, info, SharedStats(), lambda message: None)


def add(core: EngineCore, id: int, length: int, max_tokens: int, seed: int) -> None:
    prompt = np.random.default_rng(seed).integers(1, 50_000, length, dtype=np.int32).tobytes()
    request = EngineCoreRequest(prompt=prompt, params=SamplingParams(max_tokens=max_tokens))
    core.start_request(core.add_request(AddRequest(id, request, time.monotonic())))


def step(core: EngineCore) -> tuple[float, float]:
    """Milliseconds of CPU time to build a plan, and to commit its result."""
    began = time.thread_time()
    scheduled = core.schedule()
    assert scheduled is not None
    plan = scheduled.plan()
    planned = time.thread_time()
    core.commit(scheduled, ModelRunnerOutput(sampled_token_ids=[7] * sum(plan.num_samples)))
    core.flush_outputs()
    return (planned - began) * 1000, (time.thread_time() - planned) * 1000


def decode(name: str, running: int, *kinds: CacheKind) -> None:
    core = make_core(*kinds)
    for id in range(running):
        add(core, id, 200 + id % 16, 10_000, seed=id)
    planning, committing = zip(*[step(core) for _ in range(340)][20:], strict=True)
    mean = statistics.mean
    print(f"{running} running, {name}: schedule {mean(planning):.3f} ms, commit {mean(committing):.3f} ms")


def admit(length: int) -> None:
    core, totals = make_core(PAGED), []
    for id in range(2):
        add(core, id, length, 1, seed=0)
        totals.append(0.0)
        while core.seq_groups:
            totals[-1] += sum(step(core))
    print(f"a prompt of {length} tokens, all steps: {totals[0]:.0f} ms new, {totals[1]:.0f} ms cached")


if __name__ == "__main__":
    decode("paged", 1, PAGED)
    decode("paged", 512, PAGED)
    decode("paged and windowed", 512, PAGED, WINDOWED)
    decode("paged and recurrent", 512, PAGED, RECURRENT)
    for tokens in (250_000, 500_000, 1_000_000):
        admit(tokens)
