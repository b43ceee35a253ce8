"""Recipes whose router is Dynamo's frontend, or ours with the policy kv_aware."""

import json
import re
import signal
from pathlib import Path

import pytest

from atomlike.deploy import layout
from atomlike.deploy.kubernetes import render_kubernetes
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.rehearsal import rehearsal
from atomlike.deploy.scripts import render_shell, render_slurm
from atomlike.errors import ConfigError
from tests.deploy.recipes import DYNAMO, PAIR, SINGLE, TRIO, edited
from tests.deploy.test_render import A, B, C, after, pods_of
from tests.deploy.test_up import CHAT, OFFLINE, assert_stops
from tests.dynamo.fleet import need_dynamo
from tests.support.network import only_loopback
from tests.support.processes import SMOL, Service, wait_until
from tests.support.tiers import EXHAUSTIVE


def with_router(recipe, folder, router, *changes):
    """The recipe without its API key, which Dynamo's frontend would not check."""
    text = re.sub(r"(?m)^(router:\n)?  (ATOMLIKE_API_KEY|policy):.*\n", "", recipe.read_text())
    (folder / "routed.yaml").write_text(f"{text}\nrouter: {router}\n")
    return edited(folder / "routed.yaml", folder, *changes)


@pytest.mark.parametrize(
    ("recipe", "router", "changes", "message"),
    [
        (PAIR, "{kind: dynamo, policy: prefix_affinity}", [], "router.policy: Dynamo's frontend has no such"),
        (PAIR, "{etcd: 'etcd:2379'}", [], "router.etcd: this needs `kind: dynamo`"),
        (PAIR, "{kind: dynamo, etcd: 'http://me:pw@etcd'}", [], "router.etcd: expected an address"),
        (TRIO, "{kind: dynamo}", [], "router: the servers need several nodes.*`etcd`"),
        (PAIR, "{kind: dynamo}", [("roles:", "secrets: {ATOMLIKE_API_KEY: {}}\nroles:")], "checks no key"),
        (
            PAIR,
            "{policy: kv_aware}",
            [("threads: 1", "kv-events-config: {publisher: 'null'}")],
            "needs the KV",
        ),
    ],
)
def test_a_router_that_cannot_work_is_refused(tmp_path, recipe, router, changes, message):
    with pytest.raises(ConfigError, match=message):
        load_recipe(with_router(recipe, tmp_path, router, *changes))


def test_kv_aware_turns_on_events_where_the_servers_listen(tmp_path):
    def events(servers):
        return [json.loads(after(server.args, "--kv-events-config")) for server in servers]

    recipe = load_recipe(with_router(TRIO, tmp_path, "{policy: kv-aware}", ("size: 8", "size: 2")))
    for host, endpoint in ("127.0.0.1", "tcp://127.0.0.1:*"), ("0.0.0.0", "tcp://*:*"):
        wanted = {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": endpoint}
        assert events(layout.servers(recipe, host)) == [wanted] * 3
    assert recipe.nodes == 1

    fixed = "parallel-size: 8", "parallel-size: 2\n      kv-events-config: {endpoint: 'tcp://*:5557'}"
    recipe = load_recipe(with_router(TRIO, tmp_path, "{policy: kv_aware}", fixed))
    assert events(layout.servers(recipe, "0.0.0.0"))[0]["endpoint"] == "tcp://*:5557"
    assert recipe.nodes == 3  # Two servers on a node could not both bind that port.


def test_on_one_host_every_target_gives_dynamo_one_new_folder(execute):
    recipe = load_recipe(DYNAMO)
    [container] = pods_of(recipe)["all"]["spec"]["containers"]
    assert container["readinessProbe"]["httpGet"]["path"] == f"/v1/models/{SMOL}"
    assert not re.search(r"\$\$|\$\(\w+\)", container["command"][2])  # Kubernetes would rewrite these.
    for script in render_shell(recipe), render_slurm(recipe), container["command"][2]:
        calls = execute(script, 3, SLURM_JOB_NODELIST=A)
        assert sorted(" ".join(words[:2]) for words, _ in calls) == [
            "-m dynamo.frontend",
            *[f"dynamo {SMOL}"] * 2,
        ]
        [(backend, folder)] = {(env["DYN_DISCOVERY_BACKEND"], env["DYN_FILE_KV"]) for _, env in calls}
        assert backend == "file" and not Path(folder).exists()


def test_across_hosts_dynamo_uses_etcd(tmp_path, execute):
    router = "{kind: dynamo, policy: round_robin, etcd: ['a:2379', 'https://b:2379'], migration_limit: 0}"
    recipe = load_recipe(with_router(TRIO, tmp_path, router))
    calls = execute(render_slurm(recipe), 4, SLURM_JOB_NODELIST=f"{A},{B},{C}", ATOMLIKE_PD_SECRET="s")
    hosts = {"PREFILL_0_HOST": A, "PREFILL_1_HOST": B, "DECODE_0_HOST": C}
    calls += execute(render_shell(recipe), 2, "decode-0", "router", **hosts, ATOMLIKE_PD_SECRET="s")
    for pod in pods_of(recipe).values():
        [container] = pod["spec"]["containers"]
        calls.append(
            (container["command"][1:], {each["name"]: each.get("value") for each in container["env"]})
        )
    frontends = [words for words, _ in calls if words[0] != "dynamo"]
    assert [(after(w, "--router-mode"), after(w, "--migration-limit")) for w in frontends] == [
        ("round-robin", "0")
    ] * 3
    for _, env in calls:
        assert (env["ETCD_ENDPOINTS"], env["DYN_NAMESPACE"]) == ("http://a:2379,https://b:2379", recipe.name)
        assert "DYN_TCP_RPC_HOST" not in env
    assert "does not start etcd" in render_kubernetes(recipe)
    assert rehearsal(recipe, tmp_path).discovers_by_folder


def test_one_worker_still_gets_dynamos_frontend_and_a_port_that_dynamo_can_read(tmp_path):
    recipe = load_recipe(with_router(SINGLE, tmp_path, "{kind: dynamo}", ("roles:", "port: 50000\nroles:")))
    worker, frontend = layout.on_one_machine(recipe, "127.0.0.1")
    assert (worker.args[0], frontend.module, frontend.port) == ("dynamo", "dynamo.frontend", 50000)
    assert worker.port < 2**15


@pytest.mark.slow
@pytest.mark.parametrize("router", ["dynamo", "atomlike", pytest.param("dynamo-pd", marks=EXHAUSTIVE)])
def test_a_rehearsal_answers_through_its_router(tmp_path, router):
    if router != "atomlike":
        need_dynamo()
    path = edited(DYNAMO, tmp_path, ("kind: dynamo", f"kind: {router}"))
    if router == "dynamo-pd":
        path = with_router(PAIR, tmp_path, "{kind: dynamo}")
    env = OFFLINE | {"HOME": str(tmp_path), "DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0"}
    with only_loopback(), Service("up", path, "--rehearse", env=env) as up:
        wait_until(lambda: "is ready at" in up.log or up.process.poll() is not None, "the ready line", 300)
        assert up.json("/v1/chat/completions", CHAT | {"model": SMOL})["usage"]["completion_tokens"] == 6
        assert "publishes no" not in up.log

        def hits():
            body = {"model": SMOL, "prompt": list(range(5, 205)), "max_tokens": 1}
            return up.json("/v1/completions", body)["usage"]["prompt_tokens_details"]["cached_tokens"]

        wait_until(hits, "a prefix hit")
        assert_stops(up, signal.SIGTERM, 0)
    assert not (tmp_path / ".cache/dynamo").exists()
