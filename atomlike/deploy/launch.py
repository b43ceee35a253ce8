"""Starts a recipe's processes, waits until they are healthy, and stops them all."""

import asyncio
import contextlib
import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from atomlike import envs
from atomlike.deploy import layout
from atomlike.deploy.hardware import cards_here
from atomlike.deploy.layout import ALL_INTERFACES, LOOPBACK, ProcessSpec
from atomlike.deploy.recipe import Recipe
from atomlike.deploy.rehearsal import rehearsal
from atomlike.errors import ConfigError, EngineError
from atomlike.server.http.sockets import reserve

T = TypeVar("T")
_STOP_LIMIT_S = 10
_HEALTH_POLL_S = 0.1
_PR_SET_PDEATHSIG = 1
# A server that inherited these would think that it is one host of a multi-host replica.
_MULTI_HOST_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class HostedProcess:
    """A process with its host. `launcher` is the command, such as srun, that starts it on that host."""

    process: ProcessSpec
    host: str
    launcher: Sequence[str] = ()

    @property
    def url(self) -> str:
        host = {ALL_INTERFACES: LOOPBACK, "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.process.port}"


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
    """Returns the hosts of the current Slurm job, if the recipe needs several and the job has enough."""
    nodelist = envs.foreign("SLURM_JOB_NODELIST")
    if nodelist is None or recipe.nodes == 1:
        return []
    hosts = subprocess.check_output(["scontrol", "show", "hostnames", nodelist], text=True).split()
    return hosts if len(hosts) >= recipe.nodes else []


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


def spare_ports(stack: contextlib.AsyncExitStack) -> Iterator[int]:
    """Yields free ports, and keeps each one bound but not listening until `stack` closes.

    The kernel then picks the port for nobody else, but a server can still bind it by number.
    """
    while True:
        held = stack.enter_context(socket.socket())
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((LOOPBACK, 0))
        yield held.getsockname()[1]


def _assign_hosts(recipe: Recipe, host: str, ports: Iterator[int], hosts: list[str]) -> list[HostedProcess]:
    """Spreads the processes over `hosts`, or else keeps them here. The one that clients use comes last."""
    if not hosts:
        visible = envs.foreign("HIP_VISIBLE_DEVICES")
        *internal, entry_point = layout.on_one_machine(
            recipe, host, ports, visible.split(",") if visible else ()
        )
        return [*(HostedProcess(process, LOOPBACK) for process in internal), HostedProcess(entry_point, host)]
    servers = layout.servers(recipe, ALL_INTERFACES)
    hosted = []
    for server, nodes in zip(servers, layout.node_ranges(servers), strict=True):
        own = hosts[nodes.start : nodes.stop]
        rendezvous_env = [f"{name}={value}" for name, value in layout.rendezvous(server, own[0]).items()]
        srun = layout.srun_args(recipe, server.nodes, ",".join(own))
        hosted.append(HostedProcess(server, own[0], [*srun, "env", *rendezvous_env]))
    if recipe.routed:
        hosted.append(HostedProcess(layout.router(recipe, host, [(p.process, p.url) for p in hosted]), host))
    return hosted


class _RunningProcess:
    """A server or router that has been started. Its output is copied to `log`, with its name in front."""

    def __init__(
        self, hosted: HostedProcess, handle: asyncio.subprocess.Process, log: Callable[[str], None]
    ) -> None:
        self.hosted, self._handle = hosted, handle
        self._last_lines: deque[str] = deque(maxlen=1)
        self._copying = asyncio.create_task(self._copy_log(log))

    async def _copy_log(self, log: Callable[[str], None]) -> None:
        assert self._handle.stdout is not None
        partial = b""
        while received := await self._handle.stdout.read(1 << 16):
            *lines, partial = (partial + received).replace(b"\r", b"\n").split(b"\n")
            for line in filter(None, lines):
                self._last_lines.append(line.decode(errors="replace"))
                with contextlib.suppress(OSError):  # Keep reading, or the child would hang on a full pipe.
                    log(f"[{self.hosted.process.name}] {self._last_lines[-1]}")

    async def ended(self) -> EngineError:
        """Waits for the process to exit, and returns the error that reports it."""
        await self._exit()
        await asyncio.wait([self._copying], timeout=1)
        name, status = self.hosted.process.name, self._handle.returncode
        return EngineError(f"{name} exited with status {status}; its last line: {''.join(self._last_lines)}")

    async def _exit(self) -> None:
        # Process.wait() would also wait for the log's pipe, which a surviving grandchild may hold open.
        while self._handle.returncode is None:
            await asyncio.sleep(_HEALTH_POLL_S)

    async def stop(self) -> None:
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                if self._handle.returncode is None:  # terminate() would race with asyncio to reap it.
                    os.kill(self._handle.pid, signal.SIGTERM)
                await asyncio.wait_for(self._exit(), _STOP_LIMIT_S)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._handle.pid, signal.SIGKILL)
        await self.ended()


