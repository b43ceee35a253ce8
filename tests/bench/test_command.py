import json
import threading
import time

import pytest

from atomlike.bench.client import RequestResult
from atomlike.bench.load import Measurement
from atomlike.bench.summary import Devices, summarize
from atomlike.cli import main
from tests.support.processes import free_port

TOKEN = {"choices": [{"text": " a", "finish_reason": None}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}


@pytest.fixture
def bench(scripted, tmp_path):
    def run(flags, status=0):
        path = tmp_path / "new folder" / "result.json"
        fixed = f"bench --base-url {scripted.url} --random-input-len 5 --random-output-len 3 --save-detailed"
        assert main([*fixed.split(), *flags.split(), "--result-filename", str(path)]) == status
        return json.loads(path.read_text())

    return run


def test_figures_from_known_times():
    outcomes = [
        RequestResult(100, 5, 64, arrivals=[0.1, 0.2, 0.5], latency=0.5),
        RequestResult(50, 1, arrivals=[0.3], latency=0.3),
        RequestResult(999, arrivals=[9.0], latency=9.0, error="cut"),
    ]
    figures = summarize(Measurement(outcomes, 2.0), Devices(total=3, prefill=2, decode=1))
    expected = {
        "completed": 2,
        "failed": 1,
        "error_rate": 1 / 3,
        "total_cached_tokens": 64,
        "request_throughput": 1,
        "output_throughput": 3,
        "total_token_throughput": 78,
        "tput_per_gpu": 26,
        "input_tput_per_gpu": 37.5,
        "output_tput_per_gpu": 3,
        "concurrency": 0.4,
        "mean_ttft_ms": 200,
        "p90_ttft_ms": 280,
        "std_ttft_ms": 100,
        "mean_tpot_ms": 100,
        "mean_itl_ms": 200,
        "median_e2el_ms": 400,
        "interactivity": 10,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_the_result_has_the_usual_keys(bench, scripted):
    result = bench("--num_prompts 4 --num-warmups 2 --ignore-eos --metric-percentiles 99.9 --metadata tp=8")
    usual = """date backend model_id tokenizer_id burstiness max_concurrency duration request_throughput
        output_throughput total_token_throughput mean_ttft_ms median_tpot_ms std_itl_ms p99_e2el_ms"""
    assert {*usual.split(), "p99.9_ttft_ms"} <= result.keys()
    assert (result["num_prompts"], result["completed"], result["total_output_tokens"]) == (4, 4, 12)
    assert (result["request_rate"], result["tp"], result["format_version"]) == ("inf", "8", 1)
    assert "forced_acceptance_length" not in result
    assert len({body["prompt"] for body in scripted.bodies}) == 6
    assert all(body["ignore_eos"] and body["model"] == "listed model" for body in scripted.bodies)


def test_every_kind_of_failure_is_counted(bench, scripted):
    replies = [
        503,
        [TOKEN],
        [TOKEN, {"error": {"message": "out of memory"}}, END],
        [TOKEN, b"data: {broken\n\n", END],
        [TOKEN, {"choices": [{"text": "", "finish_reason": "abort"}]}],
        [TOKEN, TOKEN, END],
    ]
    scripted.script = lambda number, body: replies[number]
    result = bench("--num-prompts 6 --max-concurrency 1")
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (1, 5, 2)
    causes = ["HTTP 503", "without a finish_reason", "out of memory", "DecodeError", "abort"]
    assert all(cause in error for cause, error in zip(causes, result["errors"], strict=False))
    assert sum(result["failures"].values()) == 5


def test_a_silent_or_absent_server_gives_no_latencies(bench, scripted):
    over = threading.Event()
    scripted.script = lambda *_: over.wait(30) and 500
    silent = bench("--num-prompts 2 --request-timeout 0.05", status=1)
    over.set()
    absent = bench(f"--num-prompts 2 --model m --base-url http://127.0.0.1:{free_port()}", status=1)
    for result in silent, absent:
        assert (result["failed"], result["mean_ttft_ms"]) == (2, None)


def test_a_chat_role_is_no_token_and_usage_is_believed(bench, scripted):
    def script(number, body):
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        time.sleep(0.1)
        yield b': keep-alive\r\n\r\ndata:{"choices": [{"delta": {"reasoning_con'
        time.sleep(0.01)
        yield b'tent": "two tokens"}}]}\r\n\r\n'
        yield {"choices": [{"delta": {"content": "more"}}]}
        yield {"choices": [{"delta": {}, "finish_reason": "stop"}]}
        yield {"choices": [], "usage": {"prompt_tokens": 31, "completion_tokens": 3}}
        yield b"data: [DONE]\n\n"

    scripted.script = script
    result = bench("--num-prompts 1 --backend openai-chat --api-key k")
    assert result["mean_ttft_ms"] >= 100
    assert (result["input_lens"], result["output_lens"], len(result["itls"][0])) == ([31], [3], 1)
    assert scripted.keys == {"Bearer k"}


def test_concurrency_reaches_its_limit_and_no_more(bench, scripted):
    together, active, seen = threading.Barrier(3), set(), []

    def script(number, body):
        active.add(number)
        together.wait(30)
        time.sleep(0.02)
        seen.append(len(active))
        active.remove(number)
        return [TOKEN, END]

    scripted.script = script
    assert bench("--num-prompts 9 --max-concurrency 3")["completed"] == 9
    assert max(seen) == 3


def test_agentic_turns_extend_their_conversation(bench, scripted):
    flags = "--dataset-name agentic --agentic-turns 3 --agentic-context-len 7 --random-prefix-len 4"
    result = bench(f"{flags} --num-prompts 5 --max-concurrency 1")
    prompts = [body["prompt"].split() for body in scripted.bodies]
    assert [len(prompt) for prompt in prompts] == result["input_lens"] == [16, 24, 32, 16, 24]
    assert prompts[2][:24] == prompts[1] and prompts[1][:16] == prompts[0]
    assert prompts[3][:4] == prompts[0][:4] and prompts[3] != prompts[0]

    bench(f"{flags} --num-prompts 2 --endpoint /v1/chat/completions")
    roles = [message["role"] for message in scripted.bodies[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "user"]


def test_a_trace_is_replayed_at_its_own_pace(bench, tmp_path):
    trace = tmp_path / "trace.jsonl"
    line = '{"timestamp": %d, "input_length": 600, "output_length": 20, "hash_ids": [0, 1]}\n'
    trace.write_text(line % 5000 + line % 7000)
    flags = f"--dataset-name mooncake --dataset-path {trace} --trace-length-scale 0.1 --trace-time-scale 0.1"
    result = bench(flags)
    assert (result["input_lens"], result["output_lens"]) == ([60, 60], [2, 2])
    assert result["duration"] >= 0.19


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--num-prompts 0", "num-prompts"),
        ("--request-rate nan", "request-rate"),
        ("--dataset-name mooncake", "--dataset-path"),
        ("--token-ids --backend openai-chat", "token ids"),
        ("--num-devices 2 --prefill-devices 2", "--prefill-devices"),
        ("--result-filename /proc/none/x.json", "cannot write"),
        ("--base-url localhost:8000", "http://"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(scripted, capsys, flags, cause):
    assert main(["bench", "--base-url", scripted.url, *flags.split()]) == 1
    assert cause in capsys.readouterr().err
    assert not scripted.bodies
