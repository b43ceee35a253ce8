"""One engine process, as the API process sees it."""

import asyncio
import contextlib
import logging
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable

import msgspec

from atomlike import children
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError, EngineError
from atomlike.protocol import metrics
from atomlike.protocol.engine_link import ClientEnd, Launch, board_path
from atomlike.protocol.engine_messages import (
    EngineCommand,
    EngineCoreOutputs,
    EngineDied,
    EngineMessage,
    EngineReady,
    EngineReply,
)
from atomlike.protocol.metrics import SharedStats

ENGINE_MODULE = "atomlike.engine.main"
_SILENCE_S = 15.0  # the pulse comes every second
_EXIT_S = 10.0


class EngineProcess:
    def __init__(
        self,
        config: EngineConfig,
        index: int,
        on_news: Callable[[EngineCoreOutputs | EngineReply], None],
        on_death: Callable[[str], None],
    ) -> None:
        self.load = 0  # unfinished choices
        self._on_news = on_news
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._ready: asyncio.Future[EngineReady | EngineDied] = self._loop.create_future()
        self._exited = asyncio.Event()
        self._last_words: EngineDied | None = None
        self._directory = children.socket_folder()
        self.board = SharedStats(board_path(self._directory))
        self._end = ClientEnd(self._directory, self._receive)
        level = logging.getLogger("atomlike").getEffectiveLevel()
        launch = msgspec.json.encode(Launch(config, index, str(self._directory), level))
        # In a group of its own: Ctrl-C is for the API process, which may want to drain first.
        self._process = children.start(ENGINE_MODULE, launch, own_group=True)
        threading.Thread(target=self._watch, name="engine watcher", daemon=True).start()

    async def ready(self) -> EngineReady:
        outcome = await self._ready
        if isinstance(outcome, EngineDied):
            raise (ConfigError if outcome.misconfigured else EngineError)(outcome.cause)
        return outcome

    def send(self, command: EngineCommand) -> None:
        self.send_encoded(msgspec.msgpack.encode(command))

    def send_encoded(self, message: bytes) -> None:
        self._end.send(message)

    def problem(self) -> str | None:
        now, values = time.monotonic(), self.board.values
        if (silent := now - values[metrics.HEARTBEAT]) > _SILENCE_S:
            return f"the engine process has not run for {silent:.0f} s"
        if (late := now - values[metrics.DEADLINE]) > 0:
            return f"the step loop is making no progress: a step is {late:.0f} s past its deadline"
        return None

    def ask_to_exit(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    async def close(self) -> None:
        self.ask_to_exit()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), _EXIT_S)
        finally:
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._end.close()
            shutil.rmtree(self._directory, ignore_errors=True)

    def _receive(self, news: EngineMessage) -> None:
        if isinstance(news, EngineCoreOutputs | EngineReply):
            self._on_news(news)
        elif isinstance(news, EngineDied):
            self._last_words = news
            self._mourn(news)
        elif not self._ready.done():
            self._ready.set_result(news)

    def _watch(self) -> None:
        code = self._process.wait()
        if code:
            time.sleep(0.1)  # its last words may still be in the socket's thread
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._on_exit, code)

    def _on_exit(self, code: int) -> None:
        self._end.read()
        self._exited.set()
        how = (
            f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )
        self._mourn(self._last_words or EngineDied(f"the engine process {how}"))

    def _mourn(self, died: EngineDied) -> None:
        if not self._ready.done():
            self._ready.set_result(died)
        self._on_death(died.cause)
