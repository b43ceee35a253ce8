"""Renders a recipe as a Bash script, either for Slurm or to run by hand on each host."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from atomlike import envs
from atomlike.deploy import layout, tiers
from atomlike.deploy.layout import ALL_INTERFACES, LOOPBACK, ProcessSpec
from atomlike.deploy.recipe import Recipe
from atomlike.deploy.script_supervisor import supervisor_lines
from atomlike.deploy.tiers import GIB
from atomlike.errors import ConfigError

_WIDTH = 100
_LITERAL_ON_PURPOSE = "# shellcheck disable=SC1003,SC1112,SC2016,SC2088  # quoted values are meant literally"
_UNTIL_ONE_ENDS = ["", "# When one process has ended for good, the others are stopped.", "wait -n"]
_TAKE_GPUS = """\
# Servers that start together take the visible GPUs in turn. A part that starts alone sees them all.
IFS=, read -ra free_gpus <<< "${{HIP_VISIBLE_DEVICES:-{all_gpus}}}"
own_gpus=()
take_gpus() {{
  local IFS=,
  own_gpus=("HIP_VISIBLE_DEVICES=${{free_gpus[*]:0:$1}}")
  free_gpus=("${{free_gpus[@]:$1}}")
}}"""


class _Expanded(str):
    """A generated argument whose shell variables must expand. Every other one is quoted as literal text."""


def _quote(word: str) -> str:
    return f'"{word}"' if isinstance(word, _Expanded) else shlex.quote(word)


def _supervised(name: str, process: ProcessSpec, host: str, launcher: Sequence[str] = ()) -> str:
    """Returns the command that keeps `process` running in the background. It will listen at `host`."""
    lines = [f"supervise {name} {_quote(host)} {process.port}"]
    assignments = [f"{variable}={_quote(value)}" for variable, value in process.env.items()]
    for words in assignments, map(_quote, launcher), map(_quote, process.command):
        # Each of the three starts a line, and a long line is broken before an assignment or a flag.
        pieces: list[str] = []
        for word in words:
            if not pieces or word.startswith("--") or word in assignments:
                pieces.append(word)
            else:
                pieces[-1] += " " + word
        for index, piece in enumerate(pieces):
            if index == 0 or len(lines[-1]) + len(piece) >= _WIDTH:
                lines.append(f"  {piece}")
            else:
                lines[-1] += " " + piece
    return " \\\n".join(lines) + " &"


def _opening(recipe: Recipe) -> list[str]:
    lines = [_LITERAL_ON_PURPOSE, "set -euo pipefail"]
    for name, secret in recipe.secrets.items():
        lines.append(f'export {name}="${{{secret.variable or name}:?set it before starting}}"')
    return lines


def _all_on_this_host(recipe: Recipe, host: str, escape: Callable[[str], str] = str) -> list[str]:
    lines = supervisor_lines(recipe)
    for process in layout.on_one_machine(recipe, host):
        lines += ["", escape(_supervised(process.name, process, LOOPBACK))]
    return lines + _UNTIL_ONE_ENDS


def one_machine_body(recipe: Recipe, host: str, escape: Callable[[str], str]) -> str:
    """Returns commands that run everything on one host. The secrets must already be in the environment.

    `escape` is applied to the lines that hold the recipe's own text.
    """
    return "\n".join(["set -euo pipefail", *_all_on_this_host(recipe, host, escape)]) + "\n"


def render_shell(recipe: Recipe) -> str:
    if recipe.needs_one_host:
        usage = [f"Run this with bash. Clients use http://{LOOPBACK}:{recipe.port}."]
        body = _all_on_this_host(recipe, LOOPBACK)
    else:
        usage, body = _parts_by_host(recipe)
    return "\n".join(["#!/bin/bash", *layout.heading(recipe, *usage), *_opening(recipe), *body]) + "\n"


def _parts_by_host(recipe: Recipe) -> tuple[list[str], list[str]]:
    """Returns the usage lines and the body of a script whose arguments select one host's parts."""

    def variable(server: ProcessSpec) -> str:
        return server.name.upper().replace("-", "_") + "_HOST"

    def address(server: ProcessSpec) -> str:
        return _Expanded(f"${{{variable(server)}:?set it to the address of {server.name}}}")

    servers = layout.servers(recipe, ALL_INTERFACES)
    parts: dict[str, str] = {}
    parts_of_host: list[list[str]] = [[] for _ in range(recipe.nodes)]
    for server, placement in zip(servers, recipe.placements, strict=True):
        for rank, node in enumerate(placement.nodes):
            env: dict[str, str] = {} if rank else {envs.HOST_IP.name: address(server)}
            env |= layout.rendezvous(server, address(server))
            env |= {"RANK": str(rank), "WORLD_SIZE": str(server.nodes)} if server.nodes > 1 else {}
            name = f"{server.name}.{rank}" if rank else server.name
            own_gpus = [_Expanded("${own_gpus[@]}")] if placement.cards else []
            parts[name] = _supervised(
                name, replace(server, env={**env, **server.env}), address(server), own_gpus
            )
            if own_gpus:
                parts[name] = f"(($# == 1)) || take_gpus {server.gpus}\n  {parts[name]}"
            parts_of_host[node].append(name)
    if recipe.routed:
        urls = [(server, _Expanded(f"http://{address(server)}:{server.port}")) for server in servers]
        parts["router"] = _supervised("router", layout.router(recipe, ALL_INTERFACES, urls), LOOPBACK)
        parts_of_host[0].append("router")

    usage = [
        f"On every host, export {', '.join(map(variable, servers))}. Then run one of these on each:",
        *(f"  bash THIS_FILE {' '.join(names)}" for names in parts_of_host),
        f"Clients use port {recipe.port} of {'the router' if recipe.routed else servers[0].name}.",
    ]
    body = supervisor_lines(recipe)
    if any(placement.cards for placement in recipe.placements):
        body += ["", _TAKE_GPUS.format(all_gpus=",".join(map(str, range(recipe.hardware.devices_per_node))))]
    if recipe.nodes == 1:
        usage.append("With no argument, it runs every part on this host, and needs no variable.")
        here = " ".join(f"{variable(server)}={LOOPBACK}" for server in servers)
        body += ["", "if (($# == 0)); then", f"  {here}", f"  set -- {' '.join(parts)}", "fi"]
    body += ["", 'for part in "${@:-}"; do', "case $part in"]
    for name, command in parts.items():
        body += [f"{name})", "  " + command, "  ;;"]
    body += ["*)", f'  echo "usage: $0 {"|".join(parts)} ..." >&2', "  exit 2", "  ;;", "esac", "done"]
    return usage, body + _UNTIL_ONE_ENDS


