"""Starts a recipe's processes, waits until they are healthy, and stops them all."""

import asyncio
import contextlib
import dataclasses
import random
import secrets
import signal
import site
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from atomlike import envs
from atomlike.config import pin_revisions
from atomlike.deploy import dynamo, layout, tiers
from atomlike.deploy.hardware import cards_here
from atomlike.deploy.layout import LOOPBACK
from atomlike.deploy.recipe import Recipe
from atomlike.deploy.rehearsal import rehearsal, withheld_variables
from atomlike.deploy.supervisor import HostedProcess, Supervisor
from atomlike.errors import ConfigError, EngineError
from atomlike.server.http.sockets import hold_spare_port, reserve

T = TypeVar("T")
_DEATH_S = 10


def missing_hardware(recipe: Recipe) -> str | None:
    """Returns the reason that the recipe cannot run from this machine, or None if it can."""
    if not recipe.on_gpu or _slurm_hosts(recipe):
        return None
    found = cards_here(recipe.hardware.device)
    if found >= recipe.ranks():
        return None
    cluster = f", or a Slurm allocation of {recipe.nodes} nodes" if recipe.nodes > 1 else ""
    return f"needs {recipe.ranks()} {recipe.hardware.device.upper()} GPUs{cluster}; this machine has {found}"


def _slurm_hosts(recipe: Recipe) -> list[str]:
    """Returns the hosts of the current Slurm job, if it has enough for a recipe that can span hosts.

    With several hosts, servers that fit on one count too, because this process may be on a login node.
    """
    nodelist = envs.foreign("SLURM_JOB_NODELIST")
    if nodelist is None or recipe.needs_one_host:
        return []
    hosts = subprocess.check_output(["scontrol", "show", "hostnames", nodelist], text=True).split()
    return hosts if len(hosts) >= max(2, recipe.nodes) else []


def _secret_values(recipe: Recipe, *, required: bool) -> dict[str, str]:
    values = {}
    for name, secret in recipe.secrets.items():
        if value := envs.foreign(secret.variable or name):
            values[name] = value
        elif name == envs.PD_SECRET.name:  # Only the processes started here need it, so any value works.
            values[name] = secrets.token_urlsafe()
        elif required:
            raise ConfigError(f"set {secret.variable or name}, which the recipe names under `secrets`")
    return values


def _at_one_commit(recipe: Recipe) -> Recipe:
    """Pins the models, so that all servers load the same files, even one that restarts days later.

    If the servers have a hub, a cache or a token that this process lacks, it leaves the choice to them.
    """
    if any(variable.startswith("HF_") for role in recipe.roles.values() for variable in role.env):
        return recipe
    draft_commits: dict[tuple[str | None, str | None], str | None] = {}
    with contextlib.suppress(ConfigError):
        for name, role in recipe.roles.items():
            config = recipe.engine_config(name)
            # Prefill's draft cache is of use to decode only if both have the same drafter.
            drafter = config.draft_model, config.draft_revision
            pinned = pin_revisions(replace(config, draft_revision=draft_commits.get(drafter, drafter[1])))
            draft_commits[drafter] = pinned.draft_revision
            flags = role.flags | {
                key: getattr(pinned, key) for key in ("draft_revision", "tokenizer_revision")
            }
            roles = recipe.roles | {name: replace(role, flags=flags)}
            recipe = replace(recipe, model=replace(recipe.model, revision=pinned.revision), roles=roles)
    return recipe


def spare_ports(stack: contextlib.AsyncExitStack) -> Iterator[int]:
    """Yields free ports, and holds each one for its server until `stack` closes."""
    while True:
        yield stack.enter_context(hold_spare_port(LOOPBACK)).getsockname()[1]


def _spare_low_ports(stack: contextlib.AsyncExitStack) -> Iterator[int]:
    """The same for Dynamo's workers, which cannot take the ports that the kernel chooses."""
    for port in random.sample(range(10_000, dynamo.PORT_LIMIT), 10_000):
        held = socket.socket()
        try:
            held.bind((LOOPBACK, port))
        except OSError:
            held.close()
            continue
        # Its server may now bind it too, but another deployment's search still fails there.
        stack.enter_context(held).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield port


def _assign_hosts(recipe: Recipe, host: str, ports: Iterator[int], hosts: list[str]) -> list[HostedProcess]:
    """Spreads the processes over `hosts`, or else keeps them here. The one that clients use comes last."""
    if not hosts:
        visible = envs.foreign("HIP_VISIBLE_DEVICES")
        *internal, entry_point = layout.on_one_machine(
            recipe, host, ports, visible.split(",") if visible else ()
        )
        return [*(HostedProcess(process, LOOPBACK) for process in internal), HostedProcess(entry_point, host)]
    hosted = []
    for server, own in layout.on_hosts(recipe, hosts):
        step = f"{server.name}@{recipe.port}"  # Deployments in one job have different ports.
        hosted.append(
            HostedProcess(server, own[0], layout.srun_args(recipe, server, ",".join(own), step), step)
        )
    if recipe.routed:
        hosted.append(HostedProcess(layout.router(recipe, host, [(p.process, p.url) for p in hosted]), host))
    return hosted


