"""Renders a recipe as a Bash script, either for Slurm or to run by hand on each host."""

import shlex
from collections.abc import Mapping, Sequence

from atomlike import envs
from atomlike.deploy import layout
from atomlike.deploy.layout import ALL_INTERFACES, LOOPBACK, ProcessSpec
from atomlike.deploy.recipe import Recipe

_WIDTH = 100
_LITERAL_ON_PURPOSE = "# shellcheck disable=SC1003,SC1112,SC2016,SC2088  # quoted values are meant literally"
_STOP_ALL_AT_EXIT = ["trap 'jobs -pr | xargs -r kill || true; wait' EXIT", "trap 'exit 143' INT TERM"]
_UNTIL_ONE_ENDS = ["", "# If one process ends, the others are stopped.", "wait -n"]


class _Expanded(str):
    """A generated argument whose shell variables must expand. Every other one is quoted as literal text."""


def _quote(word: str) -> str:
    return f'"{word}"' if isinstance(word, _Expanded) else shlex.quote(word)


def _command(env: Mapping[str, str], words: Sequence[str], indent: str = "") -> str:
    """Returns the assignments in `env`, then the command. Long lines are broken before a flag."""
    pieces = [f"{name}={_quote(value)}" for name, value in env.items()]
    for index, word in enumerate(words):
        if index == 0 or word.startswith("--") or (word == "atomlike" and pieces[-1] != "exec"):
            pieces.append(_quote(word))
        else:
            pieces[-1] += " " + _quote(word)
    lines = [indent + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) >= _WIDTH or piece.startswith(("atomlike", "exec", "srun")):
            lines.append(f"{indent}  {piece}")
        else:
            lines[-1] += " " + piece
    return " \\\n".join(lines)


def _opening(recipe: Recipe) -> list[str]:
    lines = ["set -euo pipefail"]
    for name, secret in recipe.secrets.items():
        lines.append(f'export {name}="${{{secret.variable or name}:?set it before starting}}"')
    return lines


def _run_together(processes: Sequence[ProcessSpec], launcher: Sequence[str] = ()) -> list[str]:
    if len(processes) == 1:
        return ["", _command(processes[0].env, ["exec", *launcher, "atomlike", *processes[0].args])]
    lines = list(_STOP_ALL_AT_EXIT)
    for process in processes:
        lines += [
            "",
            f"# {process.name}",
            _command(process.env, [*launcher, "atomlike", *process.args]) + " &",
        ]
    return lines + _UNTIL_ONE_ENDS


def one_machine_body(recipe: Recipe, host: str) -> str:
    """Returns commands that run everything on one host. The secrets must already be in the environment."""
    return "\n".join(["set -euo pipefail", *_run_together(layout.on_one_machine(recipe, host))]) + "\n"


def render_shell(recipe: Recipe) -> str:
    if recipe.nodes == 1:
        usage = [f"Run this with bash. Clients use http://{LOOPBACK}:{recipe.port}."]
        body = _run_together(layout.on_one_machine(recipe, LOOPBACK))
    else:
        usage, body = _parts_by_host(recipe)
    lines = ["#!/bin/bash", *layout.heading(recipe, *usage), _LITERAL_ON_PURPOSE, *_opening(recipe), *body]
    return "\n".join(lines) + "\n"


def _parts_by_host(recipe: Recipe) -> tuple[list[str], list[str]]:
    """Returns the usage lines and the body of a script whose argument selects one host's part."""

    def variable(server: ProcessSpec) -> str:
        return server.name.upper().replace("-", "_") + "_HOST"

    def address(server: ProcessSpec) -> str:
        return f"${{{variable(server)}:?set it to the address of {server.name}}}"

    servers = layout.servers(recipe, ALL_INTERFACES)
    parts: dict[str, tuple[Mapping[str, str], ProcessSpec]] = {}
    for server in servers:
        for node in range(server.nodes):
            env: dict[str, str] = {} if node else {envs.HOST_IP.name: _Expanded(address(server))}
            env |= layout.rendezvous(server, _Expanded(address(server)))
            env |= {"RANK": str(node), "WORLD_SIZE": str(server.nodes)} if server.nodes > 1 else {}
            parts[f"{server.name}.{node}" if node else server.name] = {**env, **server.env}, server
    if recipe.routed:
        urls = [(server, _Expanded(f"http://{address(server)}:{server.port}")) for server in servers]
        parts["router"] = {}, layout.router(recipe, ALL_INTERFACES, urls)

    body = ["", 'case "${1:-}" in']
    for name, (variables, process) in parts.items():
        body += [f"{name})", _command(variables, ["exec", "atomlike", *process.args], "  "), "  ;;"]
    body += ["*)", f'  echo "usage: $0 {"|".join(parts)}" >&2', "  exit 2", "  ;;", "esac"]
    usage = [
        f"On every host, export {', '.join(map(variable, servers))}.",
        f"Then run `bash THIS_FILE PART` for each part, a server to a host: {', '.join(parts)}.",
        f"Clients use port {recipe.port} of {'the router' if recipe.routed else servers[0].name}.",
    ]
    return usage, body


def render_slurm(recipe: Recipe) -> str:
    directives = {
        "job-name": recipe.name,
        "nodes": recipe.nodes,
        "gpus-per-node": recipe.hardware.devices_per_node if recipe.on_gpu else None,
        "partition": recipe.slurm.partition,
        "account": recipe.slurm.account,
        "time": recipe.slurm.time_limit,
    }
    usage = f"Submit this with sbatch. Clients use port {recipe.port} of the job's first node."
    lines = ["#!/bin/bash", *(f"#SBATCH --{key}={value}" for key, value in directives.items() if value)]
    lines += ["#SBATCH --exclusive", *layout.heading(recipe, usage), _LITERAL_ON_PURPOSE, *_opening(recipe)]
    if recipe.nodes == 1:
        srun = layout.srun_args(recipe, 1, _Expanded("$SLURM_JOB_NODELIST"))
        return "\n".join(lines + _run_together(layout.on_one_machine(recipe, ALL_INTERFACES), srun)) + "\n"

    lines += ['mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")', *_STOP_ALL_AT_EXIT]
    servers = layout.servers(recipe, ALL_INTERFACES)
    placed = [
        (server, [f"${{hosts[{node}]}}" for node in nodes])
        for server, nodes in zip(servers, layout.node_ranges(servers), strict=True)
    ]
    if recipe.routed:
        urls = [(server, _Expanded(f"http://{hosts[0]}:{server.port}")) for server, hosts in placed]
        placed.append((layout.router(recipe, ALL_INTERFACES, urls), ["${hosts[0]}"]))
    for process, hosts in placed:
        srun = layout.srun_args(recipe, process.nodes, _Expanded(",".join(hosts)))
        env = {**layout.rendezvous(process, _Expanded(hosts[0])), **process.env}
        lines += ["", f"# {process.name}", _command(env, [*srun, "atomlike", *process.args]) + " &"]
    return "\n".join(lines + _UNTIL_ONE_ENDS) + "\n"
