"""The API process's side of sleep and of weight updates.

No request may see two versions of the weights. So a command waits until the open requests have ended, and
requests that arrive meanwhile wait until it is done.
"""

import asyncio
import logging
from collections.abc import Collection
from os import PathLike, fspath
from pathlib import Path
from typing import Literal, Protocol

from atomlike import hub
from atomlike.errors import ConfigError, EngineError, RequestError
from atomlike.frontend.staged_tensors import NamedTensors, StagingFolder, check_unicode, stage_tensors
from atomlike.protocol.worker_control import (
    LoadCheckpoint,
    LoadTensors,
    Sleep,
    WakeUp,
    WorkerCommand,
    WorkerState,
)

NewWeights = str | PathLike[str] | NamedTensors
Mode = Literal["wait", "abort"]  # This is what happens to the requests that are open.

_TAGS = ("weights", "kv_cache")
_ASLEEP = "the engine is asleep; wake it up first"

logger = logging.getLogger(__name__)


class Replicas(Protocol):
    def abort_all(self) -> None: ...

    async def wait_until_idle(self) -> None:
        """Return once no request is open."""

    async def control_workers(self, command: WorkerCommand) -> list[WorkerState]:
        """Give the command to every replica. Raises `EngineError` if one has died."""


class WorkerControl:
    def __init__(self, replicas: Replicas) -> None:
        self.is_asleep = False
        self.problem: str | None = None  # This says why the engine has no weights to serve.
        self.pending: set[asyncio.Task[None]] = set()  # New requests must wait for these.
        self.staging = StagingFolder()
        self._replicas = replicas
        self._turn = asyncio.Lock()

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

    async def update_weights(self, weights: NewWeights | LoadTensors, mode: Mode) -> None:
        """The old weights go on serving while the new ones are downloaded or staged."""
        _check_mode(mode)
        command: WorkerCommand
        if isinstance(weights, LoadTensors):
            command = weights
        elif isinstance(weights, str | PathLike):
            command = await asyncio.to_thread(_fetch, fspath(weights))
        else:
            with self.staging.new_file() as path:
                command = await asyncio.to_thread(stage_tensors, weights, path)
        await self._run(command, mode)

    async def _run(self, command: WorkerCommand, mode: Mode) -> None:
        """A command is carried out even if its caller leaves, so that the engine's state is always known."""
        task = asyncio.create_task(self._carry_out(command))
        self.pending.add(task)
        task.add_done_callback(self.pending.remove)
        if mode == "abort":  # This cannot wait for its turn, as an earlier command may wait for the requests.
            self._replicas.abort_all()
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_log_failure)
            raise

    async def _carry_out(self, command: WorkerCommand) -> None:
        async with self._turn:
            await self._replicas.wait_until_idle()
            states = await self._replicas.control_workers(command)
            self._take(states)
            if isinstance(command, LoadTensors):
                self.staging.mark_loaded(Path(command.path))
            self.staging.remove_unused({Path(path) for state in states for path in state.files})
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

    def _take(self, states: list[WorkerState]) -> None:
        self.is_asleep = any(state.is_asleep for state in states)
        cause = next(filter(None, (state.lost_weights for state in states)), None)
        if cause is None and len({state.fingerprint for state in states}) > 1:
            cause = "an update has reached only some of its replicas"
        self.problem = cause and f"the engine cannot serve until its weights are updated, because {cause}"


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.warning("after its caller had left, %s", error)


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
    model = model if revision else str(folder.absolute())
    check_unicode(model)
    return LoadCheckpoint(model, revision)


def _refused(cause: str) -> RequestError:
    return RequestError(None, f"the update has failed, and the old weights remain: {cause}")
