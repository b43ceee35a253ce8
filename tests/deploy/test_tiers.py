"""KV tiers in recipes: how they are read, planned, rendered and rehearsed."""

import json
import re
import signal
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from atomlike import envs
from atomlike.cli import main
from atomlike.deploy import layout
from atomlike.deploy.kubernetes import render_kubernetes
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.rehearsal import rehearsal, withheld_variables
from atomlike.deploy.scripts import render_shell, render_slurm
from atomlike.errors import ConfigError
from tests.deploy.recipes import AGENTIC, PAIR, R1, SINGLE, edited
from tests.deploy.test_render import after, pods_of
from tests.deploy.test_up import OFFLINE, assert_answers, assert_stops
from tests.support.mooncake import need_mooncake
from tests.support.network import only_loopback
from tests.support.processes import Service, wait_until

HOST = "{host-gib: 1024}"
EVERY = (
    "{host-gib: 1024, disk-path: /mnt/nvme/kv, disk-gib: 2000,"
    " mooncake-master: 'store:50051', mooncake-gib: 100}"
)


def with_tiers(folder, tiers, *changes, recipe=SINGLE):
    return edited(recipe, folder, ("replicas: 1", f"replicas: 1\n    tiers: {tiers}"), *changes)


def test_tiers_and_atoms_multi_give_the_same_servers(tmp_path):
    tiers = {"host_gib": 2, "disk_path": "~/kv", "disk_gib": 8}
    connectors = [{"kv_connector": "shm"}, {"kv_connector": "offload", **tiers}]
    multi = {"kv_connector": "multi", "connectors": connectors}
    own = load_recipe(with_tiers(tmp_path, json.dumps(tiers), recipe=PAIR))
    assert own.tiers("prefill").tiers == ["host", "disk"] and not own.tiers("decode").tiers
    for written in json.dumps(multi), f"'{json.dumps(multi)}'":
        atoms = load_recipe(edited(PAIR, tmp_path, ("{kv_connector: shm}", written)))
        assert atoms.engine_config("prefill") == own.engine_config("prefill")
        assert atoms.engine_config("decode").kv_transfer_config.kv_role == "kv_consumer"
        # The server's home folder is not that of whoever renders the recipe.
        args = layout.servers(atoms, "127.0.0.1")[0].args
        assert json.loads(after(args, "--kv-offload-config"))["disk_path"] == "~/kv"
    alone = f"kv-transfer-config: {json.dumps(connectors[1])}"
    unified = load_recipe(edited(SINGLE, tmp_path, ("max-num-seqs: 64", alone)))
    assert unified.tiers("unified") == own.tiers("prefill")


@pytest.mark.parametrize(
    ("tiers", "message"),
    [
        ("{host-gb: 1}", r"tiers.host-gb: .*did you mean 'host_gib'"),
        ("{host-gib: 1GB}", r"tiers.host-gib: expected"),
        ("{disk-gib: 1}", r"tiers: disk_gib needs disk_path"),
        ("{mooncake-master: store}", r"tiers: mooncake_master must be host:port"),
    ],
)
def test_a_mistake_in_a_tier_names_its_line(tmp_path, tiers, message):
    with pytest.raises(ConfigError, match=rf"edited.yaml:12: roles.unified.{message}"):
        load_recipe(with_tiers(tmp_path, tiers))


def plan(capsys, path):
    status = main(["plan", str(path)])
    printed = capsys.readouterr()
    return status, dict(re.findall(r"^  (\w+ (?:tier|disk)): +(.*)", printed.out, re.M)), printed.err


