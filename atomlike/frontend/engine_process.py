"""One replica's engine process, as the API process sees it."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from atomlike import ipc
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError, EngineError
from atomlike.folders import make_folder, remove_folder
from atomlike.frontend.routing import RoutingStats
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import (
    AddRequest,
    EngineArgs,
    EngineCommand,
    EngineCoreOutputs,
    EngineDied,
    EngineMessage,
    EngineReady,
    EngineReply,
)
from atomlike.protocol.metrics import SharedStats

ENGINE_MODULE = "atomlike.engine.main"
_SILENCE_S = 15.0  # the engine writes its heartbeat every second
_EXIT_S = 10.0


class EngineProcess(RoutingStats):
    def __init__(
        self,
        config: EngineConfig,
        index: int,
        on_output: Callable[[EngineCoreOutputs | EngineReply], None],
        on_death: Callable[[str], None],
    ) -> None:
        """Starts the process. The callbacks run on the current event loop."""
        super().__init__()
        self.index = index
        self._on_output = on_output
        self._on_death = on_death
        self._ready: asyncio.Future[EngineReady | EngineDied] = asyncio.get_running_loop().create_future()
        self._exited = asyncio.Event()
        self._reported_death: EngineDied | None = None
        with ipc.starting("the engine"), contextlib.ExitStack() as undo:
            self._directory = make_folder()
            undo.callback(remove_folder, self._directory)
            stats_path = self._directory / "stats"
            # On a full disk this write raises an error, whereas a write to the mapped file would be fatal.
            stats_path.write_bytes(SharedStats().values)
            self.stats = SharedStats(stats_path)
            # The engine leads a process group that holds its ranks too, so that one kill ends them all.
            self._child = ipc.Child[EngineMessage](
                ENGINE_MODULE,
                EngineArgs(config, index, str(stats_path)),
                EngineMessage,
                folder=self._directory,
                own_group=True,
            )
            undo.pop_all()
        self._process = self._child.process
        self._child.subscribe(self._on_message, self._on_exit)

    async def ready(self) -> EngineReady:
        outcome = await self._ready
        if isinstance(outcome, EngineDied):
            raise (ConfigError if outcome.misconfigured else EngineError)(outcome.cause)
        return outcome

    def send(self, command: EngineCommand) -> None:
        """If the command cannot be sent, the engine counts as dead, as it may run a request forever."""
        try:
            self._child.send(command)
        except Exception as error:
            if isinstance(command, AddRequest):  # The engine has not heard of this one, so only it fails.
                raise
            self._report(EngineDied(f"a command could not be sent to the engine process: {error!r}"))

    def problem(self) -> str | None:
        """Why the engine counts as hung, if it does. This only reads shared memory."""
        now, values = time.monotonic(), self.stats.values
        if (silent := now - values[metrics.HEARTBEAT]) > _SILENCE_S:
            return f"the engine process has not run for {silent:.0f} s"
        if (late := now - values[metrics.DEADLINE]) > 0:
            return f"the step loop is making no progress: a step is {late:.0f} s past its deadline"
        return None

    async def close(self) -> None:
        self._child.ask_to_stop()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), _EXIT_S)
        finally:
            self.kill()

    def kill(self) -> None:
        self._child.close()
        self._exited.set()

    def _on_message(self, message: EngineMessage) -> None:
        if isinstance(message, EngineCoreOutputs | EngineReply):
            self._on_output(message)
        elif isinstance(message, EngineDied):
            self._reported_death = message
            self._report(message)
        elif not self._ready.done():
            self._ready.set_result(message)

    def _on_exit(self, error: ipc.ChildExitError) -> None:
        self._exited.set()
        self._report(self._reported_death or EngineDied(f"the engine process {error}"))

    def _report(self, died: EngineDied) -> None:
        if not self._ready.done():
            self._ready.set_result(died)
        self._on_death(died.cause)