def _with_home(frontend: HostedProcess, folder: str) -> HostedProcess:
    """Dynamo's frontend copies each model's tokenizer under HOME. It must still find the user's packages."""
    env = {**frontend.process.env, "HOME": folder, "PYTHONUSERBASE": site.getuserbase()}
    return dataclasses.replace(frontend, process=dataclasses.replace(frontend.process, env=env))


class Deployment:
    """A recipe's running processes. Clients use `url`, and `decoders` has the servers that decode."""

    def __init__(
        self,
        recipe: Recipe,
        hosted: list[HostedProcess],
        shared_env: Mapping[str, str | None],
        log: Callable[[str], None],
    ) -> None:
        self.recipe, self.hosted, self.url = recipe, hosted, hosted[-1].url
        self.servers = [p.url for p in hosted if p.process.role in recipe.roles]
        self.decoders = [p.url for p in hosted if p.process.role in ("decode", "unified")]
        self.api_key: str | None = shared_env.get(envs.API_KEY.name) or envs.API_KEY.get()
        self._shared_env, self._log = shared_env, log
        self._supervising: list[asyncio.Task[NoReturn]] = []

    async def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """Returns the result of `work`, or raises EngineError as soon as any process has died for good."""
        working = asyncio.create_task(work)
        tasks: list[asyncio.Task[Any]] = [*self._supervising, working]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if working.done() and isinstance(working.exception(), EngineError):
                # If a process has died, that is the cause to report, but its supervisor cleans up first.
                await asyncio.wait(self._supervising, timeout=_DEATH_S, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task.done()).result()
        finally:
            working.cancel()
            await asyncio.gather(working, return_exceptions=True)

    async def _start(self, group: Sequence[HostedProcess]) -> None:
        supervisors = [Supervisor(each, self.recipe.restarts, self._shared_env, self._log) for each in group]
        self._supervising += [asyncio.create_task(supervisor.run()) for supervisor in supervisors]
        for supervisor in supervisors:
            await self.watch(supervisor.healthy.wait())

    async def _stop(self) -> None:
        for task in self._supervising:
            task.cancel()
        await asyncio.gather(*self._supervising, return_exceptions=True)


@contextlib.asynccontextmanager
async def launch(
    recipe: Recipe, log: Callable[[str], None], host: str = LOOPBACK, *, rehearse: bool = False
) -> AsyncIterator[Deployment]:
    """Runs `recipe` on this machine or, inside a large enough Slurm job, on the job's nodes."""
    shared_env: dict[str, str | None] = {**_secret_values(recipe, required=not rehearse)}
    # Fail now if the port is taken, or another server's /health would be mistaken for ours.
    reserve(host, recipe.port).close()
    if recipe.uses_dynamo:
        dynamo.check_installed()
    async with contextlib.AsyncExitStack() as stack:
        ports, hosted = (_spare_low_ports if recipe.uses_dynamo else spare_ports)(stack), []
        if rehearse:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="atomlike-rehearsal-"))
            store_port = next(ports)
            recipe = rehearsal(recipe, Path(folder), store_port)
            shared_env |= withheld_variables()
            if tiers.masters(recipe):
                hosted.append(HostedProcess(layout.store_master(store_port, next(ports)), LOOPBACK))
        else:
            recipe = await asyncio.to_thread(_at_one_commit, recipe)
        hosted += _assign_hosts(recipe, host, ports, [] if rehearse else _slurm_hosts(recipe))
        if rehearse and recipe.uses_dynamo:
            hosted[-1] = _with_home(hosted[-1], folder)
        if recipe.discovers_by_folder:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="atomlike-discovery-"))
            shared_env[dynamo.FOLDER_VARIABLE] = folder
        deployment = Deployment(recipe, hosted, shared_env, log)
        stack.push_async_callback(deployment._stop)
        # The router starts last, so the clients' port is never healthy before the servers are.
        for roles in ["store"], recipe.roles, ["router"]:
            await deployment._start([p for p in hosted if p.process.role in roles])
        yield deployment


def run_until_signal(work: Coroutine[Any, Any, T]) -> T | None:
    """Runs `work`. Ctrl-C, SIGTERM or SIGHUP cancels it, so that it can clean up, and gives None."""

    async def main() -> T | None:
        task = asyncio.create_task(work)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    return asyncio.run(main())
