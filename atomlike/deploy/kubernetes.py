"""Renders a recipe as Kubernetes manifests: a StatefulSet per replica, a pod per node, and the router."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import yaml

from atomlike import envs
from atomlike.deploy import layout
from atomlike.deploy.kubernetes_tiers import CACHE, PodTiers
from atomlike.deploy.layout import ALL_INTERFACES, ProcessSpec
from atomlike.deploy.recipe import LOCAL_IMAGE, Recipe, RoleName, Toleration
from atomlike.deploy.script_supervisor import stop_limit_s
from atomlike.deploy.scripts import one_machine_body

Manifest = dict[str, Any]
_START_LIMIT_S = 3 * 3600  # long enough to load terabytes of weights
_PROBE_PERIOD_S = 10
_GRACE_S = 60
_WITHDRAWAL_S = 5  # A stopping pod serves this long, because a Service takes a moment to stop sending to it.
_GPU = "amd.com/gpu"
# A pod that requests nothing is the first to be evicted. These are floors, which any node can grant.
_GIB_PER_RANK = {"cpu": 2, "gpu": 8}
_ROUTER_REQUESTS = {"cpu": "1", "memory": "1Gi"}


class _Quoted(str):
    """A string that is always written in quotes, because Kubernetes would convert a bare `y` or `1e3`."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    _Quoted,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else '"'),
)


def _literal(text: str) -> _Quoted:
    """Escapes $ as $$, because Kubernetes expands $(NAME) in commands and variables."""
    return _Quoted(text.replace("$", "$$"))


def _command(process: ProcessSpec) -> list[str]:
    return [_literal(word) for word in process.command]


def render_kubernetes(recipe: Recipe) -> str:
    if recipe.needs_one_host and recipe.routed:
        # Neither shared memory nor Dynamo's folder crosses pods, so one container runs every process.
        gpus = recipe.ranks() if recipe.on_gpu else 0
        health_path = layout.router(recipe, ALL_INTERFACES, []).health_path
        entry_point = ProcessSpec("all", "unified", recipe.port, [], {}, gpus=gpus, health_path=health_path)
        script = _Quoted(one_machine_body(recipe, ALL_INTERFACES, _literal))
        manifests = _replica(recipe, entry_point, ["bash", "-c", script])
    else:
        servers = layout.servers(recipe, ALL_INTERFACES)
        manifests = [manifest for s in servers for manifest in _replica(recipe, s, _command(s))]
        entry_point = servers[0]
        if recipe.routed:
            urls = [(server, f"http://{_first_pod(recipe, server)}:{server.port}") for server in servers]
            entry_point = layout.router(recipe, ALL_INTERFACES, urls)
            manifests.append(_router(recipe, entry_point))
    first = (
        {"statefulset.kubernetes.io/pod-name": f"{_name(recipe, entry_point)}-0"}
        if entry_point.nodes > 1
        else {}
    )
    service = {
        "selector": _labels(recipe, entry_point) | first,
        "ports": [{"name": "http", "port": recipe.port}],
    }
    manifests.append(_object("v1", "Service", recipe, None, service))

    usage = [f"Apply this with kubectl. Clients use the Service {recipe.name}, port {recipe.port}."]
    usage += [
        f"The Secret {secret.kubernetes_secret} must have the key {secret.key or name}."
        for name, secret in recipe.secrets.items()
    ]
    usage += _cluster_needs(recipe)
    body = yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return "\n".join(layout.heading(recipe, *usage)) + "\n" + body


def _cluster_needs(recipe: Recipe) -> Iterator[str]:
    settings = recipe.kubernetes
    if settings.cache_volume:
        yield f"The PersistentVolumeClaim {settings.cache_volume} must exist, and every server must mount it."
    transfers = [recipe.engine_config(name).kv_transfer_config for name in recipe.roles]
    wants_rdma = any(t and t.kv_connector != "shm" and t.protocol != "tcp" for t in transfers)
    if wants_rdma and not any("/" in name and name != _GPU for name in settings.resources):
        yield "These pods get no RDMA device. Name your device plugin's resource in kubernetes.resources."


