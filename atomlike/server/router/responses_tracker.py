"""What a stream of /v1/responses needs from the router besides its token ids."""

import secrets
import time

import orjson

from atomlike.errors import RequestError
from atomlike.server.raw_json import Fields, encode, read, split_fields
from atomlike.server.reply import named_events
from atomlike.server.router.stream_tracker import StreamEvent, StreamTracker
from atomlike.server.routes.responses.writer import failure_events
from atomlike.server.stored_responses import RESPONSES_PATH, ResponseTurn

_ANSWERED = ("response.completed", "response.incomplete")


class ResponsesTracker(StreamTracker):
    """Numbers the events, because workers group tokens differently, and stores the finished response."""

    def __init__(self, body: Fields, turn: ResponseTurn | None, always_ids: bool) -> None:
        # The ids of the items and the calls follow from the response's, so every worker makes the same ones.
        if bytes(body.get("request_id", b"null")) in (b"null", b'""'):
            body["request_id"] = secrets.token_hex(12)
        body["created_at"] = int(time.time())
        super().__init__(RESPONSES_PATH, body, always_ids)
        self._turn = turn
        self._created = b"{}"  # This is the response as its first event has it.

    def error_events(self, error: RequestError) -> bytes:
        events = enumerate(failure_events(error, orjson.loads(self._created)), self._num_released)
        return named_events([event | {"sequence_number": number} for number, event in events])

    def _is_last(self, event: StreamEvent) -> bool:
        return event.type in (*_ANSWERED, "response.failed")

    def _rewrite_event(self, data: bytes, index: int) -> bytes:
        event = split_fields(data)
        kind = read(event, "type", str)
        if kind == "response.created":
            self._created = bytes(event["response"])
        elif kind in _ANSWERED and self._turn:
            self._turn.save(bytes(event["response"]))
        if not self._wants_ids:
            event.pop("token_ids", None)
        return encode(event | {"sequence_number": self._num_released + len(self._held)})
