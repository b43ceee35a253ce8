import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from atomlike.deploy.kubernetes import render_kubernetes
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.scripts import render_shell, render_slurm
from tests.deploy.recipes import AGENTIC, ALL, PAIR, R1, TRIO, edited

AWKWARD = 'it\'s "$HOME" `id` $(id) a\\ * ; #\nsecond “line” \\'
A, B, C = "127.0.0.1", "127.0.0.2", "127.0.0.3"
SECRETS = {"ATOMLIKE_API_KEY": "key-value", "CLUSTER_SECRET": "secret-value"}


@pytest.fixture
def cluster(tmp_path):
    """Kimi-K3 with a prefill on two nodes, and awkward text in a flag, a variable and the description."""
    text = json.dumps(AWKWARD)
    changes = [
        ("nodes: 1", f"nodes: 2\n    env: {{ODD: {text}, SHORT: y}}"),
        ("max-num-seqs: 32", f"served-model-name: {text}"),
        ("  Kimi-K3 for", "  exit 3\n  SBATCH --nodes=9\n  shellcheck likes\n  Kimi-K3 for"),
        ("key: pd-secret", "key: pd-secret, variable: CLUSTER_SECRET"),
    ]
    return load_recipe(edited(AGENTIC, tmp_path, *changes))


def small_servers(folder, *changes):
    """Two prefills and a decode over Mooncake, each TP2."""
    return load_recipe(edited(TRIO, folder, ("parallel-size: 8", "parallel-size: 2"), *changes))


def pods_of(recipe):
    """Returns each pod's template, by its component's name."""
    templates = [m["spec"].get("template") for m in yaml.safe_load_all(render_kubernetes(recipe))]
    return {t["metadata"]["labels"]["app.kubernetes.io/component"]: t for t in templates if t}


def after(words, flag):
    return words[words.index(flag) + 1]


