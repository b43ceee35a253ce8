"""The entry point of a process in the preprocess pool, and the messages that it exchanges with the server.

For each request, the server sends the body as `BodyChunk`s followed by a `Command`, and this process
answers with one `PreprocessResult`.
"""

import logging
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from atomlike import ipc
from atomlike.config import EngineConfig
from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import load_bundle
from atomlike.protocol.executor import WorkerInfo
from atomlike.server import allocator, routes
from atomlike.server.prepared import PreparedRequest
from atomlike.server.responses_body import split_body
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


class SplitBody(Struct, frozen=True, tag=True):
    """Asks for the items of a body of /v1/responses, which the store needs before it can be prepared."""


Command = PrepareBody | SplitBody


class _BatchEntry(Struct, array_like=True):
    """What one prompt of a batch does not share with the others."""

    like: int  # This is the index, in the encoded result's `batch`, of a request with the same settings.
    prompt: bytes
    resume: list[list[int]] | None


class PreprocessResult(Struct, frozen=True):
    """Either `refusal` has the arguments of a `RequestError`, or `prepared` has the encoded result.

    The result's type depends on the route, so the server decodes it separately. A batch's settings are
    sent only once, because decoding them for each prompt would stall the server's event loop.
    """

    prepared: msgspec.Raw = msgspec.Raw(b"\xc0")  # The default is MessagePack's nil.
    refusal: tuple[str | None, str, int] | None = None
    entries: list[_BatchEntry] = []

    def decode(self, kind: Any) -> Any:
        """Return the result, or raise the refusal."""
        if self.refusal is not None:
            raise RequestError(*self.refusal)
        return msgspec.msgpack.decode(self.prepared, type=kind)

    def unpack(self, path: str) -> PreparedRequest[Any] | bytes:
        """Return what `routes.prepare` returned, or raise what it raised."""
        prepared: PreparedRequest[Any] | bytes = self.decode(routes.ROUTES[path].prepared_type)
        if isinstance(prepared, bytes):
            return prepared
        batch = []
        for entry in self.entries:
            like = prepared.batch[entry.like]
            batch.append(
                replace(like, request=replace(like.request, prompt=entry.prompt, resume=entry.resume))
            )
        return replace(prepared, batch=batch)


def _pack(prepared: PreparedRequest[Any] | bytes) -> PreprocessResult:
    entries = []
    if not isinstance(prepared, bytes):
        # Besides the prompt and its resumed tokens, a batch's requests differ only in a default `max_tokens`.
        by_limit = {each.request.params.max_tokens: each for each in prepared.batch}
        for request in (each.request for each in prepared.batch):
            entries.append(
                _BatchEntry(list(by_limit).index(request.params.max_tokens), request.prompt, request.resume)
            )
        bare = [
            replace(each, request=replace(each.request, prompt=b"", resume=None))
            for each in by_limit.values()
        ]
        prepared = replace(prepared, batch=bare)
    return PreprocessResult(msgspec.Raw(msgspec.msgpack.encode(prepared)), entries=entries)


def _prepare_next(parent: ipc.Parent, inputs: InputProcessor, args: PreprocessArgs) -> PreprocessResult:
    body = bytearray()
    while isinstance(message := parent.receive(), BodyChunk):
        body += message.data
    try:
        if isinstance(message, SplitBody):
            return PreprocessResult(msgspec.Raw(msgspec.msgpack.encode(split_body(body))))
        prepared = routes.prepare(inputs, message.path, body, message.caller, args.model_names)
    except RequestError as error:
        return PreprocessResult(refusal=(error.field, error.reason, error.status))
    return _pack(prepared)


def main() -> None:
    args, parent = ipc.connect(PreprocessArgs, BodyChunk | Command)
    logging.disable(logging.WARNING)  # Loading the tokenizer again would repeat the server's warnings.
    bundle = load_bundle(args.config, args.settings.tool_call_parser, args.settings.reasoning_parser)
    inputs = InputProcessor(bundle, args.info)
    while True:
        parent.send(_prepare_next(parent, inputs, args))
        allocator.return_freed_memory()


if __name__ == "__main__":
    main()
