"""Rendered scripts restart and stop their processes. A small program stands in for `atomlike`."""

import contextlib
import json
import os
import re
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.scripts import render_shell, render_slurm
from tests.deploy.test_up import alive
from tests.support.checkpoints import tiny
from tests.support.processes import environment, free_port, wait_until

# Like a server, it has a child in another process group that holds its port, and it drains on SIGTERM.
# A second SIGTERM cuts the drain short. With FAIL_AFTER, it fails after that long, and never listens.
SERVER = f"""#!{sys.executable} -S
import os, resource, signal, socket, subprocess, sys, threading, time
port, rank = int(sys.argv[sys.argv.index("--port") + 1]), os.environ.get("SLURM_PROCID", "0")
def say(text):
    os.write(1, f"<{{port}}.{{rank}}> {{text}}\\n".encode())
if seconds := os.environ.get("FAIL_AFTER"):
    for line in range(30):
        say(f"line {{line}}")
    time.sleep(float(seconds))
    sys.exit(7)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
held = socket.create_server(("127.0.0.1", port if rank == "0" else 0))
child = subprocess.Popen(["sleep", "100"], pass_fds=[held.fileno()], process_group=0)
say(f"is {{os.getpid()}} and may lock {{resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]}}")
def serve():
    while True:
        held.accept()[0].close()
        say("was reached")
threading.Thread(target=serve, daemon=True).start()
signal.sigwait([signal.SIGTERM])
again = signal.sigtimedwait([signal.SIGTERM], float(os.environ.get("DRAIN_S", 0.2)))
child.kill()
say("was cut short" if again else "drained")
"""
BOTH = pytest.mark.parametrize("render", [render_shell, pytest.param(render_slurm, marks=pytest.mark.slow)])


class Script:
    def __init__(self, process, log, port):
        self.process, self._log, self.port = process, log, port

    @property
    def log(self):
        return self._log.read_text()

    def pid(self, offset, start=1, rank=0):
        """Waits for that start of the process that listens `offset` above the clients' port."""
        pattern = rf"(?m)^<{self.port + offset}.{rank}> is (\d+)"  # A report of last lines is indented.
        return int(wait_until(lambda: re.findall(pattern, self.log)[start - 1 :], pattern, 30)[0])


