"""What a recipe's processes need when Dynamo's frontend is their router."""

import importlib.util
from collections.abc import Iterator
from urllib.parse import quote

from atomlike.deploy.recipe import DYNAMO_MODES, Recipe
from atomlike.errors import ConfigError

FRONTEND = "dynamo.frontend"
FOLDER_VARIABLE = "DYN_FILE_KV"  # Whatever starts the processes makes this folder, unless they use etcd.
PORT_LIMIT = 2**15  # Dynamo reads the port of a worker's /health and /metrics as a signed 16-bit number.
_OWN_ADDRESSES = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
_MIGRATION_LIMIT = 2  # Dynamo's default of 0 would fail every stream of a worker that dies.


def variables(recipe: Recipe, own_host: str | None) -> dict[str, str]:
    """Returns what the frontend and the workers share. Without `own_host`, each finds its own address."""
    if not recipe.uses_dynamo:
        return {}
    etcd = ",".join(url if "://" in url else f"http://{url}" for url in recipe.router.etcd)
    env = {"DYN_DISCOVERY_BACKEND": "etcd" if etcd else "file"} | ({"ETCD_ENDPOINTS": etcd} if etcd else {})
    # Deployments that share an etcd are told apart by their names. These two planes need no NATS.
    env |= {"DYN_NAMESPACE": str(recipe.name), "DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq"}
    return env | (dict.fromkeys(_OWN_ADDRESSES, own_host) if own_host else {})


def frontend_args(recipe: Recipe, host: str) -> list[str]:
    limit = _MIGRATION_LIMIT if recipe.router.migration_limit is None else recipe.router.migration_limit
    args = ["--http-host", host, "--http-port", str(recipe.port), "--migration-limit", str(limit)]
    return [*args, "--router-mode", DYNAMO_MODES[recipe.router.policy or "kv_aware"]]


def ready_path(recipe: Recipe) -> str:
    """The frontend's /health succeeds before it has a worker, but it knows the model only from one."""
    return "/v1/models/" + quote(recipe.served_model_name)


def needs(recipe: Recipe) -> Iterator[str]:
    """Yields a sentence for each thing that a rendered file does not provide."""
    if recipe.uses_dynamo:
        yield "The router is Dynamo's frontend, which checks no API key. ai-dynamo must be installed."
    if recipe.router.etcd:
        yield f"This does not start etcd, which must be running at {', '.join(recipe.router.etcd)}."


def check_installed() -> None:
    if not (importlib.util.find_spec("dynamo") and importlib.util.find_spec(FRONTEND)):
        raise ConfigError(
            "the recipe's router is Dynamo's frontend, which needs: pip install --no-deps ai-dynamo==1.6.1"
        )