@pytest.mark.skipif(not shutil.which("shellcheck") and not os.environ.get("CI"), reason="needs shellcheck")
def test_every_script_is_shellcheck_clean(cluster, tmp_path):
    files = []
    for recipe in [*map(load_recipe, ALL), cluster, small_servers(tmp_path)]:
        for render in render_shell, render_slurm:
            files.append(tmp_path / f"{len(files)}.sh")
            files[-1].write_text(render(recipe))
    checked = subprocess.run(["shellcheck", *files], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_slurm_script_puts_each_process_on_its_nodes(cluster, execute):
    script = render_slurm(cluster)
    assert [line for line in script.splitlines() if line.startswith("#SBATCH --nodes")] == [
        "#SBATCH --nodes=3"
    ]
    calls = execute(script, 4, SLURM_JOB_NODELIST=f"{A},{B},{C}", **SECRETS)
    placed = {(words[0], env["SLURMD_NODENAME"]): (words, env) for words, env in calls}
    assert placed.keys() == {("serve", A), ("serve", B), ("serve", C), ("route", A)}

    words, env = placed["serve", B]
    assert after(words, "--served-model-name") == env["ODD"] == AWKWARD
    assert (env["MASTER_ADDR"], env["ATOMLIKE_PD_EARLY_T0"]) == (A, "1")
    decode, router = placed["serve", C][0], placed["route", A][0]
    assert json.loads(after(decode, "--kv-transfer-config"))["kv_role"] == "kv_consumer"
    assert after(router, "--prefill") == f"http://{A}:{after(words, '--port')}"
    assert after(router, "--decode") == f"http://{C}:{after(decode, '--port')}"
    assert all(env["ATOMLIKE_PD_SECRET"] == "secret-value" for _, env in calls)


def test_the_shell_script_runs_one_part_on_each_host(cluster, execute):
    script, hosts = render_shell(cluster), {"PREFILL_0_HOST": A, "DECODE_0_HOST": B}
    [(words, env)] = execute(script, 1, "prefill-0.1", **hosts, **SECRETS)
    assert after(words, "--served-model-name") == env["ODD"] == AWKWARD
    assert (env["RANK"], env["WORLD_SIZE"], env["MASTER_ADDR"]) == ("1", "2", A)
    [(words, _)] = execute(script, 1, "router", **hosts, **SECRETS)
    assert after(words, "--decode") == f"http://{B}:8012"
    with pytest.raises(subprocess.CalledProcessError):
        execute(script, 1, "router", **hosts)


def test_a_shared_memory_pair_stays_together(execute):
    recipe = load_recipe(PAIR)
    [pods] = [m for m in yaml.safe_load_all(render_kubernetes(recipe)) if m["kind"] == "StatefulSet"]
    [container] = pods["spec"]["template"]["spec"]["containers"]
    assert not re.search(r"\$\$|\$\(\w+\)", container["command"][2])  # Kubernetes would rewrite these.
    assert container["env"] == []  # peers on loopback must not be told the pod's address
    for script in render_shell(recipe), render_slurm(recipe), container["command"][2]:
        calls = execute(script, 3, SLURM_JOB_NODELIST=A)
        assert sorted(after(words, "--port") for words, _ in calls) == ["8000", "8010", "8012"]


def test_secrets_are_only_referred_to(cluster, monkeypatch):
    monkeypatch.setenv("ATOMLIKE_API_KEY", "key-value")
    monkeypatch.setenv("CLUSTER_SECRET", "secret-value")
    for render in render_shell, render_slurm, render_kubernetes:
        assert "ATOMLIKE_PD_SECRET" in render(cluster) and "-value" not in render(cluster)


def test_kubernetes_pods_find_each_other(cluster):
    text = render_kubernetes(cluster)
    found = {(m["kind"], m["metadata"]["name"]): m["spec"] for m in yaml.safe_load_all(text)}
    prefill = found["StatefulSet", f"{cluster.name}-prefill-0"]
    [container] = prefill["template"]["spec"]["containers"]
    env = {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in container["env"]}
    first_pod = f"{cluster.name}-prefill-0-0.{prefill['serviceName']}"
    assert (prefill["replicas"], container["resources"]["limits"]) == (
        2,
        {"amd.com/gpu": "4", "rdma/hca": "1"},
    )
    assert (env["MASTER_ADDR"], env["WORLD_SIZE"], env["ATOMLIKE_PD_EARLY_T0"]) == (first_pod, "2", "1")
    assert env["ATOMLIKE_PD_SECRET"] == {"secretKeyRef": {"name": "atomlike", "key": "pd-secret"}}
    assert env["ODD"] == after(container["command"], "--served-model-name") == AWKWARD.replace("$", "$$")
    assert 'value: "y"' in text

    router = found["Deployment", f"{cluster.name}-router"]["template"]
    assert after(router["spec"]["containers"][0]["command"], "--prefill") == f"http://{first_pod}:8010"
    assert found["Service", cluster.name]["selector"] == router["metadata"]["labels"]
    assert found["Service", prefill["serviceName"]]["selector"] == prefill["template"]["metadata"]["labels"]


def test_clients_of_a_server_on_two_nodes_reach_only_its_first_pod(tmp_path):
    recipe = load_recipe(edited(R1, tmp_path, ("nodes: 1", "nodes: 2")))
    *_, service = yaml.safe_load_all(render_kubernetes(recipe))
    assert service["spec"]["selector"]["statefulset.kubernetes.io/pod-name"] == f"{recipe.name}-unified-0-0"


def test_servers_that_fit_on_one_node_share_it(tmp_path, execute):
    recipe, secrets = small_servers(tmp_path), {"ATOMLIKE_API_KEY": "k", "ATOMLIKE_PD_SECRET": "s"}
    assert "#SBATCH --nodes=1\n" in render_slurm(recipe)
    for script in render_slurm(recipe), render_shell(recipe):
        calls = execute(script, 4, SLURM_JOB_NODELIST=A, **secrets)
        cards = {after(words, "--port"): env.get("HIP_VISIBLE_DEVICES") for words, env in calls}
        assert cards == {"8010": "0,1", "8012": "2,3", "8014": "4,5", "8000": None}
    # A part can still have a host of its own, and Kubernetes still does its own packing.
    hosts = {"DECODE_0_HOST": B, "HIP_VISIBLE_DEVICES": "0,1"}
    [(_, env)] = execute(render_shell(recipe), 1, "decode-0", **hosts, **secrets)
    assert (env["ATOMLIKE_HOST_IP"], env["HIP_VISIBLE_DEVICES"]) == (B, "0,1")
    assert pods_of(recipe).keys() == {"prefill-0", "prefill-1", "decode-0", "router"}

    script = render_slurm(small_servers(tmp_path, ("devices_per_node: 8", "devices_per_node: 4")))
    calls = execute(script, 4, SLURM_JOB_NODELIST=f"{A},{B}", **secrets)
    placed = {
        after(w, "--port"): (env["SLURMD_NODENAME"], env.get("HIP_VISIBLE_DEVICES")) for w, env in calls
    }
    assert placed == {"8010": (A, "0,1"), "8012": (A, "2,3"), "8014": (B, None), "8000": (A, None)}


def test_the_parts_that_start_together_divide_the_visible_gpus(tmp_path, execute):
    script = render_shell(small_servers(tmp_path))
    env = {"ATOMLIKE_API_KEY": "k", "ATOMLIKE_PD_SECRET": "s", "PREFILL_1_HOST": A, "DECODE_0_HOST": A}
    calls = execute(script, 2, "prefill-1", "decode-0", **env, HIP_VISIBLE_DEVICES="4,5,6,7")
    cards = {after(words, "--port"): seen["HIP_VISIBLE_DEVICES"] for words, seen in calls}
    assert cards == {"8012": "4,5", "8014": "6,7"}
    # A part on its own host may have only its own two GPUs, or be given them by another variable.
    [(_, seen)] = execute(script, 1, "decode-0", **env, ROCR_VISIBLE_DEVICES="4,5")
    assert "HIP_VISIBLE_DEVICES" not in seen


@pytest.mark.parametrize(
    ("old", "new", "nodes"),
    [
        ("devices_per_node: 8", "servers_per_node: 1", 3),
        ("protocol: rdma", "protocol: rdma, handshake_port: 6301", 3),
        ("nodes: 1", "env: {ROCR_VISIBLE_DEVICES: '0,1'}", 3),
        ("nodes: 1", "nodes: 2", 5),
    ],
)
def test_a_server_that_could_clash_with_a_neighbour_has_none(tmp_path, old, new, nodes):
    assert small_servers(tmp_path, (old, new)).nodes == nodes


@pytest.mark.parametrize("path", [path for path in ALL if path.parent.name != "cpu"], ids=lambda p: p.stem)
def test_a_cluster_recipe_asks_for_what_its_servers_need(path):
    recipe = load_recipe(path)
    assert {"#SBATCH --mem=0", "#SBATCH --time=24:00:00"} <= set(render_slurm(recipe).splitlines())
    assert "no RDMA" not in render_kubernetes(recipe)
    for name, pod in pods_of(recipe).items():
        [container] = pod["spec"]["containers"]
        assert container["imagePullPolicy"] == "IfNotPresent"
        assert container["resources"]["requests"].keys() == {"cpu", "memory"}
        assert container["lifecycle"]["preStop"]["exec"]["command"] == ["sleep", "5"]
        assert pod["spec"]["tolerations"][0]["key"] == "amd.com/gpu"
        if name != "router":
            assert pod["spec"]["volumes"][1]["persistentVolumeClaim"] == {"claimName": "atomlike-cache"}
        if name.startswith(("prefill", "decode")):
            assert container["resources"]["limits"]["rdma/hca"] == "1"
            assert (pod["spec"]["hostNetwork"], pod["spec"]["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")


def test_a_recipe_can_set_what_a_cluster_requires_of_its_pods(tmp_path):
    settings = """
  image: registry.example/atomlike:1
  image_pull_policy: Always
  image_pull_secrets: [registry]
  annotations: {k8s.v1.cni.cncf.io/networks: "rail-0,rail-1"}
  tolerations: [{key: pool, value: "y", effect: NoExecute, tolerationSeconds: 30}]
  resources: {memory: 4Gi}
  requests: {ephemeral-storage: 1Ti}
  router_requests: {cpu: 4}
"""
    section = TRIO.read_text().partition("\nkubernetes:")[2].partition("\nmodel:")[0]
    recipe = small_servers(tmp_path, (section, settings), ("max-num-seqs: 256", "drain-timeout: 300"))
    assert "These pods get no RDMA device" in render_kubernetes(recipe)
    decode, router = (pods_of(recipe)[name] for name in ("decode-0", "router"))
    assert decode["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "rail-0,rail-1"}
    assert decode["spec"]["terminationGracePeriodSeconds"] > 305
    assert decode["spec"]["volumes"][1] == {"name": "cache", "emptyDir": {}}
    assert decode["spec"]["containers"][0]["resources"] == {
        "limits": {"amd.com/gpu": "2", "memory": "4Gi"},
        "requests": {"cpu": "2", "ephemeral-storage": "1Ti"},
    }
    assert router["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "4", "memory": "1Gi"}}
    for pod in decode["spec"], router["spec"]:
        assert pod["imagePullSecrets"] == [{"name": "registry"}]
        assert pod["containers"][0]["imagePullPolicy"] == "Always"
        assert pod["tolerations"] == [
            {"key": "pool", "value": "y", "effect": "NoExecute", "tolerationSeconds": 30}
        ]


def test_a_unified_server_on_two_nodes_may_lock_memory(tmp_path):
    [pod] = pods_of(load_recipe(edited(R1, tmp_path, ("nodes: 1", "nodes: 2")))).values()
    assert pod["spec"]["containers"][0]["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
