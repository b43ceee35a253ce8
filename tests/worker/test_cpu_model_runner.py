"""The CPU's model runner gives the same bits however a token comes to be computed."""

import gzip
import json
import random
import socket
import time
from array import array
from pathlib import Path

import pytest

from atomlike.errors import ConfigError
from atomlike.ops.cpu import supported_isas
from atomlike.protocol.executor import PlanInterrupts
from atomlike.protocol.plan import FAILED_TOKEN
from tests.support.checkpoints import tiny
from tests.support.tiers import ZOO
from tests.worker.harness import Driver

TOKENS = random.Random(0).choices(range(3, 331), k=300)  # longer than two of the CPU attention kernel's spans


def logprobs_in_chunks(driver, chunks, num_others=0):
    """The logprobs after each of TOKENS, computed in chunks of these sizes beside other sequences."""
    seq, others = driver.add_sequence(logprobs=3), [driver.add_sequence() for _ in range(num_others)]
    found, paths, done = [], set(), 0
    for size in chunks:
        result = driver.step(
            {other: [other + 5] for other in others} | {seq: TOKENS[done : done + size]},
            [1] * num_others + [size],
        )
        found += [result.logprobs[num_others + row] for row in range(size)]
        paths.add(result.mono)
        done += size
    return found, paths


@pytest.mark.parametrize("family", ZOO)
def test_bits_depend_on_neither_chunks_batch_threads_blocks_nor_path(family, monkeypatch):
    whole, paths = logprobs_in_chunks(Driver(tiny(family), threads=1), [300])
    assert paths == {False}
    assert logprobs_in_chunks(
        Driver(tiny(family), threads=3, block_size=5), [1, 2, 7, 50] * 5, num_others=3
    ) == (
        whole,
        {True},
    )
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    assert logprobs_in_chunks(Driver(tiny(family), threads=2), [127, 1, 1, 130, 41], num_others=1) == (
        whole,
        {False},
    )


@pytest.mark.parametrize("family", ZOO)
def test_a_recorded_prompt_step_has_the_bits_of_one_too_long_to_record(family):
    driver, answers = Driver(tiny(family), max_num_batched_tokens=4096), []
    timings = driver.runner.mono.runtime.timings = []
    for sequences in (1, 2):  # 300 rows, then 600
        timings.clear()
        result = driver.step({driver.add_sequence(logprobs=3): TOKENS for _ in range(sequences)})
        assert bool(timings) == (sequences == 1)
        answers += result.logprobs.values()
    assert answers == answers[:1] * 3


@pytest.mark.parametrize("rows", [1, 3])
def test_the_native_sample_gives_the_same_tokens_as_torch(rows):
    def tokens(logprobs):  # a step with logprobs cannot use the native sample
        driver = Driver(tiny("llama"))
        seqs = [
            driver.add_sequence(temperature=1.5, top_p=0.9, seed=row, logprobs=logprobs)
            for row in range(rows)
        ]
        return [driver.step({seq: [token] for seq in seqs}).sampled_token_ids for token in TOKENS[:20]]

    assert tokens(None) == tokens(0)


