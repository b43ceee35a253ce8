"""Turns a recipe into the command lines of its processes. `up` starts them, and `render` prints them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from atomlike.deploy.options import flag_args
from atomlike.deploy.recipe import Recipe, RoleName

LOOPBACK = "127.0.0.1"
ALL_INTERFACES = "0.0.0.0"
LAST_LINES = 20  # how much of its log is shown when a process stops the deployment
_ROUTER_FLAGS = {"prefill": "--prefill", "decode": "--decode", "unified": "--worker"}


@dataclass(frozen=True)
class ProcessSpec:
    name: str
    role: RoleName | Literal["router"]
    port: int
    args: Sequence[str]  # the arguments that follow `atomlike`
    env: Mapping[str, str]
    nodes: int = 1  # every node runs the same command
    gpus: int = 0  # the total over all its nodes


def servers(recipe: Recipe, host: str, ports: Iterator[int] | None = None) -> list[ProcessSpec]:
    """Returns one process for each replica, listening on `host`. A lone server takes the clients' port."""
    ports = (ports or _ports_near(recipe.port)) if recipe.routed else iter([recipe.port])
    found = []
    for name, role in recipe.roles.items():
        for replica, port in zip(range(role.replicas), ports, strict=False):
            args = ["serve", recipe.model.name, "--host", host, "--port", str(port)]
            flags = recipe.flags(name)
            if flags.get("seed") is not None:  # With one seed, replicas would repeat each other's samples.
                flags["seed"] += replica
            args += flag_args(flags)
            gpus = recipe.replica_ranks(name) if recipe.on_gpu else 0
            found.append(
                ProcessSpec(f"{name}-{replica}", name, port, args, role.env | role.switches, role.nodes, gpus)
            )
    return found


def _ports_near(port: int) -> Iterator[int]:
    """Yields every second port, because a replica uses the port after its own for its rendezvous."""
    return itertools.count(port + 10, 2) if port < 60000 else itertools.count(port - 10, -2)


def router(recipe: Recipe, host: str, urls: Iterable[tuple[ProcessSpec, str]]) -> ProcessSpec:
    args = ["route", "--host", host, "--port", str(recipe.port)]
    if recipe.router.policy:
        args += ["--policy", recipe.router.policy]
    # Browsers talk to the router, so it allows whatever origins the servers do.
    origins = (origin for name in recipe.roles for origin in recipe.server_config(name).allowed_origins)
    args += flag_args({"allowed_origins": list(dict.fromkeys(origins))})
    for server, url in urls:
        args += [_ROUTER_FLAGS[server.role], url]
    return ProcessSpec("router", "router", recipe.port, args, {})


def on_one_machine(
    recipe: Recipe, host: str, ports: Iterator[int] | None = None, cards: Sequence[str] = ()
) -> list[ProcessSpec]:
    """Returns every process. Clients use the last one, and only that one listens on `host`."""
    if not recipe.routed:
        return servers(recipe, host)
    free = iter(cards or map(str, itertools.count()))
    placed = []
    for server in servers(recipe, LOOPBACK, ports):
        own = visible_cards(list(itertools.islice(free, server.gpus)))
        placed.append(replace(server, env={**own, **server.env}))
    return [*placed, router(recipe, host, [(s, f"http://{LOOPBACK}:{s.port}") for s in placed])]


def on_hosts(recipe: Recipe, hosts: Sequence[str]) -> list[tuple[ProcessSpec, Sequence[str]]]:
    """Returns each server with the hosts of a Slurm allocation that it runs on."""
    placed: list[tuple[ProcessSpec, Sequence[str]]] = []
    for server, placement in zip(servers(recipe, ALL_INTERFACES), recipe.placements, strict=True):
        own = [hosts[node] for node in placement.nodes]
        env = {**rendezvous(server, own[0]), **visible_cards(placement.cards), **server.env}
        placed.append((replace(server, env=env), own))
    return placed


def visible_cards(cards: Sequence[object]) -> dict[str, str]:
    """Returns the variable that gives a server these GPUs. With none, the server sees all of its node's."""
    return {"HIP_VISIBLE_DEVICES": ",".join(map(str, cards))} if cards else {}


def srun_args(recipe: Recipe, process: ProcessSpec, nodelist: str, step: str) -> list[str]:
    """Returns the prefix that runs a command once on each node, as a job step named `step`.

    --overlap lets steps share a node. --kill-on-bad-exit ends a whole replica when one node's part dies.
    """
    nodes = str(process.nodes)
    return [
        *("srun", "--overlap", "--kill-on-bad-exit", "--cpu-bind=none", *recipe.slurm.srun_flags),
        f"--job-name={step}",
        *("--nodes", nodes, "--ntasks", nodes, "--ntasks-per-node", "1", "--nodelist", nodelist),
    ]


def rendezvous(process: ProcessSpec, first_host: str) -> dict[str, str]:
    """Returns the variables with which the hosts of a multi-host replica find each other."""
    return {"MASTER_ADDR": first_host, "MASTER_PORT": str(process.port + 1)} if process.nodes > 1 else {}


def heading(recipe: Recipe, *usage: str) -> list[str]:
    """Returns the comment at the top of every rendered file.

    The recipe's own text follows a "|", so that it cannot be read as a directive to Slurm or shellcheck.
    """
    quoted = [
        f"| {line}" for line in f"{recipe.name}: {recipe.model.name}\n{recipe.description}".splitlines()
    ]
    status = "has been run" if recipe.run_on_hardware else "has not been run"
    return [f"# {line}".rstrip() for line in (*quoted, f"This recipe {status} on its hardware.", *usage)]
