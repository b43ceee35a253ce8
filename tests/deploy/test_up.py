import json
import os
import resource
import signal
import socket
import subprocess

import psutil
import pytest

from atomlike.cli import main
from atomlike.deploy.hardware import cards_here
from atomlike.deploy.launch import missing_hardware
from atomlike.deploy.layout import on_one_machine
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.rehearsal import rehearsal
from tests.deploy.recipes import AGENTIC, ALL, MONO, PAIR, R1, SINGLE, TRIO, edited
from tests.support.checkpoints import tiny
from tests.support.processes import Service, free_port, run, wait_until

OFFLINE = {"HF_HUB_OFFLINE": "1"}
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "ignore_eos": True}


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(running, processes))


def assert_stops(up, number, status):
    family = up.family()
    up.process.send_signal(number)
    try:
        assert up.process.wait(60) == status, up.log
        wait_until(lambda: not alive(family), "every process to end", timeout=30)
    finally:
        for process in alive(family):
            process.kill()


def assert_answers(up):
    wait_until(
        lambda: "is ready at" in up.log or up.process.poll() is not None, "the rehearsal's own request"
    )
    reply = up.json("/v1/chat/completions", CHAT | {"temperature": 0, "return_token_ids": True})
    assert len(reply["choices"][0]["token_ids"]) == 6 and reply["choices"][0]["message"]["content"]


def test_a_rehearsal_keeps_the_roles_and_switches_and_caps_the_rest(tmp_path):
    recipe = load_recipe(AGENTIC)
    small = rehearsal(recipe, tmp_path)
    prefill, decode = small.engine_config("prefill"), small.engine_config("decode")
    assert (prefill.pipeline_parallel_size, prefill.tensor_parallel_size) == (2, 1)
    assert (decode.tensor_parallel_size, decode.decode_context_parallel_size, decode.device) == (2, 2, "cpu")
    assert (decode.kv_transfer_config.kv_connector, decode.kv_transfer_config.protocol) == ("mooncake", "tcp")
    assert [role.switches for role in small.roles.values()] == [
        role.switches for role in recipe.roles.values()
    ]
    assert small.model_config("decode")["architectures"] == ["KimiK3ForConditionalGeneration"]


def test_servers_on_one_machine_get_cards_of_their_own(tmp_path):
    path = edited(R1, tmp_path, ("replicas: 1", "replicas: 2"), ("parallel-size: 8", "parallel-size: 2"))
    *servers, _ = on_one_machine(load_recipe(path), "127.0.0.1", cards=["7", "5", "3", "1"])
    assert [server.env["HIP_VISIBLE_DEVICES"] for server in servers] == ["7,5", "3,1"]


def test_a_pair_serves_behind_its_key_and_stops_on_ctrl_c(tmp_path):
    path = edited(PAIR, tmp_path, ("roles:", "secrets: {ATOMLIKE_API_KEY: {variable: OUR_KEY}}\nroles:"))
    with Service("up", path, "--rehearse", env=OFFLINE | {"OUR_KEY": "sesame"}) as up:
        assert up.request("/v1/chat/completions", CHAT)[0] == 401
        flags = "--api-key sesame --num-prompts 4 --random-input-len 40 --random-output-len 5 --ignore-eos"
        result = tmp_path / "result.json"
        assert main(["bench", "--base-url", up.url, *flags.split(), "--result-filename", str(result)]) == 0
        assert json.loads(result.read_text())["total_output_tokens"] == 20
        wait_until(lambda: "is ready at" in up.log, "the ready line")
        assert {line.split()[0] for line in up.log.splitlines()} == {
            "[prefill-0]",
            "[decode-0]",
            "[router]",
            "[up]",
        }
        assert "sesame" not in up.log
        assert_stops(up, signal.SIGINT, 0)


def accented(folder):
    changes = ("description: ", "description: Déjà vu. "), ("max-num-seqs: 64", "served-model-name: été")
    return edited(SINGLE, folder, *changes)


def test_accents_are_rendered_in_an_ascii_locale(tmp_path):
    rendered = run("render", accented(tmp_path), env=ASCII)
    assert "# | Déjà vu." in rendered.stdout and "'été'" in rendered.stdout, rendered.stderr


def test_accents_are_served_in_an_ascii_locale_and_nothing_outlives_a_killed_launcher(tmp_path):
    with Service("up", accented(tmp_path), "--rehearse", env=OFFLINE | ASCII) as up:
        assert_answers(up)
        assert up.json("/v1/models")["data"][0]["id"] == "été" and r"Serving \xe9t\xe9" in up.log
        assert_stops(up, signal.SIGKILL, -signal.SIGKILL)