def _check_slurm_memory(recipe: Recipe) -> None:
    """Slurm would kill a server once its tiers had filled, which may be hours later."""
    size = re.fullmatch(r"([1-9]\d*)([KMGT]?)B?", (recipe.slurm.memory or "").upper())
    needed = max(node.memory for node in tiers.by_node(recipe))
    if size and int(size[1]) * 1024 ** (1 + "KMGT".index(size[2] or "M")) <= needed:
        raise ConfigError(
            f"slurm.memory is {recipe.slurm.memory}, but a node's KV tiers alone take {needed / GIB:g} GiB"
        )


def render_slurm(recipe: Recipe) -> str:
    _check_slurm_memory(recipe)
    directives = {
        "job-name": recipe.name,
        "nodes": recipe.nodes,
        "gpus-per-node": recipe.hardware.devices_per_node if recipe.on_gpu else None,
        "mem": recipe.slurm.memory,
        "partition": recipe.slurm.partition,
        "account": recipe.slurm.account,
        "time": recipe.slurm.time_limit,
    }
    usage = f"Submit this with sbatch. Clients use port {recipe.port} of the job's first node."
    lines = ["#!/bin/bash", *(f"#SBATCH --{key}={value}" for key, value in directives.items() if value)]
    lines += ["#SBATCH --exclusive", *layout.heading(recipe, usage), *_opening(recipe)]
    lines += [
        'ulimit -Sl "$(ulimit -Hl)" # RDMA locks memory, and srun hands this soft limit on to its tasks.',
        'mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")',
        *supervisor_lines(recipe, slurm=True),
    ]
    hosts = [_Expanded(f"${{hosts[{node}]}}") for node in range(recipe.nodes)]
    placed: list[tuple[ProcessSpec, Sequence[str]]]
    if recipe.nodes == 1:
        placed = [(process, hosts) for process in layout.on_one_machine(recipe, ALL_INTERFACES)]
    else:
        placed = layout.on_hosts(recipe, hosts)
        if recipe.routed:
            urls = [(server, _Expanded(f"http://{own[0]}:{server.port}")) for server, own in placed]
            placed.append((layout.router(recipe, ALL_INTERFACES, urls), hosts[:1]))
    for process, own in placed:
        srun = layout.srun_args(recipe, process, _Expanded(",".join(own)), process.name)
        host = LOOPBACK if recipe.nodes == 1 else own[0]
        lines += ["", _supervised(process.name, process, host, srun)]
    return "\n".join(lines + _UNTIL_ONE_ENDS) + "\n"
