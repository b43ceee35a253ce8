"""Real rank processes against one process."""

import functools
import gzip
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import tiny
from tests.support.processes import Service, command, environment, free_port, run, wait_until
from tests.support.tiers import EXHAUSTIVE

PROMPTS = [[(7 * i + 3 * j * j) % 320 + 5 for j in range(size)] for i, size in enumerate((70, 33, 2))]
BODY = {
    "prompt": PROMPTS,
    "max_tokens": 12,
    "temperature": 0,
    "logprobs": 0,
    "ignore_eos": True,
    "echo": True,
}
EXACT = "--kv-cache-dtype", "float32", "--block-size", 4, "--max-num-batched-tokens", 24
slow = pytest.mark.slow


def logprobs(reply):
    return [value for choice in reply["choices"] for value in choice["logprobs"]["token_logprobs"][1:]]


@functools.cache
def on_one_process(family):
    with Service("serve", tiny(family), *EXACT) as server:
        return logprobs(server.json("/v1/completions", BODY))


def mean_error(found, family):
    return sum(abs(a - b) for a, b in zip(found, on_one_process(family), strict=True)) / len(found)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("kimi_k3", "-pp 2"),
        pytest.param("llama", "-pp 2 -dp 2", marks=slow),
        pytest.param("qwen3_moe", "-pp 2", marks=EXHAUSTIVE),
        pytest.param("deepseek_v3", "-pp 2", marks=EXHAUSTIVE),
        pytest.param("kimi_k3", "-dp 2", marks=slow),
    ],
)
def test_pipelines_and_replicas_give_the_same_bits(family, layout):
    with Service("serve", tiny(family), *EXACT, *layout.split()) as server:
        assert logprobs(server.json("/v1/completions", BODY)) == on_one_process(family)
        assert server.metric("decode_steps_total", path="standard") == 0


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("kimi_k3", "-tp 2 -dcp 2"),
        pytest.param("llama", "-tp 2 -pp 2", marks=slow),
        pytest.param("qwen3_moe", "-tp 2 --enable-expert-parallel", marks=slow),
        pytest.param("deepseek_v3", "-tp 2 -dcp 2 --enable-expert-parallel", marks=slow),
        pytest.param("qwen3_next", "-tp 2", marks=slow),
        pytest.param("glm_moe_dsa", "-tp 2 -dcp 2 -pp 2", marks=EXHAUSTIVE),
    ],
)
def test_split_layers_stay_close(family, layout):
    with Service("serve", tiny(family), *EXACT, *layout.split()) as server:
        assert mean_error(logprobs(server.json("/v1/completions", BODY)), family) < 0.001
        assert server.json("/server_info")["mono"]["segments"] == 1
        assert server.metric("decode_steps_total", path="standard") == 0


@slow
def test_without_peer_memory_the_collectives_go_over_gloo_with_the_same_bits():
    found = {}
    for switch in "01":
        with Service(
            "serve", tiny("llama"), *EXACT, "-tp", 2, env={"ATOMLIKE_PEER_MEMORY": switch}
        ) as server:
            found[server.json("/server_info")["mono"]["segments"]] = logprobs(
                server.json("/v1/completions", BODY)
            )
    assert found.keys() == {1, 6} and found[1] == found[6]  # the sum of two numbers has only one order


