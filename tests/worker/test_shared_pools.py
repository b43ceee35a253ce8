"""Real hybrid and windowed checkpoints, whose cache groups share one allocation."""

import mmap
import random
from pathlib import Path

import numpy as np
import pytest

from atomlike import LLM, SamplingParams
from atomlike.distributed.parallel_state import ParallelState
from atomlike.kv_transfer.pd.prefault import Prefaulter
from atomlike.worker.cpu_model_runner import CpuModelRunner
from tests.support.checkpoints import VOCAB_SIZE, tiny
from tests.worker.gpu.script import agree, expected, run_steps, settings

each_family = pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
PARAMS = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=1)


def prompts(seeds, length):
    return [random.Random(seed).choices(range(3, VOCAB_SIZE), k=length) for seed in seeds]


def answers(outputs):
    return [(output.token_ids, output.logprobs) for output in outputs]


def cpu_runner(family, **changes):
    config = settings(family, **changes)
    return CpuModelRunner(config, ParallelState(config))


@each_family
def test_twenty_conversations_keep_their_prefixes_with_eight_sequences(family):
    """They take a fifth of the attention blocks. Afterwards, long prompts take over the whole cache."""
    conversations = prompts(range(20), 200)
    with LLM(tiny(family), device="cpu", threads=1, max_num_seqs=8, num_kv_blocks=1300) as llm:
        first, again = (llm.generate(conversations, PARAMS) for _ in range(2))
        assert [output.cached_tokens for output in again] == [192] * 20
        llm.generate(prompts(range(20, 50), 1000), PARAMS)
        evicted = llm.generate(conversations, PARAMS)
    assert [output.cached_tokens for output in evicted] == [0] * 20
    assert answers(first) == answers(again) == answers(evicted)


@each_family
def test_the_reference_back_end_reads_no_row_that_has_not_been_written(monkeypatch, family):
    wanted = expected(family)
    monkeypatch.setenv("ATOMLIKE_BACKEND", "reference")
    agree(run_steps(cpu_runner(family), 1), wanted, within=1e-3)


@each_family
def test_the_pools_are_one_allocation_that_costs_nothing_until_it_is_used(family):
    pools = cpu_runner(family, num_kv_blocks=100_000).pools
    [(address, size)] = {(memory.data_ptr(), memory.nbytes) for memory in pools.memory}
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        pagemap.seek(address // mmap.PAGESIZE * 8)
        present = np.frombuffer(pagemap.read(size // mmap.PAGESIZE * 8), np.uint64) >> 63
    assert size > 100 << 20 and not present.any()


def test_prefaulting_attention_blocks_leaves_the_states_that_lie_there():
    pools = cpu_runner("qwen3_next").pools
    states = pools.memory[1].random_(1, 256).clone()
    Prefaulter(pools.layouts, [memory.view(-1) for memory in pools.memory])
    assert pools.memory[1].equal(states)
