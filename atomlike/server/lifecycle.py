"""Starts a server, serves until a signal or the engine's death, and then drains and stops it."""

import asyncio
import contextlib
import gc
import json
import logging
import shlex
import signal
import socket
from typing import TYPE_CHECKING, Any

from atomlike.config import EngineConfig
from atomlike.errors import EngineError
from atomlike.frontend.serving_llm import ServingLLM
from atomlike.log import announce
from atomlike.server import allocator
from atomlike.server.http import sockets
from atomlike.server.http.auth import Keys
from atomlike.server.http.process import first_of, raise_open_files_limit, stop_signals
from atomlike.server.settings import ServerConfig

if TYPE_CHECKING:
    from atomlike.server.app import ServerApp

_FINAL_EVENT_SECONDS = 1  # Streams get this long to tell their clients that the engine has stopped.

logger = logging.getLogger(__name__)


async def serve(config: EngineConfig, settings: ServerConfig, keys: Keys, sock: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. If the engine dies, raise `EngineError`."""
    signals = stop_signals()
    raise_open_files_limit()
    llm = ServingLLM(config, settings.tool_call_parser, settings.reasoning_parser, while_loading=_import_app)
    async with contextlib.AsyncExitStack() as stack:
        _, early_signal = await first_of(stack.enter_async_context(llm), signals.get())
        if early_signal is None:
            await _run(llm, settings, keys, sock, signals)


def _import_app() -> None:
    """FastAPI and uvicorn are slow to import, so that is done while the engine loads and not before."""
    import atomlike.server.app
    import atomlike.server.http.listener  # noqa: F401


async def _run(
    llm: ServingLLM, settings: ServerConfig, keys: Keys, sock: socket.socket, signals: asyncio.Queue[int]
) -> None:
    from atomlike.server.app import ServerApp
    from atomlike.server.http.listener import listening

    with contextlib.closing(ServerApp(llm, settings, keys)) as app:
        gc.freeze()  # A full collection then need not visit everything that was imported.
        gc.set_threshold(20_000)  # Reference counting frees a step's deltas before they reach this number.
        allocator.keep_some_freed_memory()
        async with listening(app, sock):
            _announce_address(sockets.url_of(sock), app.model, llm, bool(keys))
            try:
                cause, number = await first_of(llm.wait_dead(), signals.get())
                app.draining = True
                if number is None:
                    raise EngineError(f"the engine has stopped: {cause}")
                seconds = settings.drain_timeout if number == signal.SIGTERM else 0
                logger.info("shutting down; running work has %g s to finish", seconds)
                await first_of(_drain(app, llm, seconds), signals.get())  # A second signal ends the drain.
            finally:
                await first_of(app.wait_until_idle(), asyncio.sleep(_FINAL_EVENT_SECONDS))


async def _drain(app: "ServerApp", llm: ServingLLM, seconds: float) -> None:
    """Wait for the HTTP requests, and then for the KV that the engine holds for other servers.

    The engine must come second, because it would refuse requests that are still being tokenized.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    await first_of(app.wait_until_idle(), asyncio.sleep(seconds))
    await llm.drain(max(0.0, deadline - loop.time()))


def _announce_address(url: str, model: str, llm: ServingLLM, needs_key: bool) -> None:
    """Print the address, and a curl command that works for this model."""
    prompt = "Once upon a time" if llm.bundle.tokenizer else [1, 2, 3]
    body: dict[str, Any]
    if not llm.info.has_lm_head:
        path, body = "/v1/embeddings", {"input": prompt}
    elif llm.bundle.template:
        path = "/v1/chat/completions"
        body = {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}
    else:
        path, body = "/v1/completions", {"prompt": prompt, "max_tokens": 64}
    key = ' -H "Authorization: Bearer $ATOMLIKE_API_KEY"' if needs_key else ""
    data = shlex.quote(json.dumps(body))
    curl = f"curl {url}{path}{key} -H 'Content-Type: application/json' -d {data}"
    announce(f"Serving {model} at {url}. Try:\n  {curl}")