def test_plan_has_a_line_for_each_tier(tmp_path, capsys):
    tiers = (
        "{host-gib: 1, disk-path: /mnt/kv, disk-gib: 10, mooncake-master: 'store:50051', mooncake-gib: 2,"
        " lmcache: {max_local_cpu_size: 0.5}}"
    )
    node = "device: cpu", "device: cpu\n  memory_gb: 16\n  disk_gb: 20"
    pool = "max-num-seqs: 64", "num-kv-blocks: 1000"
    status, lines, _ = plan(capsys, with_tiers(tmp_path, tiers, node, pool))
    assert status == 0
    for tier, gib in {"host": 1, "disk": 10, "mooncake": 2, "lmcache": 0.5}.items():
        tokens = int(gib * 2**30 / (30 * 2 * 3 * 64 * 2))
        assert f"holds {tokens:,} tokens, {tokens / 16000:.2f} times the pool" in lines[f"{tier} tier"]
    assert lines["disk tier"].endswith("a node needs 10.7 GB of disk, and has 20.0 GB")
    # These are the three tiers in memory, and the weights, the pool and the working space.
    assert lines["host tier"].endswith("a node needs 4.7 GB of memory, and has 16.0 GB")

    status, _, error = plan(capsys, with_tiers(tmp_path, "{disk-path: /mnt/kv, disk-gib: 19}", node))
    assert status == 1 and "its disk tier, a node needs 20.4 GB of disk, and has only 20.0 GB" in error
    status, _, error = plan(capsys, with_tiers(tmp_path, "{host-gib: 1e6}", pool))
    assert status == 1 and "of memory, and has only" in error  # This machine's memory is the default.


def test_servers_on_one_node_add_up_their_memory_and_share_a_folder(tmp_path, capsys):
    tiers = "tiers: {host-gib: 4, disk-path: /mnt/kv, disk-gib: 10}"
    node = "device: cpu", "device: cpu\n  memory_gb: 12\n  disk_gb: 11"
    both = ("  prefill:", f"  prefill:\n    {tiers}"), ("  decode:", f"  decode:\n    {tiers}")
    assert plan(capsys, edited(PAIR, tmp_path, node, both[0]))[0] == 0
    status, _, error = plan(capsys, edited(PAIR, tmp_path, node, *both))
    assert status == 1 and "its host tier" in error and "its disk tier" not in error


def cluster(folder, *changes):
    return load_recipe(edited(AGENTIC, folder, (HOST, EVERY), *changes))


def test_a_pod_asks_for_its_tiers_memory_and_gets_a_volume(tmp_path):
    def prefill(*settings):
        recipe = cluster(tmp_path, ("kubernetes:", "\n  ".join(["kubernetes:", *settings])))
        manifests = yaml.safe_load_all(render_kubernetes(recipe))
        stateful = next(each["spec"] for each in manifests if each["kind"] == "StatefulSet")
        pod = stateful["template"]["spec"]
        [container] = pod["containers"]
        [name] = [m["name"] for m in container["volumeMounts"] if m["mountPath"] == "/mnt/nvme/kv"]
        volumes = [volume for volume in pod["volumes"] if volume.pop("name") == name]
        claims = [
            c["spec"] for c in stateful.get("volumeClaimTemplates", []) if c["metadata"]["name"] == name
        ]
        return container["resources"]["requests"], volumes + claims

    requests, [volume] = prefill()
    assert (requests["memory"], requests["ephemeral-storage"]) == (f"{64 + 1024 + 100}Gi", "2200Gi")
    assert volume == {"emptyDir": {}}
    requests, [volume] = prefill("tier_volume: host_path")
    assert volume["hostPath"]["path"] == "/mnt/nvme/kv" and "ephemeral-storage" not in requests
    _, [claim] = prefill("tier_volume: claim", "tier_storage_class: nvme")
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == ("nvme", "2200Gi")
    [decode] = pods_of(cluster(tmp_path))["decode-0"]["spec"]["containers"]
    assert decode["resources"]["requests"] == {"cpu": "8", "memory": "64Gi"}


def test_a_pod_that_uses_the_store_may_lock_memory(tmp_path):
    recipe = load_recipe(with_tiers(tmp_path, "{mooncake-master: 'store:50051'}", recipe=R1))
    [container] = pods_of(recipe)["unified-0"]["spec"]["containers"]
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_what_a_cluster_could_not_give_the_tiers_is_refused(tmp_path):
    recipe = cluster(tmp_path)
    for render in render_shell, render_slurm, render_kubernetes:
        heading = "\n".join(line for line in render(recipe).splitlines()[:30] if line.startswith("# "))
        assert "must be running at store:50051" in heading and "1,124 GiB of a node's memory" in heading
    assert "--mem=2T" in render_slurm(replace(recipe, slurm=replace(recipe.slurm, memory="2T")))
    with pytest.raises(ConfigError, match=r"slurm\.memory is 1T, but .* 1124 GiB"):
        render_slurm(replace(recipe, slurm=replace(recipe.slurm, memory="1T")))
    with pytest.raises(ConfigError, match=r"kubernetes\.resources\.memory is 1200G"):
        render_kubernetes(cluster(tmp_path, ("rdma/hca: 1", "memory: 1200G")))
    assert "1200Gi" in render_kubernetes(cluster(tmp_path, ("rdma/hca: 1", "memory: 1200Gi")))
    with pytest.raises(ConfigError, match="an absolute folder of its own, not '~/kv'"):
        render_kubernetes(cluster(tmp_path, ("/mnt/nvme/kv", "~/kv")))


