"""Turns a recipe into the command lines of its processes. `up` starts them, and `render` prints them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from atomlike.deploy import dynamo, tiers
from atomlike.deploy.options import flag_args
from atomlike.deploy.recipe import Recipe, RoleName

LOOPBACK = "127.0.0.1"
ALL_INTERFACES = "0.0.0.0"
LAST_LINES = 20  # how much of its log is shown when a process stops the deployment
_USUAL_PORT = 8000
_ROUTER_FLAGS = {"prefill": "--prefill", "decode": "--decode", "unified": "--worker"}


@dataclass(frozen=True)
class ProcessSpec:
    name: str
    role: RoleName | Literal["router", "store"]
    port: int
    args: Sequence[str]  # the arguments that follow the program
    env: Mapping[str, str]
    nodes: int = 1  # every node runs the same command
    gpus: int = 0  # the total over all its nodes
    module: str = "atomlike"  # the program, as `python -m` takes it
    health_path: str = "/health"  # what answers with 200 once the process is ready

    @property
    def command(self) -> list[str]:
        """The words that start it in a rendered file."""
        program = ["atomlike"] if self.module == "atomlike" else ["python3", "-m", self.module]
        return [*program, *self.args]


def servers(recipe: Recipe, host: str, ports: Iterator[int] | None = None) -> list[ProcessSpec]:
    """Returns one process for each replica, listening on `host`. A lone server takes the clients' port."""
    near = _USUAL_PORT if recipe.uses_dynamo and recipe.port > dynamo.PORT_LIMIT - 5000 else recipe.port
    ports = (ports or _ports_near(near)) if recipe.routed else iter([recipe.port])
    subcommand = "dynamo" if recipe.uses_dynamo else "serve"
    shared = dynamo.variables(recipe, host if host == LOOPBACK else None)
    found = []
    for name, role in recipe.roles.items():
        for replica, port in zip(range(role.replicas), ports, strict=False):
            args = [subcommand, recipe.model.name, "--host", host, "--port", str(port)]
            flags = recipe.flags(name, "*" if host == ALL_INTERFACES else host)
            if flags.get("seed") is not None:  # With one seed, replicas would repeat each other's samples.
                flags["seed"] += replica
            args += flag_args(flags)
            gpus = recipe.replica_ranks(name) if recipe.on_gpu else 0
            env = shared | role.env | role.switches
            found.append(ProcessSpec(f"{name}-{replica}", name, port, args, env, role.nodes, gpus))
    return found


def _ports_near(port: int) -> Iterator[int]:
    """Yields every second port, because a replica uses the port after its own for its rendezvous."""
    return itertools.count(port + 10, 2) if port < 60000 else itertools.count(port - 10, -2)


def router(recipe: Recipe, host: str, urls: Iterable[tuple[ProcessSpec, str]]) -> ProcessSpec:
    if recipe.uses_dynamo:
        own_host = LOOPBACK if all(url.startswith(f"http://{LOOPBACK}:") for _, url in urls) else None
        args, env = dynamo.frontend_args(recipe, host), dynamo.variables(recipe, own_host)
        ready = dynamo.ready_path(recipe)
        return ProcessSpec(
            "router", "router", recipe.port, args, env, module=dynamo.FRONTEND, health_path=ready
        )
    args = ["route", "--host", host, "--port", str(recipe.port)]
    if recipe.router.policy:
        args += ["--policy", recipe.router.policy]
    # Browsers talk to the router, so it allows whatever origins the servers do.
    origins = (origin for name in recipe.roles for origin in recipe.server_config(name).allowed_origins)
    args += flag_args({"allowed_origins": list(dict.fromkeys(origins))})
    for server, url in urls:
        args += [_ROUTER_FLAGS[server.role], url]
    return ProcessSpec("router", "router", recipe.port, args, {})


def store_master(port: int, status_port: int) -> ProcessSpec:
    """Returns a master of Mooncake Store that listens on loopback."""
    args = [f"--rpc_address={LOOPBACK}", f"--rpc_port={port}"]
    args += [f"--metrics_host={LOOPBACK}", f"--metrics_port={status_port}"]
    return ProcessSpec("mooncake-master", "store", status_port, args, {}, module="mooncake.cli")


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
    needs = *tiers.needs(recipe), *dynamo.needs(recipe)
    lines = *quoted, f"This recipe {status} on its hardware.", *usage, *needs
    return [f"# {line}".rstrip() for line in lines]