class Deployment:
    """A recipe's running processes. Clients use `url`, and `decoders` has the servers that decode."""

    def __init__(
        self,
        recipe: Recipe,
        hosted: list[HostedProcess],
        secret_env: Mapping[str, str],
        log: Callable[[str], None],
    ) -> None:
        self.recipe, self.hosted, self.url = recipe, hosted, hosted[-1].url
        self.decoders = [p.url for p in hosted if p.process.role in ("decode", "unified")]
        self.api_key: str | None = secret_env.get(envs.API_KEY.name) or envs.API_KEY.get()
        self._secret_env, self._log = secret_env, log
        self._children: list[_RunningProcess] = []

    async def watch(self, work: Coroutine[Any, Any, T]) -> T:
        """Returns the result of `work`, or raises EngineError as soon as any process ends."""
        working = asyncio.create_task(work)
        endings = [asyncio.create_task(child.ended()) for child in self._children]
        tasks: list[asyncio.Task[Any]] = [working, *endings]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for ending in endings:
                if ending.done():
                    raise ending.result()
            return working.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _start(self, group: Sequence[HostedProcess]) -> None:
        for hosted in group:
            env = dict.fromkeys(() if hosted.launcher else _MULTI_HOST_VARIABLES) | {"PYTHONUNBUFFERED": "1"}
            handle = await asyncio.create_subprocess_exec(
                *hosted.launcher,
                *(sys.executable, "-m", "atomlike", *hosted.process.args),
                env=envs.for_child({**env, **hosted.process.env, **self._secret_env}),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C then reaches only this process, which stops the others.
                preexec_fn=_end_with_parent if sys.platform == "linux" else None,
            )
            self._children.append(_RunningProcess(hosted, handle, self._log))
        await self.watch(_until_healthy([hosted.url for hosted in group]))

    async def _stop(self) -> None:
        await asyncio.gather(*(child.stop() for child in self._children))


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


async def _until_healthy(urls: Sequence[str]) -> None:
    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=5), raise_for_status=True
    ) as session:
        for url in urls:
            while True:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(url + "/health"):
                        break
                await asyncio.sleep(_HEALTH_POLL_S)


@contextlib.asynccontextmanager
async def launch(
    recipe: Recipe, log: Callable[[str], None], host: str = LOOPBACK, *, rehearse: bool = False
) -> AsyncIterator[Deployment]:
    """Runs `recipe` on this machine or, inside a large enough Slurm job, on the job's nodes."""
    secret_env = _secret_values(recipe, required=not rehearse)
    # Fail now if the port is taken, or another server's /health would be mistaken for ours.
    reserve(host, recipe.port).close()
    async with contextlib.AsyncExitStack() as stack:
        if rehearse:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="atomlike-rehearsal-"))
            recipe = rehearsal(recipe, Path(folder))
        hosted = _assign_hosts(recipe, host, spare_ports(stack), [] if rehearse else _slurm_hosts(recipe))
        deployment = Deployment(recipe, hosted, secret_env, log)
        stack.push_async_callback(deployment._stop)
        # The router starts last, so the clients' port is never healthy before the servers are.
        await deployment._start([p for p in hosted if p.process.role != "router"])
        await deployment._start([p for p in hosted if p.process.role == "router"])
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
