"""Runs one server or router for `up`: copies its log, restarts it when it dies, and stops it."""

import asyncio
import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import aiohttp

from atomlike import envs
from atomlike.deploy.layout import ALL_INTERFACES, LAST_LINES, LOOPBACK, ProcessSpec
from atomlike.deploy.recipe import RestartsSection
from atomlike.errors import EngineError

_STOP_LIMIT_S = 10
_LEFTOVER_GRACE_S = 2  # A server's children notice its death within a second, and remove their files.
_LEFTOVER_LIMIT_S = 60  # A killed process can take this long to give back a GPU's memory.
_POLL_S = 0.1
_PR_SET_PDEATHSIG = 1
# A server gets its arguments, and writes its log, in UTF-8 whatever the locale.
_PYTHON_SETTINGS = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
# A server that inherited these would think that it is one host of a multi-host replica.
_MULTI_HOST_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class HostedProcess:
    """A process with its host. On a Slurm node, `srun` starts it as the job step named `step`."""

    process: ProcessSpec
    host: str
    srun: Sequence[str] = ()
    step: str = ""

    @property
    def url(self) -> str:
        host = {ALL_INTERFACES: LOOPBACK, "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.process.port}"


class Supervisor:
    """Keeps one process running. `healthy` is set once it has first answered its health check."""

    def __init__(
        self,
        hosted: HostedProcess,
        restarts: RestartsSection,
        shared_env: Mapping[str, str | None],  # None withholds a variable
        log: Callable[[str], None],
    ) -> None:
        self.healthy = asyncio.Event()
        self._hosted, self._restarts, self._shared_env, self._log = hosted, restarts, shared_env, log
        self._name = hosted.process.name
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)

    async def run(self) -> NoReturn:
        """Raises EngineError when the process has died for good. Cancelling this stops the process."""
        used, policy = 0, self._restarts
        while True:
            status, healthy_s = await self._run_once()
            if healthy_s >= policy.reset_after_s:
                used = 0
            ending = f"{self._name} exited with status {status}"
            # A process that has never been healthy has a wrong setting, which a restart would not mend.
            if used == policy.limit or not self.healthy.is_set():
                ending += f" after {used} restart(s)" if used else ""
                raise EngineError("\n  ".join([f"{ending}; its last lines:", *self._last_lines]))
            used += 1
            self._say("up", f"{ending}; restart {used} of {policy.limit} in {policy.delay_s(used):g} s")
            await asyncio.sleep(policy.delay_s(used))

    async def _run_once(self) -> tuple[int, float]:
        """Returns the exit status, and the seconds for which the process ran after it became healthy."""
        hosted = self._hosted
        withheld = dict.fromkeys(() if hosted.srun else _MULTI_HOST_VARIABLES)
        env = envs.for_child({**withheld, **_PYTHON_SETTINGS, **hosted.process.env, **self._shared_env})
        handle = await asyncio.create_subprocess_exec(
            *map(_utf_8, (*hosted.srun, sys.executable, "-m", hosted.process.module, *hosted.process.args)),
            env={_utf_8(name): _utf_8(value) for name, value in env.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Ctrl-C then reaches only this process, and the session's id finds all of the server's children.
            start_new_session=True,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
        self._say("up", f"{self._name} started with pid {handle.pid} at {hosted.url}")
        assert handle.stdout is not None
        copying = asyncio.create_task(self._copy_log(handle.stdout))
        probing = asyncio.create_task(self._until_healthy())
        try:
            # Process.wait() would also wait for the log's pipe, which a surviving grandchild may hold open.
            while handle.returncode is None:
                await asyncio.sleep(_POLL_S)
            return handle.returncode, (time.monotonic() - probing.result() if probing.done() else 0)
        finally:
            probing.cancel()
            await self._stop(handle)
            await asyncio.wait([copying], timeout=1)
            copying.cancel()

    async def _stop(self, handle: asyncio.subprocess.Process) -> None:
        """Lets the process drain if it still runs, and then ends everything that it started."""
        try:
            if handle.returncode is None:
                if not (self._hosted.srun and await _terminate_step(self._hosted.step)):
                    for number in signal.SIGTERM, signal.SIGCONT:
                        _signal([handle.pid], number)  # terminate() would race with asyncio to reap it.
                await _wait_for(lambda: handle.returncode is not None, _STOP_LIMIT_S)
            if handle.returncode is None and self._hosted.srun:
                _signal([handle.pid], signal.SIGTERM)  # srun then kills its tasks on the other nodes.
            await _wait_for(lambda: not _session(handle.pid), _LEFTOVER_GRACE_S)
        finally:
            _kill_session(handle.pid)
        await _wait_for(lambda: not _kill_session(handle.pid), _LEFTOVER_LIMIT_S)

    async def _until_healthy(self) -> float:
        """Returns the time at which the health check first succeeded."""
        async with aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=5), raise_for_status=True
        ) as session:
            while True:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async with session.get(self._hosted.url + self._hosted.process.health_path):
                        break
                await asyncio.sleep(_POLL_S)
        self._say("up", f"{self._name} is healthy")
        self.healthy.set()
        return time.monotonic()

    async def _copy_log(self, output: asyncio.StreamReader) -> None:
        self._last_lines.clear()
        partial = b""
        while (received := await output.read(1 << 16)) or partial:
            *lines, partial = (partial + (received or b"\n")).replace(b"\r", b"\n").split(b"\n")
            for line in filter(None, lines):
                self._last_lines.append(line.decode(errors="replace"))
                self._say(self._name, self._last_lines[-1])

    def _say(self, source: str, line: str) -> None:
        with contextlib.suppress(OSError):  # A log that cannot be written must not stop the servers.
            self._log(f"[{source}] {line}")


def _utf_8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


async def _terminate_step(name: str) -> bool:
    """Sends SIGTERM to the tasks of this job's step, and returns whether there is such a step.

    Signalling srun would not let them drain, because it answers SIGTERM by killing its tasks.
    """

    async def output_of(*command: str) -> str:
        run = functools.partial(subprocess.run, capture_output=True, text=True, timeout=_STOP_LIMIT_S)
        return (await asyncio.to_thread(run, command)).stdout

    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        job = envs.foreign("SLURM_JOB_ID")
        listed = await output_of("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i %j")
        if steps := [line.split()[0] for line in listed.splitlines() if line.endswith(f" {name}")]:
            await output_of("scancel", "--signal=TERM", *steps)
            return True
    return False


async def _wait_for(condition: Callable[[], bool], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_S)


def _session(leader: int) -> list[int]:
    """Returns a session's live processes. A process group would miss the engine, which has its own."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
            state, session, threads = fields[0], int(fields[3]), int(fields[17])
            if session == leader and (state != b"Z" or threads > 1):
                found.append(int(path.name))
    return found


def _kill_session(leader: int) -> bool:
    """Returns whether there was anything left to kill."""
    members = _session(leader)
    _signal([-leader, *members], signal.SIGKILL)
    return bool(members)


def _signal(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
