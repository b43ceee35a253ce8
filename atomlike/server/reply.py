"""The base classes of the writers that put the engine's output into each route's reply format."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic

import orjson

from atomlike.errors import RequestError
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.token_ids import count_ids
from atomlike.server.http.errors import error_body
from atomlike.server.prepared import Options, PreparedRequest
from atomlike.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from atomlike.frontend.output_processor import OutputProcessor

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
_NO_TRANSFER = {"do_remote_prefill": False, "do_remote_decode": False}


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(data)


def named_events(events: list[Json]) -> bytes:
    """Frame events that each have a `type`, which is also their name."""
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (data["type"].encode(), orjson.dumps(data)) for data in events
    )


def finite(logprob: float) -> float:
    """Replace -inf, which JSON cannot hold, with a very low logprob."""
    return max(logprob, -9999.0)


class ReplyWriter(ABC, Generic[Options]):
    """Writes one request's reply, whole or as server-sent events. Choices are numbered across its prompts."""

    id_prefix = ""

    def __init__(
        self,
        prepared: PreparedRequest[Options],
        processors: Sequence["OutputProcessor"],
        tokenizer: Tokenizer | None,
        model: str,
    ) -> None:
        self.prepared = prepared
        self.options = prepared.options
        self.processors = processors
        self.tokenizer = tokenizer
        self.model = model
        self.id = self.id_prefix + (prepared.request_id or secrets.token_hex(12))
        self.params = prepared.batch[0].request.params
        self.syntax = prepared.batch[0].syntax
        self.begun: set[int] = set()  # These choices have had a chunk.
        self.stored_reply: bytes | None = None  # A route whose replies can be stored sets this at the end.

    @abstractmethod
    def chunk(self, update: Update) -> bytes:
        """Return the events for one update.

        Token ids go in the last event, never ahead of their text. A router that resumes a broken stream
        from the ids relies on the client having had all of their text.
        """

    @abstractmethod
    def whole(self, choices: list[Update]) -> Any:
        """Return the reply that is not streamed, given each choice's merged updates."""

    def closing(self) -> bytes:
        """Return the events that end a successful stream."""
        return DONE

    def failure(self, error: RequestError) -> bytes:
        """Return the events that end a stream with an error."""
        return event(error_body(error)) + DONE

    def prompt_ids(self) -> Json:
        ids = self.prepared.prompt_ids_json
        if ids is None:
            return {}
        prompts = list(map(orjson.Fragment, ids))
        return {"prompt_token_ids": prompts if len(prompts) > 1 else prompts[0]}

    def ticket(self) -> Json:
        """Return the field with which a decode server takes over, once a prefill request has finished."""
        ticket = self.processors[0].kv_transfer_params
        if ticket is None:
            # A list of prompts gets no ticket, and decode computes it. ATOM's router still needs the object.
            is_batch = self.prepared.is_prefill_only and len(self.processors) > 1
            return {"kv_transfer_params": _NO_TRANSFER} if is_batch else {}
        packed = self.prepared.prompt_ids_b64
        return {
            "kv_transfer_params": ticket if packed is None else {**ticket, "prompt_token_ids_b64": packed}
        }

    def token_name(self, token: int) -> str:
        return self.tokenizer.token_name(token) if self.tokenizer else f"token_id:{token}"

    def token_logprobs(self, token: int, score: Logprobs) -> Json:
        """Return a token's entry in the logprobs of a chat completion or a response."""
        top = list(map(self._scored, score.top_ids, score.top_logprobs))
        return self._scored(token, score.logprob) | {"top_logprobs": top}

    def _scored(self, token: int, logprob: float) -> Json:
        raw = list(self.tokenizer.token_bytes(token)) if self.tokenizer else None
        return {"token": self.token_name(token), "logprob": finite(logprob), "bytes": raw}

    @property
    def prompt_tokens(self) -> int:
        return sum(count_ids(processed.request.prompt) for processed in self.prepared.batch)

    @property
    def completion_tokens(self) -> int:
        return sum(processor.completion_tokens for processor in self.processors)
