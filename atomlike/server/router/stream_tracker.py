"""What a streaming client has been sent, kept so that another worker can go on from there."""

from array import array
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Raw, Struct

from atomlike.server.router.body import Fields, count_choices, encode, nested, read, split_fields

_DATA = b"data: "


class WorkerFailed(Exception):
    """A worker cannot finish a request that another may."""


class _EventChoice(Struct):
    index: int = 0
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class _EventMetaInfo(Struct):
    finish_reason: Any = None


class _StreamEvent(_EventChoice):
    """The fields that matter here, of an event on any route."""

    choices: list[_EventChoice] = []
    type: str | None = None  # /v1/messages
    output_ids: list[int] | None = None  # /generate: all of them so far
    meta_info: _EventMetaInfo | None = None
    error: dict[str, Any] | None = None


_EVENT = msgspec.json.Decoder(_StreamEvent)


class StreamTracker:
    """Text goes to the client only together with the ids that made it. Workers put those on the last event
    that they cause, so events wait here for one that has ids, and are dropped if their worker fails first."""

    def __init__(self, path: str, body: Fields, always_ids: bool = False) -> None:
        self.has_output = False  # something has gone to the client
        self.ended = False
        self._path = path
        self._body = body
        self._wants_prompt_ids = bool(read(body, "return_token_ids"))
        self._wants_ids = self._wants_prompt_ids or always_ids
        self._tokens: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._earlier: list[list[int]] = read(body, "resume_token_ids", list[list[int]]) or []
        self._finished: set[int] = set()
        self._names: Fields = {}  # the first worker's id and time for the reply
        self._resumed = False
        # Each /generate event repeats all logprobs so far, but a worker has only those of its own tokens.
        self._latest: dict[int, bytes] = {}  # by choice
        self._inherited: dict[int, dict[str, Any]] = {}
        self._partial = bytearray()
        self._held: list[bytes] = []

    def next_request(self) -> Fields:
        """The body for a worker that is to start, or to take over."""
        self._partial.clear()
        self._held.clear()
        leg = self._body | {"return_token_ids": True}
        if not self._wants_prompt_ids:
            leg["return_prompt_token_ids"] = False
        if self.has_output:
            self._resumed = True
            self._inherited = {index: _logprobs_in(event) for index, event in self._latest.items()}
            leg["resume_token_ids"] = [
                self._sent(index) for index in range(count_choices(self._path, self._body))
            ]
        else:
            self._names = {}
        return leg

    def _sent(self, index: int) -> list[int]:
        return (self._earlier[index] if index < len(self._earlier) else []) + self._tokens[index].tolist()

    def feed(self, data: bytes) -> tuple[bytes, str | None]:
        """What may now go to the client, and the worker's error if it has reported one."""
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
                if self._take(event):
                    ready += self._held
                    self._held.clear()
                    self.has_output = True
        except WorkerFailed as error:
            return b"".join(ready), str(error)
        return b"".join(ready), None

    def _take(self, raw: bytes) -> bool:
        """Hold an event. True if it ends a group."""
        head, marker, data = raw.partition(_DATA)
        if not data.startswith(b"{"):
            self._held.append(raw + b"\n\n")
            self.ended |= data == b"[DONE]"
            return self.ended
        try:
            event = _EVENT.decode(data)
        except msgspec.DecodeError as error:
            raise WorkerFailed(f"it sent a malformed event: {error}") from None
        if event.error and event.error.get("code") not in range(400, 500):
            raise WorkerFailed(event.error.get("message"))
        self.ended |= event.type == "message_stop" or event.error is not None
        choice = event.choices[0] if event.choices else event
        if (event.choices or event.output_ids is not None) and choice.index in self._finished:
            return False  # a worker that takes over ends every choice again
        if finish := choice.finish_reason or (event.meta_info and event.meta_info.finish_reason):
            self._finished.add(choice.index)
        index = 0 if event.type else choice.index  # a Messages event's index is its content block's
        data = self._rewrite_event(data, index)
        if event.output_ids is not None:
            self._latest[index] = data
            self._tokens[index].extend(event.output_ids[len(self._sent(index)) :])
        else:
            self._tokens[index].extend(choice.token_ids or ())
        if self._wants_ids or event.type != "ping":
            self._held.append(head + marker + data + b"\n\n")
        return bool(choice.token_ids or event.output_ids or finish or self.ended)

    def _rewrite_event(self, data: bytes, index: int) -> bytes:
        """The event as one worker, asked as the client asked, would have sent it."""
        if self._wants_ids and self._names and not self._resumed:
            return data
        event = split_fields(data)
        meta = split_fields(event["meta_info"]) if "meta_info" in event else None
        named = event if meta is None else meta
        for name in named.keys() & {"id", "created"}:
            named[name] = self._names.setdefault(name, named[name].copy())
        if meta is not None:
            for name, earlier in self._inherited.get(index, {}).items():
                later = read(meta, name, list[Raw]) if name.startswith("output") else None
                meta[name] = earlier + (later or [])
            event["meta_info"] = meta
        if not self._wants_ids:
            event["choices"] = read(event, "choices", list[dict[str, Raw]])
            for holder in (event, *(event["choices"] or ())):
                holder.pop("token_ids", None)
                holder.pop("prompt_token_ids", None)
            if event["choices"] is None:
                del event["choices"]
        return encode(event)


def _logprobs_in(event: bytes) -> dict[str, Any]:
    meta = nested(split_fields(event), "meta_info")
    return {name: read(meta, name, list[Raw]) or [] for name in meta if name.endswith("_logprobs")}
