"""The API process's side of sleep and of weight updates.

No request may see two versions of the weights. So a command waits until the open requests have ended, and
requests that arrive meanwhile wait until it is done.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection
from os import PathLike, fspath
from pathlib import Path
from typing import Literal

from atomlike import hub
from atomlike.errors import ConfigError, EngineError, RequestError
from atomlike.folders import make_folder, remove_folder
from atomlike.frontend.staged_tensors import NamedTensors, stage_tensors
from atomlike.protocol.worker_control import LoadCheckpoint, Sleep, WakeUp, WorkerCommand, WorkerState

NewWeights = str | PathLike[str] | NamedTensors
Mode = Literal["wait", "abort"]  # This is what happens to the requests that are open.

_TAGS = ("weights", "kv_cache")
_ASLEEP = "the engine is asleep; wake it up first"


class WorkerControl:
    def __init__(
        self,
        end_requests: Callable[[Mode], Awaitable[None]],
        send: Callable[[WorkerCommand], Awaitable[list[WorkerState]]],
    ) -> None:
        """`end_requests` returns once none is open. `send` gives a command to every replica."""
        self.is_asleep = False
        self.problem: str | None = None  # This says why the engine has no weights to serve.
        self.pending: set[asyncio.Task[None]] = set()  # New requests must wait for these.
        self._end_requests, self._send = end_requests, send
        self._turn = asyncio.Lock()
        self._folder: Path | None = None
        self._file_numbers = itertools.count()
        self._staged: set[Path] = set()  # Workers may read these files of earlier updates again.

    @property
    def refusal(self) -> str | None:
        return _ASLEEP if self.is_asleep else self.problem

    async def sleep(self, level: int, mode: Mode) -> None:
        _check_mode(mode)
        if isinstance(level, bool) or level not in (1, 2):
            raise RequestError("level", "must be 1, which keeps the weights, or 2, which discards them")
        await self._run(Sleep(keep_weights=level == 1), mode)

    async def wake_up(self, tags: Collection[str] | None) -> None:
        tags = [tags] if isinstance(tags, str) else tags or _TAGS
        if any(tag not in _TAGS for tag in tags):
            raise RequestError("tags", "may only have 'weights' and 'kv_cache'")
        if self.is_asleep or self.pending:
            await self._run(WakeUp("weights" in tags, "kv_cache" in tags), "wait")

    async def update_weights(self, weights: NewWeights, mode: Mode) -> None:
        """The old weights go on serving while the new ones are downloaded or staged."""
        _check_mode(mode)
        if isinstance(weights, str | PathLike):
            await self._run(await asyncio.to_thread(_fetch, fspath(weights)), mode)
            return
        self._folder = self._folder or make_folder()
        path = self._folder / f"tensors-{next(self._file_numbers)}"
        try:
            command = await asyncio.to_thread(stage_tensors, weights, path)
        except BaseException as error:
            path.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise _refused(f"the tensors could not be written to {path}: {error}") from None
            raise
        await self._run(command, mode, path)

    def close(self) -> None:
        if self._folder:
            remove_folder(self._folder)

    async def _run(self, command: WorkerCommand, mode: Mode, staged: Path | None = None) -> None:
        """A command is carried out even if its caller leaves, so that the engine's state is always known."""
        task = asyncio.create_task(self._carry_out(command, mode, staged))
        self.pending.add(task)
        task.add_done_callback(self.pending.remove)
        await asyncio.shield(task)

    async def _carry_out(self, command: WorkerCommand, mode: Mode, staged: Path | None) -> None:
        async with self._turn:
            await self._end_requests(mode)
            states = await self._send(command)
            self._take(states, staged)
        error = next(filter(None, (state.error for state in states)), None)
        if error is None:
            return
        if isinstance(command, Sleep):
            raise EngineError(f"the engine is asleep, but could not free all its memory: {error}")
        if isinstance(command, WakeUp):
            raise EngineError(
                f"the engine is still asleep, because it could not get its memory back: {error}"
            )
        if self.problem:
            raise EngineError(f"the update has failed: {error}. Now {self.problem}")
        raise _refused(error)

    def _take(self, states: list[WorkerState], staged: Path | None) -> None:
        self.is_asleep = any(state.is_asleep for state in states)
        cause = next(filter(None, (state.lost_weights for state in states)), None)
        if cause is None and len({state.fingerprint for state in states}) > 1:
            cause = "an update has reached only some of its replicas"
        self.problem = cause and f"the engine cannot serve until its weights are updated, because {cause}"
        in_use = {Path(path) for state in states for path in state.files}
        known = self._staged | ({staged} if staged else set())
        for path in known - in_use:
            path.unlink(missing_ok=True)
        self._staged = known & in_use


def _check_mode(mode: str) -> None:
    if mode not in ("wait", "abort"):
        raise RequestError("mode", "must be 'wait' or 'abort'")


def _fetch(model: str) -> LoadCheckpoint:
    try:
        if not model:
            raise ConfigError("the path is empty")
        revision = hub.resolve(model)
        folder = hub.locate(model, revision, weights=True)
    except (OSError, ValueError) as error:
        raise _refused(str(error)) from None
    # The ranks may have another working directory, or be on hosts that need their own download.
    return LoadCheckpoint(model, revision) if revision else LoadCheckpoint(str(folder.absolute()), None)


def _refused(cause: str) -> RequestError:
    return RequestError(None, f"the update has failed, and the old weights remain: {cause}")
