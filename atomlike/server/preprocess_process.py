"""The entry point of a process in the preprocess pool, and the messages that it exchanges with the server.

For each request, the server sends the body as `BodyChunk`s followed by a `PrepareBody`, and this process
answers with one `PreprocessResult`.
"""

import logging

import msgspec
from msgspec import Struct

from atomlike import ipc
from atomlike.config import EngineConfig
from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import load_bundle
from atomlike.protocol.executor import WorkerInfo
from atomlike.server import allocator, routes
from atomlike.server.settings import ServerConfig


class PreprocessArgs(Struct, frozen=True):
    config: EngineConfig
    settings: ServerConfig
    info: WorkerInfo
    model_names: tuple[str, ...]


class BodyChunk(Struct, frozen=True, tag=True):
    data: bytes


class PrepareBody(Struct, frozen=True, tag=True):
    path: str
    caller: str


class PreprocessResult(Struct, frozen=True):
    """Either `refusal` has the arguments of a `RequestError`, or `prepared` has the encoded result.

    The result's type depends on the route, so the server decodes it separately.
    """

    prepared: msgspec.Raw = msgspec.Raw(b"\xc0")  # The default is MessagePack's nil.
    refusal: tuple[str | None, str, int] | None = None


def _prepare_next(parent: ipc.Parent, inputs: InputProcessor, args: PreprocessArgs) -> PreprocessResult:
    body = bytearray()
    while isinstance(message := parent.receive(), BodyChunk):
        body += message.data
    try:
        prepared = routes.prepare(inputs, message.path, body, message.caller, args.model_names)
    except RequestError as error:
        return PreprocessResult(refusal=(error.field, error.reason, error.status))
    return PreprocessResult(msgspec.Raw(msgspec.msgpack.encode(prepared)))


def main() -> None:
    args, parent = ipc.connect(PreprocessArgs, BodyChunk | PrepareBody)
    logging.disable(logging.WARNING)  # Loading the tokenizer again would repeat the server's warnings.
    bundle = load_bundle(args.config, args.settings.tool_call_parser, args.settings.reasoning_parser)
    inputs = InputProcessor(bundle, args.info)
    while True:
        parent.send(_prepare_next(parent, inputs, args))
        allocator.return_freed_memory()


if __name__ == "__main__":
    main()
