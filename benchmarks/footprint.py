"""What a server costs beyond its kernels: start-up, memory, time around each step, and sharing its cores.

python -m benchmarks.footprint
"""

import gzip
import json
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.processes import SMOL, Service

# SmolLM2's vocabulary and tokenizer on a model so small that a step is nearly all overhead.
HOLLOW = {"num_hidden_layers": 1, "hidden_size": 2, "intermediate_size": 2, "head_dim": 2}
HOLLOW |= {"num_attention_heads": 1, "num_key_value_heads": 1}


def seconds_a_token(server: Service, tokens: int, **sampling: float) -> float:
    began = time.perf_counter()
    server.stream("/v1/completions", {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, **sampling})
    return (time.perf_counter() - began) / tokens


def between_steps(server: Service, traces: Path, tokens: int = 200) -> None:
    """This uses real weights, because each of their steps pushes the interpreter out of the CPU's caches."""
    api = server.family()[0]
    server.json("/start_profile", {})
    before = sum(api.cpu_times()[:2])
    seconds_a_token(server, tokens, top_p=0.9)
    spent = (sum(api.cpu_times()[:2]) - before) / tokens
    server.json("/stop_profile", {})
    [path] = traces.rglob("*.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    tasks = [event for event in events if event.get("cat") == "mono"]
    gaps = [after["ts"] - task["ts"] for task, after in pairwise(tasks) if task["name"] == "sample"]
    mean, median = statistics.mean(gaps) / 1e3, statistics.median(gaps) / 1e3
    print(f"from a step's logits to the next step, with top-p: mean {mean:.2f} ms, median {median:.2f} ms")
    print(f"the API process meanwhile: {spent * 1e3:.2f} ms of CPU a token")


def real_model() -> None:
    began = time.perf_counter()
    with TemporaryDirectory() as traces, Service("serve", SMOL, "--torch-profiler-dir", traces) as server:
        print(f"ready in {time.perf_counter() - began:.1f} s")
        server.json("/v1/completions", {"prompt": list(range(100, 612)), "max_tokens": 8})
        resident = sum(process.memory_info().rss for process in server.family())
        print(f"resident after a 512-token prompt: {resident / 1e6:.0f} MB")
        shares = []
        for _ in range(3):
            alone = seconds_a_token(server, 96, temperature=0)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
                try:
                    shares.append(alone / seconds_a_token(server, 96, temperature=0))
                finally:
                    hog.kill()
        print(f"decode beside a process that never sleeps: {statistics.median(shares):.0%} of its rate")
        between_steps(server, Path(traces))


def overhead(tokens: int = 1000) -> None:
    with Service(
        "serve", SMOL, "--load-dummy", "--hf-overrides", json.dumps(HOLLOW), "--threads", 1
    ) as server:
        for name, sampling in {"greedy": {"temperature": 0.0}, "top-p": {"top_p": 0.9}}.items():
            took = statistics.median(seconds_a_token(server, tokens, **sampling) for _ in range(5))
            print(f"a streamed {name} step on a hollow model: {took * 1e3:.2f} ms")


if __name__ == "__main__":
    real_model()
    overhead()