def test_a_rehearsal_keeps_nothing_outside_its_folder_and_this_host(tmp_path):
    lmcache = "lmcache: {remote_url: 'redis://far:6379', local_disk: /mnt/lmcache, max_local_disk_size: 99}"
    events = (
        "max-num-seqs: 32",
        "kv-events-config: {enable_kv_cache_events: true, endpoint: 'tcp://far:5557'}",
    )
    small = rehearsal(cluster(tmp_path, ("mooncake-gib: 100", lmcache), events), tmp_path, 4321)
    tiers = small.tiers("prefill")
    assert tiers.tiers == ["host", "disk", "lmcache", "mooncake"]
    assert max(tiers.host_gib, tiers.disk_gib, tiers.mooncake_gib, tiers.lmcache["max_local_disk_size"]) < 1
    assert Path(tiers.disk_path).parent == tmp_path and tiers.mooncake_master == "127.0.0.1:4321"
    assert not re.search("far:|/mnt|store:", " ".join(layout.servers(small, "127.0.0.1")[0].args))
    assert small.engine_config("decode").kv_offload_config is None


def test_a_rehearsal_does_not_inherit_lmcaches_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("LMCACHE_LOCAL_DISK", "/mnt/lmcache")
    monkeypatch.setenv("LMCACHE_CONFIG_FILE", "/etc/lmcache.yaml")
    assert not [name for name in envs.for_child(withheld_variables()) if name.startswith("LMCACHE_")]


def test_mori_io_wants_an_rdma_device_and_is_rehearsed_over_shared_memory(tmp_path):
    changes = ("kv_connector: mooncake", "kv_connector: moriio"), ("{rdma/hca: 1}", "{}")
    recipe = load_recipe(edited(AGENTIC, tmp_path, *changes))
    assert "get no RDMA device" in render_kubernetes(recipe)
    assert rehearsal(recipe, tmp_path).engine_config("decode").kv_transfer_config.kv_connector == "shm"


@pytest.mark.slow
def test_a_rehearsal_saves_to_every_tier_with_a_master_of_its_own(tmp_path):
    need_mooncake()
    path, temporary = with_tiers(tmp_path, EVERY), tmp_path / "tmp"
    temporary.mkdir()
    with only_loopback(), Service("up", path, "--rehearse", env=OFFLINE | {"TMPDIR": str(temporary)}) as up:
        assert_answers(up)
        up.json("/v1/completions", {"prompt": list(range(5, 105)), "max_tokens": 1})

        def saving():
            metrics = up.request("/metrics")[1].decode()
            return set(re.findall(r'saved_bytes_total{.*tier="(\w+)".*} [1-9]', metrics))

        wait_until(lambda: saving() == {"host", "disk", "mooncake"}, "every tier to save")
        assert list(temporary.rglob("*.kv"))
        assert_stops(up, signal.SIGTERM, 0)
    assert not list(temporary.rglob("*.kv"))


def test_a_folder_is_one_folder_however_it_is_spelt(tmp_path, capsys):
    both = [
        (f"  {role}:", f"  {role}:\n    tiers: {{disk-path: {folder}, disk-gib: {gib}}}")
        for role, folder, gib in (("prefill", "/mnt/kv/", 20), ("decode", "/mnt//kv", 10))
    ]
    path = edited(PAIR, tmp_path, ("device: cpu", "device: cpu\n  disk_gb: 25"), *both)
    assert plan(capsys, path)[0] == 0
    [pod] = pods_of(load_recipe(path)).values()
    assert pod["spec"]["containers"][0]["resources"]["requests"]["ephemeral-storage"] == "22Gi"


def test_a_storage_class_stays_text(tmp_path):
    settings = "kubernetes:\n  tier_volume: claim\n  tier_storage_class: 1e3"
    assert 'storageClassName: "1e3"' in render_kubernetes(cluster(tmp_path, ("kubernetes:", settings)))
