"""Prepare small requests at once, and large ones in helper processes that start when first needed."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

import atomlike
from atomlike import envs
from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InlineBudgetExceeded, InputProcessor
from atomlike.server import routes
from atomlike.server.http.limits import MAX_BODY_BYTES, too_large
from atomlike.server.prepared import PreparedRequest
from atomlike.server.preprocess_process import LENGTH, PreprocessArgs, PreprocessResult

INLINE_BYTES = 64 << 10  # parsed and checked in about two milliseconds
MAX_HELD_BYTES = 16 * MAX_BODY_BYTES  # of large bodies that are arriving or waiting for a helper
NUM_PROCESSES = 2  # so that one enormous prompt does not hold up all the merely long ones


class _PreprocessProcess:
    def __init__(self, setup: PreprocessArgs) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._setup: bytes | None = msgspec.msgpack.encode(setup)
        path = [str(Path(atomlike.__file__).parents[1]), *filter(None, [envs.foreign("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "atomlike.server.preprocess_process", str(theirs.fileno())],
                env=envs.for_child({"PYTHONPATH": ":".join(path), "TOKENIZERS_PARALLELISM": "false"}),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    async def prepare(self, path: str, chunks: list[bytes]) -> PreprocessResult:
        if self._setup is not None:
            await self._send([self._setup])
            self._setup = None
        await self._send([path.encode()])
        await self._send(chunks)
        [length] = LENGTH.unpack(await self._receive(LENGTH.size))
        return msgspec.msgpack.decode(await self._receive(length), type=PreprocessResult)

    async def _send(self, chunks: list[bytes]) -> None:
        for chunk in (LENGTH.pack(sum(map(len, chunks))), *chunks):
            await asyncio.get_running_loop().sock_sendall(self._socket, chunk)

    async def _receive(self, length: int) -> bytearray:
        frame = bytearray(length)
        rest = memoryview(frame)
        while rest:
            count = await asyncio.get_running_loop().sock_recv_into(self._socket, rest)
            if count == 0:
                raise ConnectionResetError
            rest = rest[count:]
        return frame

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()


class PreprocessPool:
    def __init__(self, inputs: InputProcessor, setup: PreprocessArgs) -> None:
        self._inputs = inputs
        self._setup = setup
        self._held = 0
        self._turns = asyncio.Semaphore(NUM_PROCESSES)
        self._helpers: set[_PreprocessProcess] = set()
        self._idle: list[_PreprocessProcess] = []
        self._working: set[asyncio.Task[PreprocessResult]] = set()

    async def read(self, stream: AsyncIterator[bytes], declared: str) -> list[bytes]:
        """The body, in the pieces that it came in. Pass it to `release` once it has been prepared."""
        if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
            raise too_large()
        chunks: list[bytes] = []
        size = 0
        try:
            async for chunk in stream:
                chunks.append(chunk)
                size += len(chunk)
                self._held += len(chunk)
                if size > MAX_BODY_BYTES:
                    raise too_large()
                if size > INLINE_BYTES and self._held > MAX_HELD_BYTES:
                    raise RequestError(None, "too many large requests are waiting; try again shortly", 429)
        except BaseException:
            self.release(chunks)
            raise
        return chunks

    def release(self, chunks: list[bytes]) -> None:
        self._held -= sum(map(len, chunks))
        chunks.clear()

    async def prepare(self, path: str, chunks: list[bytes]) -> PreparedRequest | bytes:
        if sum(map(len, chunks)) <= INLINE_BYTES:
            try:
                return routes.prepare(self._inputs, path, b"".join(chunks))
            except InlineBudgetExceeded:
                pass
        await self._turns.acquire()
        # A helper finishes what it has begun even if the client leaves, so that its socket stays in step.
        work = asyncio.create_task(self._in_helper(path, list(chunks)))
        self._working.add(work)
        work.add_done_callback(self._working.discard)
        outcome = await asyncio.shield(work)
        if outcome.refusal is not None:
            raise RequestError(*outcome.refusal)
        assert outcome.prepared is not None
        return outcome.prepared

    async def _in_helper(self, path: str, chunks: list[bytes]) -> PreprocessResult:
        try:
            while True:
                fresh = not self._idle
                helper = _PreprocessProcess(self._setup) if fresh else self._idle.pop()
                self._helpers.add(helper)
                try:
                    outcome = await helper.prepare(path, chunks)
                except ConnectionError:
                    self._helpers.remove(helper)
                    helper.close()
                    if fresh:
                        return PreprocessResult(
                            refusal=(None, "the process that was preparing this request died", 500)
                        )
                    continue  # it may have died while idle
                self._idle.append(helper)
                return outcome
        finally:
            self._turns.release()

    def close(self) -> None:
        for work in self._working:
            work.cancel()
        for helper in self._helpers:
            helper.close()