def _name(recipe: Recipe, process: ProcessSpec) -> str:
    return f"{recipe.name}-{process.name}"


def _first_pod(recipe: Recipe, server: ProcessSpec) -> str:
    return f"{_name(recipe, server)}-0.{_name(recipe, server)}"


def _labels(recipe: Recipe, process: ProcessSpec | None) -> dict[str, str]:
    labels = {"app.kubernetes.io/name": "atomlike", "app.kubernetes.io/instance": _Quoted(recipe.name)}
    return labels | ({"app.kubernetes.io/component": process.name} if process else {})


def _object(api: str, kind: str, recipe: Recipe, process: ProcessSpec | None, spec: Manifest) -> Manifest:
    name = _Quoted(_name(recipe, process) if process else recipe.name)
    metadata = {"name": name, "labels": _labels(recipe, process)}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def _replica(recipe: Recipe, server: ProcessSpec, command: Sequence[str]) -> list[Manifest]:
    settings = recipe.kubernetes
    values = dict(server.env)
    from_pod = {envs.HOST_IP.name: "status.podIP"} if not recipe.needs_one_host else {}
    if server.nodes > 1:
        values |= layout.rendezvous(server, _first_pod(recipe, server)) | {"WORLD_SIZE": str(server.nodes)}
        from_pod["RANK"] = "metadata.labels['apps.kubernetes.io/pod-index']"
    # The default /dev/shm is too small for RCCL and for the shm connector.
    volumes = {"/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}}}
    if settings.cache_volume:
        claim = {"claimName": _Quoted(settings.cache_volume)}
        volumes[CACHE] = {"name": "cache", "persistentVolumeClaim": claim}
    elif recipe.on_gpu:  # This at least outlives a restart of the container.
        volumes[CACHE] = {"name": "cache", "emptyDir": {}}

    storage = PodTiers(recipe, _roles_in_pod(recipe, server))
    volumes |= {_Quoted(folder): volume for folder, volume in storage.volumes()}

    container = _container(recipe, server, command, values, from_pod)
    if recipe.needs_one_host and recipe.routed:
        del container["livenessProbe"]  # The script restarts a dead server, and the others should serve on.
    container["volumeMounts"] = [{"name": v["name"], "mountPath": path} for path, v in volumes.items()]
    container["resources"] = _resources(recipe, server, storage)
    if server.role != "unified" or server.nodes > 1 or storage.has_store:
        # RDMA locks the KV pools, and RCCL's buffers, in memory.
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    # A volume with only a name is one of the StatefulSet's claims.
    sources = [volume for volume in volumes.values() if volume.keys() != {"name"}]
    pod: Manifest = {"nodeSelector": _quoted_values(settings.node_selector), "volumes": sources}
    if settings.host_network:  # Without this DNS policy, such a pod could not look up the others.
        pod |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}

    # Ranks must find each other before any of them is ready.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": _labels(recipe, server)}
    stateful: Manifest = {"serviceName": _name(recipe, server), "podManagementPolicy": "Parallel"}
    stateful |= {"volumeClaimTemplates": claims} if (claims := storage.claims(_Quoted)) else {}
    return [
        _object(
            "v1", "Service", recipe, server, headless | {"ports": [{"name": "http", "port": server.port}]}
        ),
        _object("apps/v1", "StatefulSet", recipe, server, stateful | _pods(recipe, server, container, pod)),
    ]


def _roles_in_pod(recipe: Recipe, server: ProcessSpec) -> list[RoleName]:
    """Returns the role of each server that the pod runs."""
    if recipe.needs_one_host:
        return recipe.server_roles
    return [name for name in recipe.roles if name == server.role]


