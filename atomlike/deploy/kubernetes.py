"""Renders a recipe as Kubernetes manifests: a StatefulSet per replica, a pod per node, and the router."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from atomlike import envs
from atomlike.deploy import layout
from atomlike.deploy.layout import ALL_INTERFACES, ProcessSpec
from atomlike.deploy.recipe import Recipe
from atomlike.deploy.scripts import one_machine_body

Manifest = dict[str, Any]
_CACHE = "/cache"  # where the image keeps checkpoints and compiled kernels
_START_LIMIT_S = 3 * 3600  # long enough to load terabytes of weights
_PROBE_PERIOD_S = 10
_GRACE_S = 60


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


def render_kubernetes(recipe: Recipe) -> str:
    if recipe.nodes == 1 and recipe.routed:
        # Shared memory does not cross pods, so one container runs every process.
        entry_point = ProcessSpec(
            "all", "unified", recipe.port, [], {}, gpus=recipe.ranks() if recipe.on_gpu else 0
        )
        manifests = _replica(recipe, entry_point, ["bash", "-c", one_machine_body(recipe, ALL_INTERFACES)])
    else:
        servers = layout.servers(recipe, ALL_INTERFACES)
        manifests = [manifest for s in servers for manifest in _replica(recipe, s, ["atomlike", *s.args])]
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
    body = yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=sys.maxsize)
    return "\n".join(layout.heading(recipe, *usage)) + "\n" + body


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
    from_pod = {envs.HOST_IP.name: "status.podIP"} if recipe.nodes > 1 else {}
    if server.nodes > 1:
        values |= layout.rendezvous(server, _first_pod(recipe, server)) | {"WORLD_SIZE": str(server.nodes)}
        from_pod["RANK"] = "metadata.labels['apps.kubernetes.io/pod-index']"
    # The default /dev/shm is too small for RCCL and for the shm connector.
    volumes = {"/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory"}}}
    if settings.cache_volume:
        claim = {"claimName": _Quoted(settings.cache_volume)}
        volumes[_CACHE] = {"name": "cache", "persistentVolumeClaim": claim}

    container = _container(recipe, server, command, values, from_pod)
    container["volumeMounts"] = [{"name": v["name"], "mountPath": path} for path, v in volumes.items()]
    gpus = {"amd.com/gpu": str(server.gpus // server.nodes)} if server.gpus else {}
    container["resources"] = {"limits": _quoted_values(gpus | settings.resources)}
    if server.role != "unified":
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}  # RDMA pins the KV pools
    pod = {"nodeSelector": _quoted_values(settings.node_selector), "volumes": list(volumes.values())}

    # Ranks must find each other before any of them is ready.
    headless = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": _labels(recipe, server)}
    stateful = {"serviceName": _name(recipe, server), "podManagementPolicy": "Parallel"}
    return [
        _object(
            "v1", "Service", recipe, server, headless | {"ports": [{"name": "http", "port": server.port}]}
        ),
        _object("apps/v1", "StatefulSet", recipe, server, stateful | _pods(recipe, server, container, pod)),
    ]


def _router(recipe: Recipe, router: ProcessSpec) -> Manifest:
    container = _container(recipe, router, ["atomlike", *router.args], {}, {})
    # The router is unhealthy when its workers are, and restarting it would not help them.
    del container["livenessProbe"]
    return _object("apps/v1", "Deployment", recipe, router, _pods(recipe, router, container, {}))


def _quoted_values(values: Mapping[str, str]) -> dict[str, str]:
    return {name: _Quoted(value) for name, value in values.items()}


def _pods(recipe: Recipe, process: ProcessSpec, container: Manifest, pod: Manifest) -> Manifest:
    labels = _labels(recipe, process)
    # Service links would define ATOMLIKE_* variables for any Service whose name starts with "atomlike".
    spec = {"enableServiceLinks": False, "terminationGracePeriodSeconds": _GRACE_S, "containers": [container]}
    return {
        "replicas": process.nodes,
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec | pod},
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
    return {
        "name": "atomlike",
        "image": _Quoted(recipe.kubernetes.image),
        "command": [_literal(word) for word in command],
        "env": env,
        "ports": [{"name": "http", "containerPort": process.port}],
        "startupProbe": probe | {"failureThreshold": _START_LIMIT_S // _PROBE_PERIOD_S},
        "readinessProbe": probe,
        "livenessProbe": probe | {"failureThreshold": 6},
    }


def _health_probe(process: ProcessSpec) -> Manifest:
    if process.nodes == 1:
        return {"httpGet": {"path": "/health", "port": "http"}}
    fetch = f"import urllib.request as u; u.urlopen('http://127.0.0.1:{process.port}/health')"
    only_rank_0_serves = f'test "$RANK" != 0 || python3 -c "{fetch}"'
    return {"exec": {"command": ["sh", "-c", only_rank_0_serves]}}
