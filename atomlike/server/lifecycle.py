"""A server's life: start, serve, drain, stop."""

import asyncio
import contextlib
import gc
import json
import logging
import resource
import shlex
import signal
import socket
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from atomlike.config import EngineConfig
from atomlike.errors import EngineError
from atomlike.frontend.engine_client import EngineClient
from atomlike.frontend.startup import start_engine
from atomlike.server import allocator
from atomlike.server.http import sockets
from atomlike.server.http.auth import Keys
from atomlike.server.settings import ServerConfig

if TYPE_CHECKING:
    from atomlike.frontend.input_processor import InputProcessor
    from atomlike.server.app import App

_LAST_WORDS_SECONDS = 1  # for streams to tell their clients that the engine has stopped

logger = logging.getLogger(__name__)


async def serve(config: EngineConfig, settings: ServerConfig, keys: Keys, sock: socket.socket) -> None:
    """Returns after SIGTERM or SIGINT. Raises EngineError if the engine dies."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    _allow_many_connections()
    started, _ = await _first_of(
        start_engine(config, lambda: _load_front_end(config, settings)), signals.get()
    )
    if started is None:
        return
    engine, inputs = started
    try:
        await _run(engine, inputs, config, settings, keys, sock, signals)
    finally:
        await engine.close()


def _load_front_end(config: EngineConfig, settings: ServerConfig) -> "InputProcessor":
    """The slow imports are made here, while the engine loads."""
    import atomlike.server.app
    import atomlike.server.http.listener  # noqa: F401
    from atomlike.frontend.input_processor import InputProcessor

    return InputProcessor(config, settings.tool_call_parser, settings.reasoning_parser, inline=True)


async def _run(
    engine: EngineClient,
    inputs: "InputProcessor",
    config: EngineConfig,
    settings: ServerConfig,
    keys: Keys,
    sock: socket.socket,
    signals: asyncio.Queue[int],
) -> None:
    from atomlike.server.app import App
    from atomlike.server.http.listener import Listener

    app = App(engine, inputs, config, settings, keys)
    listener = Listener(app)
    gc.freeze()  # a full collection need not walk everything that was imported
    gc.set_threshold(20_000)  # a step's deltas are freed by their counts before this is reached
    allocator.keep_some_freed_memory()
    sockets.listen(sock)
    listening = asyncio.create_task(listener.serve([sock]))
    _announce(sockets.url_of(sock), app.model, inputs, bool(keys))
    try:
        cause, number = await _first_of(engine.wait_dead(), signals.get())
        app.draining = True
        if number is None:
            raise EngineError(f"the engine has stopped: {cause}")
        seconds = settings.drain_timeout if number == signal.SIGTERM else 0
        logger.info("shutting down; running work has %g s to finish", seconds)
        await _first_of(_drain(app, engine, seconds), signals.get())
    finally:
        await _first_of(app.quiet(), asyncio.sleep(_LAST_WORDS_SECONDS))
        listener.should_exit = True
        await listening
        app.close()


async def _drain(app: "App", engine: EngineClient, seconds: float) -> None:
    """Requests that are still being tokenized get to reach the engine, which then ends its transfers."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    await _first_of(app.quiet(), asyncio.sleep(seconds))
    await engine.drain(max(0.0, deadline - loop.time()))


async def _first_of(*works: Coroutine[Any, Any, Any]) -> list[Any]:
    """Each one's result, or None for those that had to be cancelled when the first ended."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return [None if task.cancelled() else task.result() for task in tasks]


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is fewer than the streams that one engine can carry."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def _announce(url: str, model: str, inputs: "InputProcessor", keyed: bool) -> None:
    body: dict[str, Any] = {"prompt": "Once upon a time" if inputs.tokenizer else [1, 2, 3]}
    path = "/v1/completions"
    if inputs.template:
        path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    key = ' -H "Authorization: Bearer $ATOMLIKE_API_KEY"' if keyed else ""
    data = shlex.quote(json.dumps(body | {"max_tokens": 64}))
    curl = f"curl {url}{path}{key} -H 'Content-Type: application/json' -d {data}"
    print(f"Serving {model} at {url}. Try:\n  {curl}", flush=True)