def _resources(recipe: Recipe, server: ProcessSpec, storage: PodTiers) -> Manifest:
    settings = recipe.kubernetes
    ranks = sum(map(recipe.replica_ranks, _roles_in_pod(recipe, server))) // server.nodes
    gib = ranks * _GIB_PER_RANK["gpu" if recipe.on_gpu else "cpu"] + storage.memory_gib
    limits = ({_GPU: str(server.gpus // server.nodes)} if server.gpus else {}) | settings.resources
    # Kubernetes takes a limit as the request too, unless a request is given.
    wanted = {"cpu": str(ranks), "memory": f"{gib}Gi"} | storage.requests()
    floors = {name: floor for name, floor in wanted.items() if name not in limits}
    return {"limits": _quoted_values(limits), "requests": _quoted_values(floors | settings.requests)}


def _router(recipe: Recipe, router: ProcessSpec) -> Manifest:
    container = _container(recipe, router, _command(router), router.env, {})
    # The router is unhealthy when its workers are, and restarting it would not help them.
    del container["livenessProbe"]
    container["resources"] = {
        "requests": _quoted_values(_ROUTER_REQUESTS | recipe.kubernetes.router_requests)
    }
    return _object("apps/v1", "Deployment", recipe, router, _pods(recipe, router, container, {}))


def _quoted_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _Quoted(value) if isinstance(value, str) else value for name, value in values.items()}


def _pods(recipe: Recipe, process: ProcessSpec, container: Manifest, pod: Manifest) -> Manifest:
    settings, labels = recipe.kubernetes, _labels(recipe, process)
    metadata = {"labels": labels}
    if settings.annotations and process.role != "router":
        metadata["annotations"] = _quoted_values(settings.annotations)
    spec: Manifest = {
        # Service links would define ATOMLIKE_* variables for any Service whose name starts with "atomlike".
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": max(_GRACE_S, _WITHDRAWAL_S + stop_limit_s(recipe)),
        "containers": [container],
    }
    if settings.image_pull_secrets:
        spec["imagePullSecrets"] = [{"name": _Quoted(name)} for name in settings.image_pull_secrets]
    usual = [Toleration(key=_GPU, operator="Exists", effect="NoSchedule")] if process.gpus else []
    if tolerations := usual if settings.tolerations is None else settings.tolerations:
        spec["tolerations"] = [_quoted_values(each) for each in msgspec.to_builtins(tolerations)]
    return {
        "replicas": process.nodes,
        "selector": {"matchLabels": labels},
        "template": {"metadata": metadata, "spec": spec | pod},
    }


def _container(
    recipe: Recipe,
    process: ProcessSpec,
    command: Sequence[str],
    values: Mapping[str, str],
    from_pod: Mapping[str, str],
) -> Manifest:
    env: list[Manifest] = [{"name": _Quoted(name), "value": _literal(text)} for name, text in values.items()]
    for name, path in from_pod.items():
        if name not in values:
            env.append({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}})
    for name, secret in recipe.secrets.items():
        reference = _quoted_values({"name": secret.kubernetes_secret, "key": secret.key or name})
        env.append({"name": _Quoted(name), "valueFrom": {"secretKeyRef": reference}})
    probe = _health_probe(process) | {"periodSeconds": _PROBE_PERIOD_S, "timeoutSeconds": 5}
    # For the tag `latest`, Kubernetes would always pull, and never use an image built on the node.
    image = recipe.kubernetes.image
    pull_policy = recipe.kubernetes.image_pull_policy or ("IfNotPresent" if image == LOCAL_IMAGE else None)
    return {
        "name": "atomlike",
        "image": _Quoted(image),
        **({"imagePullPolicy": pull_policy} if pull_policy else {}),
        "command": list(command),
        "env": env,
        "ports": [{"name": "http", "containerPort": process.port}],
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", _Quoted(_WITHDRAWAL_S)]}}},
        "startupProbe": probe | {"failureThreshold": _START_LIMIT_S // _PROBE_PERIOD_S},
        "readinessProbe": probe,
        "livenessProbe": probe | {"failureThreshold": 6},
    }


def _health_probe(process: ProcessSpec) -> Manifest:
    if process.nodes == 1:
        return {"httpGet": {"path": process.health_path, "port": "http"}}
    fetch = f"import urllib.request as u; u.urlopen('http://127.0.0.1:{process.port}/health')"
    only_rank_0_serves = f'test "$RANK" != 0 || python3 -c "{fetch}"'
    return {"exec": {"command": ["sh", "-c", only_rank_0_serves]}}