@pytest.fixture
def start(tmp_path, programs):
    folder, path = programs
    (folder / "atomlike").write_text(SERVER)
    (folder / "atomlike").chmod(0o755)
    started = []

    def run(render, roles, *parts, port=None, env=None, model="some/model", **restarts):
        recipe = {
            "version": 1,
            "model": {"name": model},
            "hardware": {"device": "cpu"},
            "port": port or free_port(),
            "roles": roles,
            "restarts": {"backoff_s": 0.05} | restarts,
        }
        (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
        script = "ulimit -Sl 0\n" + render(load_recipe(tmp_path / "recipe.yaml"))
        job = {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "127.0.0.1,127.0.0.2"}
        env = environment(job | {"TEST_SCRIPT": str(tmp_path)} | (env or {}))
        log = tmp_path / f"{len(started)}.log"
        with log.open("a") as output:
            command = ["bash", "-c", script, "script", *parts]
            started.append(subprocess.Popen(command, env=env, stdout=output, stderr=output, process_group=0))
        return Script(started[-1], log, recipe["port"])

    def left():
        return [
            p
            for p in psutil.process_iter(["environ"])
            if (p.info["environ"] or {}).get("TEST_SCRIPT") == str(tmp_path)
        ]

    yield run
    try:
        for process in started:
            process.terminate()
        for process in started:
            process.wait(60)
        wait_until(lambda: not alive(left()), "everything that the script started to end", 10)
    finally:
        for process in left():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@BOTH
def test_a_dead_worker_or_router_restarts_and_then_everything_drains(start, render):
    script = start(render, {"prefill": {}, "decode": {}})
    router, prefill, decode = script.pid(0), script.pid(10), script.pid(12)
    wait_until(lambda: script.log.count("was reached") == 3, "every process to serve")
    os.kill(prefill, signal.SIGKILL)  # Its child keeps the port, unless the script kills that too.
    os.kill(router, signal.SIGTERM)
    assert script.pid(10, start=2) != prefill and script.pid(0, start=2) != router
    assert "prefill-0 exited with status 137; restart 1 of 3 in 0.05 s" in script.log
    assert alive([psutil.Process(decode)])

    script.process.terminate()
    assert script.process.wait(60) == 143
    assert script.log.count("drained") == 4, script.log


@BOTH
def test_a_worker_that_keeps_dying_stops_the_rest_with_its_last_lines(start, render):
    roles = {"prefill": {"env": {"FAIL_AFTER": "0"}}, "decode": {}}
    script = start(render, roles, max_backoff_s=0.1)
    assert script.process.wait(60) == 7
    assert re.findall(r"restart \d of 3 in (\S+) s", script.log) == ["0.05", "0.1", "0.1"]
    report = script.log.partition("prefill-0 exited with status 7 after 3 restart(s); its last lines:\n")[2]
    assert re.findall(r"^  <.*> line (\d+)", report, re.MULTILINE) == [str(line) for line in range(10, 30)]
    assert script.log.count("drained") == 2


def test_a_signal_to_the_whole_group_is_not_repeated(start):
    script = start(render_shell, {"unified": {"env": {"DRAIN_S": "0.6"}}})
    script.pid(0)
    os.killpg(script.process.pid, signal.SIGTERM)
    assert script.process.wait(60) == 0  # A lone server's script exits as the server does.
    assert "drained" in script.log, script.log


@pytest.mark.slow
def test_a_server_does_not_outlive_a_killed_script(start):
    script = start(render_shell, {"unified": {}})
    script.pid(0)
    script.process.kill()
    script.process.wait()
    wait_until(lambda: "drained" in script.log, "the server to stop", 20)


def test_with_a_limit_of_zero_the_first_death_stops_everything(start):
    script = start(render_shell, {"prefill": {}, "decode": {}}, limit=0)
    script.pid(0), script.pid(12)
    prefill = psutil.Process(script.pid(10))
    for process in *prefill.children(), prefill:  # The script would give a child two seconds to end.
        process.kill()
    assert script.process.wait(60) == 137
    assert script.log.count("started with pid") == 3


@pytest.mark.slow
def test_serving_earns_restarts_back_and_loading_does_not(start):
    loading = start(render_shell, {"unified": {"env": {"FAIL_AFTER": "2.2"}}}, limit=1, reset_after_s=1)
    serving = start(render_shell, {"unified": {}}, limit=1, reset_after_s=1)
    for number in 1, 2:
        wait_until(lambda: serving.log.count("was reached") == number, "it to serve")  # noqa: B023
        with pytest.raises(subprocess.TimeoutExpired):
            serving.process.wait(2.2)
        os.kill(serving.pid(0, start=number), signal.SIGTERM)
    serving.pid(0, start=3)
    assert loading.process.wait(60) == 7


@pytest.mark.slow
def test_a_slurm_step_on_two_nodes_restarts_as_a_whole_and_may_lock_memory(start):
    script = start(render_slurm, {"unified": {"nodes": 2, "flags": {"pp": 2}}})
    first = psutil.Process(script.pid(0))
    os.kill(script.pid(0, rank=1), signal.SIGKILL)
    script.pid(0, start=2), script.pid(0, start=2, rank=1)
    assert not alive([first])
    limits = {int(limit) for limit in re.findall(r"may lock (\S+)", script.log)}
    assert limits == {resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]}


@pytest.mark.slow
def test_the_parts_of_a_real_server_on_two_hosts_restart_together(start, programs):
    (programs[0] / "atomlike").write_text(f'#!/bin/sh\nexec {sys.executable} -m atomlike "$@"\n')
    roles = {"unified": {"nodes": 2, "flags": {"pp": 2, "threads": 1}}}
    shared = {"port": free_port(), "env": {"UNIFIED_0_HOST": "127.0.0.1"}, "model": str(tiny("llama"))}
    first, second = (start(render_shell, roles, part, **shared) for part in ("unified-0", "unified-0.1"))
    wait_until(lambda: "Serving" in first.log, "the server", 120)
    os.kill(int(re.findall(r"started with pid (\d+)", second.log)[0]), signal.SIGKILL)
    wait_until(lambda: first.log.count("Serving") == 2, "the server to come back", 120)
    assert "restart 1 of 3" in first.log and "restart 1 of 3" in second.log