@pytest.mark.parametrize(("family", "rows"), [("llama", 1), ("gpt_oss", 3)])
def test_a_plan_of_several_steps_leaves_the_same_tokens_and_cache_as_single_steps(family, rows):
    driver, answers = Driver(tiny(family), block_size=5), []
    for max_steps in (1, 12):
        seqs = [driver.add_sequence(temperature=(row + 1) % 2, seed=row) for row in range(rows)]
        first = driver.step({seq: TOKENS[: 3 + row] for row, seq in enumerate(seqs)}).sampled_token_ids
        tokens = {seq: [token] for seq, token in zip(seqs, first, strict=True)}
        for _ in range(24 // max_steps):
            sampled = driver.step({seq: ids[-1:] for seq, ids in tokens.items()}, max_steps=max_steps)
            for row, ids in enumerate(tokens.values()):
                ids += sampled.sampled_token_ids[row * max_steps : (row + 1) * max_steps]
        logits = driver.runner.mono.program(rows).outputs[0][:rows]
        answers.append((list(tokens.values()), logits.tolist()))
    assert answers[0] == answers[1]


def test_a_plan_ends_at_a_stop_id_at_a_failed_row_or_when_told_to():
    driver = Driver(tiny("llama"))

    def tokens(**settings):
        seq = driver.add_sequence(temperature=2, **settings)
        return driver.step({seq: [5]}, max_steps=9).sampled_token_ids

    whole = tokens()
    assert len(whole) == 9 and tokens(stop_ids=array("i", [whole[4]]).tobytes()) == whole[:5]
    assert tokens(logprobs=0) == whole[:1]
    assert tokens(stop_ids=array("i", [999, whole[0]]).tobytes()) == whole[:1]
    reader, writer = socket.socketpair()
    with reader, writer:
        interrupts = driver.runner.interrupts = PlanInterrupts([reader.fileno()])
        interrupts.last_start[0] = time.monotonic()
        assert tokens() == whole[:1]
        interrupts.last_start[0] = time.monotonic() + 60
        assert tokens() == whole
        writer.send(b"!")
        assert tokens() == whole[:1]
    driver.runner.interrupts = PlanInterrupts()
    timings = driver.runner.mono.runtime.timings = []
    assert tokens() == whole and [name for name, _, _ in timings].count("sample") == 9
    victim = driver.add_sequence()
    driver.step({victim: [5]})
    driver.runner.pools.memory[0].fill_(0xFF)  # NaN
    assert driver.step({victim: [5]}, max_steps=9).sampled_token_ids == [FAILED_TOKEN]


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(
    "settings",
    [{}, {"quantization": "int8"}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}, {"dtype": "float16"}],
    ids=str,
)
def test_every_build_and_format_keeps_its_bits(isa, settings, monkeypatch):
    monkeypatch.setenv("ATOMLIKE_CPU_ISA", isa)
    driver = Driver(tiny("qwen3_moe"), **settings)
    assert (
        logprobs_in_chunks(driver, [300])[0] == logprobs_in_chunks(driver, [1, 2, 3, 4, 5, 6, 7, 32] * 5)[0]
    )


def test_a_decode_step_is_one_segment():
    mono = Driver(tiny("qwen3_moe")).runner.info.mono
    assert (mono.enabled, mono.segments, mono.max_rows) == (True, 1, 64)


def test_required_mono_that_is_refused_stops_start_up(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_BACKEND", "reference")
    assert "reference back end" in Driver(tiny("llama")).runner.info.mono.reason
    monkeypatch.setenv("ATOM_MONO_ENABLE", "require")
    with pytest.raises(ConfigError, match="require, but the reference back end"):
        Driver(tiny("llama"))


def test_nan_fails_its_own_row_and_stale_nan_fails_none():
    clean, poisoned = Driver(tiny("llama")), Driver(tiny("llama"))
    poisoned.runner.pools.memory[0][:64] = 0xFF  # NaN in every cache type
    assert logprobs_in_chunks(poisoned, [20, 1]) == logprobs_in_chunks(clean, [20, 1])
    victim = poisoned.add_sequence()
    poisoned.step({victim: TOKENS[:4]})
    poisoned.runner.pools.memory[0][32:64] = 0xFF
    other = poisoned.add_sequence()
    assert poisoned.step({victim: [5], other: [5]}).sampled_token_ids == [
        FAILED_TOKEN,
        *clean.step({clean.add_sequence(): [5]}).sampled_token_ids,
    ]


def test_a_trace_has_the_standard_ops_and_monos_tasks_on_one_clock(tmp_path):
    driver = Driver(tiny("llama"), torch_profiler_dir=tmp_path)
    seq = driver.add_sequence()
    driver.runner.start_profile()
    driver.step({seq: TOKENS[:9]})
    driver.step({seq: [7]})
    driver.step({seq: TOKENS[9:12]})
    [path] = driver.runner.stop_profile()
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    tasks = [event for event in events if event.get("cat") == "mono"]
    samples = [event for event in events if event.get("name") == "sample" and event not in tasks]
    first_sample, second_sample = sorted(event["ts"] for event in samples)  # of the two prompt chunks
    _, begin, end = (index for index, task in enumerate(tasks) if task["name"] == "embed")
    decoding, recorded = tasks[begin:end], [call.name for call in driver.runner.decode_calls()]
    assert [task["name"] for task in decoding] == [*recorded, "sample"]
    assert (
        first_sample - 1000 < decoding[0]["ts"] < decoding[-1]["ts"] < tasks[-1]["ts"] < second_sample + 1000
    )
    with pytest.raises(ConfigError, match="no profile"):
        driver.runner.stop_profile()
