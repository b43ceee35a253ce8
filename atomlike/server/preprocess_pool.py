"""Prepares small requests on the event loop, and large ones in other processes.

Threads would not protect the event loop, because parsing JSON and reading a tokenizer's ids hold the GIL.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from atomlike import ipc
from atomlike.frontend.input_processor import InlineBudgetExceeded, InputProcessor
from atomlike.frontend.tokenizer_bundle import TokenizerBundle
from atomlike.server import preprocess_process, routes
from atomlike.server.prepared import PreparedRequest
from atomlike.server.preprocess_process import (
    BodyChunk,
    Command,
    PrepareBody,
    PreprocessArgs,
    PreprocessResult,
    SplitBody,
)
from atomlike.server.responses_body import ResponsesBody, split_body

INLINE_BYTES = 64 << 10  # A body of this size is parsed and checked in about two milliseconds.
NUM_PROCESSES = 2  # With only one, an enormous prompt would hold up all the merely long ones.
_BYTES_PER_YIELD = 256 << 10  # The event loop gets a turn each time that this much of a body has been sent.


class _PreprocessProcess:
    """The server's handle on one process of the pool, which prepares one request at a time."""

    def __init__(self, args: PreprocessArgs) -> None:
        env = {"TOKENIZERS_PARALLELISM": "false"}
        self._child = ipc.Child[PreprocessResult](
            preprocess_process.__name__, args, PreprocessResult, own_group=True, env=env
        )
        self._results: asyncio.Queue[PreprocessResult | None] = asyncio.Queue()
        self._child.subscribe(self._results.put_nowait, lambda _: self._results.put_nowait(None))

    async def prepare(self, chunks: Sequence[bytes], command: Command) -> PreprocessResult | None:
        """Return the result, or None if the process has died."""
        sent = 0
        for chunk in chunks:
            self._child.send(BodyChunk(chunk))  # Sending copies the chunk, which takes time on this loop.
            if (sent := sent + len(chunk)) >= _BYTES_PER_YIELD:
                sent = 0
                await asyncio.sleep(0)
        self._child.send(command)
        return await self._results.get()

    def close(self) -> None:
        self._child.close()


class PreprocessPool:
    """A process is started when it is first needed, and is replaced if it dies."""

    def __init__(self, bundle: TokenizerBundle, args: PreprocessArgs) -> None:
        self._inputs = InputProcessor(bundle, args.info, inline=True)
        self._args = args
        self._free = asyncio.Semaphore(NUM_PROCESSES)
        self._processes: set[_PreprocessProcess] = set()
        self._idle: list[_PreprocessProcess] = []
        self._tasks: set[asyncio.Task[PreprocessResult]] = set()

    async def prepare(self, path: str, chunks: Sequence[bytes], caller: str) -> PreparedRequest[Any] | bytes:
        """Return what `routes.prepare` returns for the body that `chunks` make up."""
        if sum(map(len, chunks)) <= INLINE_BYTES:
            with contextlib.suppress(InlineBudgetExceeded):
                return routes.prepare(self._inputs, path, b"".join(chunks), caller, self._args.model_names)
        return (await self._exchange(chunks, PrepareBody(path, caller))).unpack(path)

    async def split(self, chunks: Sequence[bytes]) -> ResponsesBody:
        """Return what `split_body` returns for a body of /v1/responses."""
        if sum(map(len, chunks)) <= INLINE_BYTES:
            return split_body(b"".join(chunks))
        body: ResponsesBody = (await self._exchange(chunks, SplitBody())).decode(ResponsesBody)
        return body

    async def _exchange(self, chunks: Sequence[bytes], command: Command) -> PreprocessResult:
        await self._free.acquire()
        # Once begun, the exchange is finished even if the client leaves. Otherwise the next request would
        # be joined to part of this body, or would receive this result.
        task = asyncio.create_task(self._prepare_in_process(list(chunks), command))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for process in self._processes:
            process.close()

    async def _prepare_in_process(self, chunks: list[bytes], command: Command) -> PreprocessResult:
        try:
            while True:
                is_new = not self._idle
                process = _PreprocessProcess(self._args) if is_new else self._idle.pop()
                self._processes.add(process)
                result = None
                try:
                    result = await process.prepare(chunks, command)
                finally:
                    if result is None:  # It has died, or an error here has left it with part of a body.
                        self._processes.remove(process)
                        process.close()
                if result is not None:
                    self._idle.append(process)
                    return result
                # An older process may have died while it was idle, so only a new one's death is an error.
                if is_new:
                    return PreprocessResult(
                        refusal=(None, "the process that was preparing this request died", 500)
                    )
        finally:
            self._free.release()
