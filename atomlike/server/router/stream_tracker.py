"""Records what a streaming client has been sent, so that another worker can resume from that point."""

from array import array
from collections import defaultdict
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw, Struct

from atomlike.errors import RequestError
from atomlike.server.http.errors import error_event
from atomlike.server.raw_json import Fields, encode, nested, read, split_fields
from atomlike.server.router.body import count_choices
from atomlike.server.router.failures import WorkerFailed, failure_for

_DATA = b"data: "


class _EventChoice(Struct):
    index: int = 0
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _EventMetaInfo(Struct):
    finish_reason: Any = None


class StreamEvent(_EventChoice):
    """The fields that the router reads from an event, whichever route it belongs to."""

    choices: list[_EventChoice] = []
    type: str | None = None  # Only /v1/messages and /v1/responses have this.
    output_ids: list[int] | None = None  # Only /generate has this. It holds all of the ids so far.
    meta_info: _EventMetaInfo | None = None
    error: dict[str, Any] | None = None


_EVENT = msgspec.json.Decoder(StreamEvent)


class StreamTracker:
    """Filters the workers' events for one client, and remembers the token ids that they contained.

    To resume a stream exactly, the router must know the ids behind all the text that the client has. A token
    can cause several events, and the worker puts its id on the last of them. So events are held back until
    one with ids arrives, and the held events are discarded if the worker fails before that.
    """

    def __init__(self, path: str, body: Fields, always_ids: bool = False) -> None:
        self.has_output = False  # Some events have been released to the client.
        self.ended = False
        self.has_error = False  # The stream has ended with an error that is the request's own fault.
        self.num_new_tokens = 0  # The most tokens that the current worker has added to one choice.
        self._path = path
        self._body = body
        asks_for_ids = bool(read(body, "return_token_ids", bool))
        self._wants_prompt_ids = asks_for_ids or bool(read(body, "return_prompt_token_ids", bool))
        self._wants_ids = asks_for_ids or always_ids
        self._tokens: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._num_earlier_tokens: dict[int, int] = {}  # For each choice, these came from earlier workers.
        self._finished: set[int] = set()
        self._identity: Fields = {}  # The reply keeps the first worker's `id` and `created`.
        self._resumed = False
        # Each /generate event repeats all the logprobs so far, but a worker that resumes has only those of
        # its own tokens. The earlier ones come from each choice's last event before the failover.
        self._last_event: dict[int, bytes] = {}
        self._earlier_logprobs: dict[int, dict[str, Any]] = {}
        self._partial = bytearray()  # The start of an event whose end has not arrived yet.
        self._held: list[bytes] = []
        self._num_released = 0

    def next_request(self) -> Fields:
        """Return the body for the next worker, which either starts the stream or resumes it."""
        self._partial.clear()
        self._held.clear()
        self.num_new_tokens = 0
        self._num_earlier_tokens = {index: len(tokens) for index, tokens in self._tokens.items()}
        request = self._body | {"return_token_ids": True}
        if not self._wants_prompt_ids:
            request["return_prompt_token_ids"] = False
        if self.has_output:
            self._resumed = True
            self._earlier_logprobs = {index: _logprobs_in(event) for index, event in self._last_event.items()}
            request["resume_token_ids"] = [
                self._sent_ids(index) for index in range(count_choices(self._path, self._body))
            ]
        else:
            self._identity = {}
        return request

    @cached_property
    def _client_resume_ids(self) -> list[list[int]]:
        """The client may itself be resuming a stream. Its ids are parsed only after a worker took them."""
        return read(self._body, "resume_token_ids", list[list[int]]) or []

    def _sent_ids(self, index: int) -> list[int]:
        earlier = self._client_resume_ids[index] if index < len(self._client_resume_ids) else []
        return earlier + self._tokens[index].tolist()

    def feed(self, data: bytes) -> tuple[bytes, WorkerFailed | None]:
        """Take bytes from the worker. Return the events for the client, and the worker's error if any."""
        searched = max(0, len(self._partial) - 1)
        self._partial += data
        end = self._partial.rfind(b"\n\n", searched)
        if end < 0:
            return b"", None
        events = bytes(self._partial[:end]).split(b"\n\n")
        del self._partial[: end + 2]
        ready: list[bytes] = []
        try:
            for event in events:
                if self._hold(event):
                    ready += self._held
                    self._num_released += len(self._held)
                    self._held.clear()
                    self.has_output = True
        except WorkerFailed as error:
            return b"".join(ready), error
        return b"".join(ready), None

    def error_events(self, error: RequestError) -> bytes:
        """Return the events with which the router itself ends the stream."""
        return error_event(error, self._path)

    def _is_last(self, event: StreamEvent) -> bool:
        return event.type == "message_stop" or event.error is not None

    def _hold(self, raw: bytes) -> bool:
        """Record and hold one event. Returns True if the held events can now be released."""
        head, marker, data = raw.partition(_DATA)
        if not data.startswith(b"{"):
            self._held.append(raw + b"\n\n")
            self.ended |= data == b"[DONE]"
            return self.ended
        try:
            event = _EVENT.decode(data)
        except msgspec.DecodeError as error:
            raise WorkerFailed(f"it sent a malformed event: {error}") from None
        if event.error:
            status = event.error.get("code")
            if status == 429 or status not in range(400, 500):
                raise failure_for(status, "engine_died" in event.error, str(event.error.get("message")))
            self.has_error = True
        self.ended |= self._is_last(event)
        choice = event.choices[0] if event.choices else event
        if (event.choices or event.output_ids is not None) and choice.index in self._finished:
            return False  # A worker that resumes a stream reports finished choices again.
        if finish := choice.finish_reason or (event.meta_info and event.meta_info.finish_reason):
            self._finished.add(choice.index)
        # On /v1/messages there is one choice, and `index` numbers the content blocks instead.
        index = 0 if event.type else choice.index
        data = self._rewrite_event(data, index)
        if event.output_ids is not None:
            self._last_event[index] = data
            self._tokens[index].extend(event.output_ids[len(self._sent_ids(index)) :])
        else:
            self._tokens[index].extend(choice.token_ids or ())
        num_new = len(self._tokens[index]) - self._num_earlier_tokens.get(index, 0)
        self.num_new_tokens = max(self.num_new_tokens, num_new)
        # On /v1/messages a worker sends a ping only to deliver ids that produced no other event.
        if self._wants_ids or event.type != "ping":
            self._held.append(head + marker + data + b"\n\n")
        return bool(choice.token_ids or event.output_ids or finish or self.ended)

    def _rewrite_event(self, data: bytes, index: int) -> bytes:
        """Make an event look as if a single worker had answered the client's own request.

        This restores the first worker's id and logprobs, and removes token ids that only the router wanted.
        """
        if self._wants_ids and self._identity and not self._resumed:
            return data
        event = split_fields(data)
        meta = split_fields(event["meta_info"]) if "meta_info" in event else None
        named = event if meta is None else meta
        for name in named.keys() & {"id", "created"}:
            named[name] = self._identity.setdefault(name, named[name].copy())
        if meta is not None:
            for name, earlier in self._earlier_logprobs.get(index, {}).items():
                later = read(meta, name, list[Raw]) if name.startswith("output") else None
                meta[name] = earlier + (later or [])
            event["meta_info"] = meta
        if self._path == "/v1/messages":
            self._keep_input_usage(event)
        if not self._wants_ids:
            event["choices"] = read(event, "choices", list[dict[str, Raw]])
            for holder in (event, *(event["choices"] or ())):
                holder.pop("token_ids", None)
                if not self._wants_prompt_ids:
                    holder.pop("prompt_token_ids", None)
            if event["choices"] is None:
                del event["choices"]
        return encode(event)

    def _keep_input_usage(self, event: Fields) -> None:
        """End with the counts that `message_start` gave. A later worker may hit what the first computed."""
        if "message" in event:
            usage = nested(nested(event, "message"), "usage")
            self._identity["usage"] = {name: usage[name].copy() for name in usage if "input" in name}
        elif "usage" in event:
            event["usage"] = nested(event, "usage") | self._identity.get("usage", {})


def _logprobs_in(event: bytes) -> dict[str, Any]:
    meta = nested(split_fields(event), "meta_info")
    return {name: read(meta, name, list[Raw]) or [] for name in meta if name.endswith("_logprobs")}
