"""A deployment outlives its processes."""

import json
import re
import subprocess

import psutil
import pytest

from tests.deploy.recipes import SINGLE, edited
from tests.deploy.test_up import alive, assert_stops
from tests.support.checkpoints import tiny
from tests.support.processes import Service, wait_until

PROMPT = {"prompt": list(range(5, 45)), "max_tokens": 4, "temperature": 0, "return_token_ids": True}


def pids(up, name):
    return [int(pid) for pid in re.findall(rf"\] {name} started with pid (\d+)", up.log)]


def wait_for_start(up, name, count):
    wait_until(lambda: up.log.count(f"] {name} is healthy") == count, f"start {count} of {name}", 120)


@pytest.mark.slow
def test_up_restarts_a_worker_and_the_router_while_it_serves_on(tmp_path):
    flags = {"threads": 1, "num_kv_blocks": 64}
    recipe = {
        "version": 1,
        "model": {"name": str(tiny("llama"))},
        "hardware": {"device": "cpu"},
        "roles": {"prefill": {"replicas": 2, "flags": flags}, "decode": {"flags": flags}},
        "restarts": {"limit": 1, "backoff_s": 0.1},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with Service("up", tmp_path / "recipe.yaml") as up:

        def answer():
            return up.json("/v1/completions", PROMPT)["choices"][0]["token_ids"]

        expected = answer()
        prefill = psutil.Process(pids(up, "prefill-0")[0])
        leftovers = prefill.children(recursive=True)
        for child in leftovers:
            child.suspend()  # A frozen engine cannot notice that its parent has gone.
        prefill.kill()
        assert [answer() for _ in range(4)] == [expected] * 4
        wait_until(lambda: len(pids(up, "prefill-0")) == 2, "the restart")
        assert leftovers and not alive(leftovers)

        psutil.Process(pids(up, "router")[0]).kill()
        wait_for_start(up, "router", 2)
        wait_for_start(up, "prefill-0", 2)
        assert answer() == expected
        assert len(pids(up, "decode-0")) == 1

        psutil.Process(pids(up, "prefill-0")[1]).kill()
        assert_stops(up, 0, 1)
        assert "prefill-0 exited with status -9 after 1 restart(s); its last lines:\n  " in up.log


@pytest.mark.slow
def test_a_server_that_has_run_well_earns_its_restarts_back(tmp_path):
    path = edited(
        SINGLE, tmp_path, ("roles:", "restarts: {limit: 0, backoff_s: 0, reset_after_s: 1}\nroles:")
    )
    with Service("up", path, "--rehearse", "--max-restarts", 1) as up:
        for start in 1, 2:
            wait_for_start(up, "unified-0", start)
            wait_until(lambda: "is ready at" in up.log, "the rehearsal's own request")
            with pytest.raises(subprocess.TimeoutExpired):
                up.process.wait(1.1)
            psutil.Process(pids(up, "unified-0")[-1]).terminate()
        wait_until(lambda: len(pids(up, "unified-0")) == 3, "a second restart")
        assert up.log.count("exited with status 0; restart 1 of 1") == 2
