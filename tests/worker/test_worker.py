import gzip
import json
import random
from pathlib import Path

import pytest

from atomlike.errors import ConfigError
from atomlike.ops.cpu import supported_isas
from atomlike.protocol.plan import FAILED_TOKEN
from tests.support.checkpoints import FAMILIES, tiny
from tests.worker.harness import Driver

TOKENS = random.Random(0).choices(range(3, 331), k=300)  # over two of attention's spans


def scores(driver, chunks, companions=0):
    """The logprobs after each of TOKENS, computed in chunks of these sizes beside other sequences."""
    lane, others = driver.seat(logprobs=3), [driver.seat() for _ in range(companions)]
    found, paths, done = [], set(), 0
    for size in chunks:
        result = driver.step(
            {other: [other + 5] for other in others} | {lane: TOKENS[done : done + size]},
            [1] * companions + [size],
        )
        found += [result.logprobs[companions + row] for row in range(size)]
        paths.add(result.mono)
        done += size
    return found, paths


@pytest.mark.parametrize("family", FAMILIES)
def test_bits_depend_on_neither_chunks_batch_threads_blocks_nor_path(family, monkeypatch):
    whole, paths = scores(Driver(tiny(family), threads=1), [300])
    assert paths == {False}
    assert scores(Driver(tiny(family), threads=3, block_size=5), [1, 2, 7, 50] * 5, companions=3) == (
        whole,
        {True},
    )
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    assert scores(Driver(tiny(family), threads=2), [127, 1, 1, 130, 41], companions=1) == (whole, {False})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_recorded_prompt_step_has_the_bits_of_one_too_long_to_record(family):
    driver, answers = Driver(tiny(family), max_num_batched_tokens=4096), []
    timings = driver.worker.resident.runtime.timings = []
    for sequences in (1, 2):  # 300 rows, then 600
        timings.clear()
        result = driver.step({driver.seat(logprobs=3): TOKENS for _ in range(sequences)})
        assert bool(timings) == (sequences == 1)
        answers += result.logprobs.values()
    assert answers == answers[:1] * 3


@pytest.mark.parametrize("rows", [1, 3])
def test_the_native_draw_gives_the_samplers_tokens(rows):
    def tokens(logprobs):  # asking for any sends the step through the sampler
        driver = Driver(tiny("llama"))
        lanes = [driver.seat(temperature=1.5, top_p=0.9, seed=row, logprobs=logprobs) for row in range(rows)]
        return [driver.step({lane: [token] for lane in lanes}).sampled_token_ids for token in TOKENS[:20]]

    assert tokens(None) == tokens(0)


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.parametrize(
    "settings",
    [{}, {"quantization": "int8"}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}, {"dtype": "float16"}],
    ids=str,
)
def test_every_build_and_format_keeps_its_bits(isa, settings, monkeypatch):
    monkeypatch.setenv("ATOMLIKE_CPU_ISA", isa)
    driver = Driver(tiny("qwen3_moe"), **settings)
    assert scores(driver, [300])[0] == scores(driver, [1, 2, 3, 4, 5, 6, 7, 32] * 5)[0]


def test_a_decode_step_is_one_segment():
    mono = Driver(tiny("qwen3_moe")).worker.info.mono
    assert (mono.enabled, mono.segments, mono.max_rows) == (True, 1, 64)


def test_required_mono_that_is_refused_stops_start_up(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_BACKEND", "reference")
    assert "reference back end" in Driver(tiny("llama")).worker.info.mono.reason
    monkeypatch.setenv("ATOM_MONO_ENABLE", "require")
    with pytest.raises(ConfigError, match="require, but the reference back end"):
        Driver(tiny("llama"))


def test_nan_fails_its_own_row_and_stale_nan_fails_none():
    clean, poisoned = Driver(tiny("llama")), Driver(tiny("llama"))
    poisoned.worker.pools.memory[0][:64] = 0xFF  # NaN in every cache type
    assert scores(poisoned, [20, 1]) == scores(clean, [20, 1])
    victim = poisoned.seat()
    poisoned.step({victim: TOKENS[:4]})
    poisoned.worker.pools.memory[0][32:64] = 0xFF
    other = poisoned.seat()
    assert poisoned.step({victim: [5], other: [5]}).sampled_token_ids == [
        FAILED_TOKEN,
        *clean.step({clean.seat(): [5]}).sampled_token_ids,
    ]


def test_a_trace_has_the_standard_ops_and_monos_tasks_on_one_clock(tmp_path):
    driver = Driver(tiny("llama"), torch_profiler_dir=tmp_path)
    lane = driver.seat()
    driver.worker.start_profile()
    driver.step({lane: TOKENS[:9]})
    driver.step({lane: [7]})
    driver.step({lane: TOKENS[9:12]})
    [path] = driver.worker.stop_profile()
    events = json.loads(gzip.decompress(Path(path).read_bytes()))["traceEvents"]
    tasks = [event for event in events if event.get("cat") == "mono"]
    draws = [event for event in events if event.get("name") == "sample" and event not in tasks]
    first_draw, second_draw = sorted(event["ts"] for event in draws)  # of the two prompt chunks
    _, begin, end = (index for index, task in enumerate(tasks) if task["name"] == "embed")
    decoding, recorded = tasks[begin:end], [call.name for call in driver.worker.decode_calls()]
    assert [task["name"] for task in decoding] == [*recorded, "sample"]
    assert first_draw - 1000 < decoding[0]["ts"] < decoding[-1]["ts"] < tasks[-1]["ts"] < second_draw + 1000
    with pytest.raises(ConfigError, match="no profile"):
        driver.worker.stop_profile()