def test_a_layout_that_cannot_work_is_refused_with_those_that_can():
    result = run("serve", tiny("llama"), "-tp", 5, "--port", free_port())
    assert result.returncode == 1
    assert "would work: [1, 2, 4]" in result.stderr and "loaded" not in result.stderr


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_each_rank_is_traced_and_a_dead_one_ends_everything(tmp_path):
    with Service("serve", tiny("llama"), "-pp", 2, "--torch-profiler-dir", tmp_path) as server:
        server.json("/start_profile", {})
        server.json("/v1/completions", BODY)
        server.json("/stop_profile", {})
        traces = [json.loads(gzip.decompress(path.read_bytes())) for path in tmp_path.iterdir()]
        assert [any(event.get("cat") == "mono" for event in trace["traceEvents"]) for trace in traces] == [
            True
        ] * 2

        family, before = server.family(), server.metric("generation_tokens_total")
        with ThreadPoolExecutor() as pool:
            long = {"prompt": [5], "max_tokens": 2000, "n": 8, "ignore_eos": True}
            reply = pool.submit(server.request, "/v1/completions", long)
            wait_until(lambda: server.metric("generation_tokens_total") > before, "decoding to begin")
            [process for process in family if "atomlike.worker.main" in process.cmdline()][-1].kill()
            status, body = reply.result()
        assert status >= 500 and b"rank 1 died" in body
        assert server.process.wait(60) != 0
        wait_until(lambda: all(map(gone, family)), "every child to end")


@pytest.mark.slow
def test_a_signal_to_every_launched_process_lets_running_work_finish(tmp_path):
    temporary = tmp_path / ("too-long-for-a-socket" * 5)
    temporary.mkdir()
    (tmp_path / "zmq.py").write_text("raise SystemExit('a rank imported from its working directory')")
    words = "serve", tiny("llama"), "-pp", 2
    rendezvous = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    rendezvous["TMPDIR"] = str(temporary)
    python, *rest = command(*words)  # with -P, as the `atomlike` script would run
    second = subprocess.Popen(
        [python, "-P", *rest], env=environment(rendezvous | {"RANK": "1"}), cwd=tmp_path
    )
    first = Service(*words, env=rendezvous | {"RANK": "0"})
    try:
        wait_until(lambda: second.poll() is not None or "Serving" in first.log, "both to start", 300)
        assert second.poll() is None
        with first, ThreadPoolExecutor() as pool:
            long = {"prompt": [5], "max_tokens": 300, "ignore_eos": True}
            reply = pool.submit(first.json, "/v1/completions", long)
            wait_until(lambda: first.metric("generation_tokens_total"), "decoding to begin")
            second.terminate()
            first.process.terminate()
            assert reply.result()["usage"]["completion_tokens"] == 300
            assert (first.process.wait(60), second.wait(60)) == (0, 0), first.log
    finally:
        first.kill()
        second.kill()


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable as 10.0.0.1 and 10.0.0.2. Yields their command prefixes."""
    names = [f"atomlike-{os.getpid()}-{host}" for host in range(2)]
    steps = [f"netns add {name}" for name in names]
    steps.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for host, name in enumerate(names, 1):
        steps += [
            f"-n {name} {words}"
            for words in (f"addr add 10.0.0.{host}/24 dev cable", "link set cable up", "link set lo up")
        ]
    if not shutil.which("ip"):
        pytest.skip("iproute2 is not installed")
    try:
        if any(subprocess.run(["ip", *step.split()], capture_output=True).returncode for step in steps):
            pytest.skip("network namespaces cannot be made here")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


ASK = """
import sys, urllib.request
print(urllib.request.urlopen("http://127.0.0.1:8000/v1/completions", sys.argv[1].encode()).read().decode())
"""


@slow
def test_two_hosts_meet_through_the_rendezvous_variables(two_hosts, tmp_path):
    serve, log = command("serve", tiny("llama"), *EXACT, "-tp", 2), tmp_path / "log"
    rendezvous = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
    with log.open("ab") as output:
        hosts = [
            subprocess.Popen(
                [*prefix, *serve], env=environment(rendezvous | {"RANK": str(rank)}), stderr=output
            )
            for rank, prefix in enumerate(two_hosts)
        ]

    def ask():
        assert [host.poll() for host in hosts] == [None, None], log.read_text()
        return subprocess.run(
            [*two_hosts[0], sys.executable, "-c", ASK, json.dumps(BODY)], capture_output=True
        ).stdout

    try:
        assert mean_error(logprobs(json.loads(wait_until(ask, "an answer", 300))), "llama") < 0.001
        hosts[0].terminate()
        assert [host.wait(60) for host in hosts] == [0, 0], log.read_text()
    finally:
        for host in hosts:
            host.kill()