@pytest.mark.slow
def test_a_server_that_cannot_start_stops_the_others(tmp_path):
    broken = "switches: {ATOMLIKE_MONO_ENABLE: require, ATOMLIKE_BACKEND: reference}"
    head = PAIR.read_text().partition("model:")[0].replace("switches: *switches", broken)
    (tmp_path / "recipe.yaml").write_text(f"{head}model: {{name: {tiny('llama')}}}")
    ended = run("up", tmp_path / "recipe.yaml", "--port", free_port())
    assert ended.returncode == 1
    assert "decode-0 exited" in ended.stderr and "MONO_ENABLE=require" in ended.stderr
    assert "[router]" not in ended.stdout


def test_a_taken_port_a_missing_secret_and_missing_gpus_are_reported_before_anything_starts(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["up", str(PAIR), "--port", str(taken.getsockname()[1])]) == 1
    assert "cannot listen" in capsys.readouterr().err
    path = edited(PAIR, tmp_path, ("roles:", "secrets: {HF_TOKEN: {variable: NOT_SET_ANYWHERE}}\nroles:"))
    assert main(["up", str(path)]) == 1
    assert "set NOT_SET_ANYWHERE" in capsys.readouterr().err
    if not cards_here("mi355x"):
        assert main(["up", str(AGENTIC)]) == 1
        assert "needs 16 MI355X GPUs" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in ALL if path.parent.name != "cpu"], ids=lambda p: p.stem)
def test_a_cluster_recipe_rehearses_to_an_answer(path):
    if "mooncake" in path.read_text() and not os.environ.get("CI"):
        pytest.importorskip("mooncake.engine")
    with Service("up", path, "--rehearse", env=OFFLINE) as up:
        assert_answers(up)
        assert ("[decode-0]" in up.log) == ("decode:" in path.read_text())
        mono = [
            line for line in up.log.splitlines() if line.startswith("[decode-0]") and "mono decode" in line
        ]
        assert path != MONO or "mono decode on" in mono[0]
        assert path != AGENTIC or "mono decode off" in mono[0]
        assert_stops(up, signal.SIGTERM, 0)


def test_servers_that_share_a_node_still_start_from_a_login_node(tmp_path, programs, monkeypatch):
    recipe = load_recipe(edited(TRIO, tmp_path, ("parallel-size: 8", "parallel-size: 2")))
    monkeypatch.setenv("PATH", programs[1])
    monkeypatch.setenv("SLURM_JOB_NODELIST", "127.0.0.1,127.0.0.2,127.0.0.3")
    assert recipe.nodes == 1 and missing_hardware(recipe) is None


@pytest.mark.slow
def test_inside_a_slurm_job_a_replica_spans_its_nodes(tmp_path, programs):
    recipe = {
        "version": 1,
        "model": {"name": str(tiny("llama"))},
        "hardware": {"device": "cpu"},
        "roles": {"unified": {"nodes": 2, "flags": {"pp": 2, "threads": 1}}},
        "secrets": {"ATOMLIKE_API_KEY": None},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    job = {"PATH": programs[1], "SLURM_JOB_NODELIST": "127.0.0.1,127.0.0.2", "ATOMLIKE_API_KEY": "sesame"}
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, limits[1]))
    service = Service("up", tmp_path / "recipe.yaml", env=job | {"SLURM_JOB_ID": "7"})
    resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    with service as up:
        assert up.request("/v1/chat/completions", CHAT, {"Authorization": "Bearer sesame"})[0] == 200
        assert {process.environ().get("SLURM_PROCID") for process in up.family()} == {None, "0", "1"}
        tasks = [process for process in up.family() if "SLURM_PROCID" in process.environ()]
        assert {task.rlimit(psutil.RLIMIT_MEMLOCK)[0] for task in tasks} == {limits[1]}
        # Another deployment in the same job may have a server of the same name.
        step = ["srun", "--job-name=unified-0", "--nodelist", "127.0.0.1", "sleep", "100"]
        with subprocess.Popen(step, env=os.environ | job | {"SLURM_JOB_ID": "7"}) as other:
            wait_until((programs[0] / f"7.{other.pid}").exists, "the other step")
            assert_stops(up, signal.SIGINT, 0)
            other.terminate()
        assert other.returncode == 128 + signal.SIGKILL  # Only the line above has stopped it.
        assert "running work has 30 s to finish" in up.log
