"""A process that prepares large requests. Threads would not do: parsing and tokenizing hold the GIL."""

import logging
import signal
import socket
import struct
import sys

import msgspec
from msgspec import Struct

from atomlike.config import EngineConfig
from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.server import allocator, routes
from atomlike.server.prepared import PreparedRequest
from atomlike.server.settings import ServerConfig

# The server sends a Setup, then a path and a body for each request. The helper answers each with an Outcome.
LENGTH = struct.Struct("<Q")  # comes before every frame


class PreprocessArgs(Struct, frozen=True):
    engine: EngineConfig
    server: ServerConfig
    vocab_size: int
    max_model_len: int


class PreprocessResult(Struct, frozen=True):
    prepared: PreparedRequest | bytes | None = None
    refusal: tuple[str | None, str, int] | None = None  # RequestError's arguments


def _outcome(inputs: InputProcessor, path: str, body: bytes) -> PreprocessResult:
    try:
        return PreprocessResult(routes.prepare(inputs, path, body))
    except RequestError as error:
        return PreprocessResult(refusal=(error.field, error.reason, error.status))


def main(descriptor: int) -> None:
    """Serves until the server closes the socket, or dies."""
    for stop in (signal.SIGINT, signal.SIGTERM):  # sent to the whole group while the server still drains
        signal.signal(stop, signal.SIG_IGN)
    logging.disable(logging.WARNING)
    channel = socket.socket(fileno=descriptor)
    reader = channel.makefile("rb")

    def read() -> bytes:
        return reader.read(*LENGTH.unpack(reader.read(LENGTH.size)))

    try:
        setup = msgspec.msgpack.decode(read(), type=PreprocessArgs)
        inputs = InputProcessor(setup.engine, setup.server.tool_call_parser, setup.server.reasoning_parser)
        inputs.vocab_size, inputs.max_model_len = setup.vocab_size, setup.max_model_len
        while True:
            answer = msgspec.msgpack.encode(_outcome(inputs, read().decode(), read()))
            channel.sendall(LENGTH.pack(len(answer)) + answer)
            del answer
            allocator.return_freed_memory()
    except (struct.error, ConnectionError):
        return


if __name__ == "__main__":
    main(int(sys.argv[1]))
