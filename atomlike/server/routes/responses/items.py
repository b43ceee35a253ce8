"""The items of a response's output, and the events with which each type of item is streamed."""

import contextlib
from abc import ABC, abstractmethod

import orjson

from atomlike.server.json_list import JsonList
from atomlike.server.reply import Json
from atomlike.server.routes.responses.custom_input import CustomInputReader
from atomlike.server.routes.responses.history import pack_reasoning
from atomlike.server.routes.responses.tools import CallTarget


class ItemWriter(ABC):
    """Call `begin`, then `add` any number of times, and then `end`. Each returns events without numbers."""

    id_prefix: str

    def __init__(self, response_key: str, index: int) -> None:
        # The store finds an item from its id, and a worker that resumes the stream arrives at the same one.
        self._id = f"{self.id_prefix}_{response_key}_{index}"
        self._index = index
        self._pieces: list[str] = []

    @abstractmethod
    def _fields(self, text: str) -> Json: ...

    def snapshot(self, status: str) -> Json:
        return {"id": self._id, "status": status, **self._fields("".join(self._pieces))}

    def begin(self) -> list[Json]:
        item = self.snapshot("in_progress")
        return [{"type": "response.output_item.added", "output_index": self._index, "item": item}]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def end(self, status: str) -> list[Json]:
        """The last event has the finished item."""
        item = self.snapshot(status)
        return [{"type": "response.output_item.done", "output_index": self._index, "item": item}]

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "item_id": self._id, "output_index": self._index, **fields}


class _TextItemWriter(ItemWriter):
    """An item whose content is one part of text."""

    part_type: str

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text}

    def _part_event(self, kind: str, **fields: object) -> Json:
        return self._event(kind, content_index=0, **fields)

    def begin(self) -> list[Json]:
        [added] = super().begin()
        [part], added["item"]["content"] = added["item"]["content"], []
        return [added, self._part_event("response.content_part.added", part=part)]

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._part_event(f"response.{self.part_type}.delta", delta=text)]

    def end(self, status: str) -> list[Json]:
        [done] = super().end(status)
        [part] = done["item"]["content"]
        text = {key: part[key] for key in ("text", "logprobs") if key in part}
        return [
            self._part_event(f"response.{self.part_type}.done", **text),
            self._part_event("response.content_part.done", part=part),
            done,
        ]


class MessageItemWriter(_TextItemWriter):
    id_prefix, part_type = "msg", "output_text"

    def __init__(self, response_key: str, index: int) -> None:
        super().__init__(response_key, index)
        self.logprobs = JsonList()

    def _fields(self, text: str) -> Json:
        part = self._part(text) | {"annotations": [], "logprobs": self.logprobs.fragment()}
        return {"type": "message", "role": "assistant", "content": [part]}

    def add_scored(self, text: str, logprobs: JsonList) -> list[Json]:
        [delta] = self.add(text)
        self.logprobs.append_all(logprobs)
        delta["logprobs"] = logprobs.fragment()
        return [delta]


class ReasoningItemWriter(_TextItemWriter):
    id_prefix, part_type = "rs", "reasoning_text"

    def __init__(self, response_key: str, index: int, *, is_packed: bool) -> None:
        super().__init__(response_key, index)
        self._is_packed = is_packed

    def _fields(self, text: str) -> Json:
        packed = {"encrypted_content": pack_reasoning(text)} if self._is_packed and text else {}
        return {"type": "reasoning", "summary": [], "content": [self._part(text)], **packed}


class _CallItemWriter(ItemWriter):
    def __init__(self, response_key: str, index: int, target: CallTarget, call_id: str) -> None:
        super().__init__(response_key, index)
        self._target = target
        self._call_id = call_id


class _FunctionCallWriter(_CallItemWriter):
    id_prefix, text_key = "fc", "arguments"

    def _fields(self, text: str) -> Json:
        target = self._target
        namespace = {"namespace": target.namespace} if target.namespace else {}
        call = {"type": target.type, "call_id": self._call_id, "name": target.name, **namespace}
        return call | {self.text_key: text}

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event(f"response.{self._target.type}_{self.text_key}.delta", delta=text)]

    def end(self, status: str) -> list[Json]:
        [done] = super().end(status)
        text = {self.text_key: done["item"][self.text_key]}
        return [self._event(f"response.{self._target.type}_{self.text_key}.done", **text), done]


class _CustomCallWriter(_FunctionCallWriter):
    id_prefix, text_key = "ctc", "input"

    def __init__(self, response_key: str, index: int, target: CallTarget, call_id: str) -> None:
        super().__init__(response_key, index, target, call_id)
        self._reader = CustomInputReader()

    def add(self, text: str) -> list[Json]:
        text = self._reader.push(text)
        return super().add(text) if text else []

    def end(self, status: str) -> list[Json]:
        rest = self._reader.finish()
        return (super().add(rest) if rest else []) + super().end(status)


class _ToolSearchWriter(_CallItemWriter):
    """Its arguments are an object, so they come all at once with the finished item."""

    id_prefix = "tsc"

    def _fields(self, text: str) -> Json:
        arguments: object = text or {}
        with contextlib.suppress(ValueError, TypeError):  # The second is for JSON that is nested too deeply.
            if isinstance(parsed := orjson.loads(text), dict):
                arguments = orjson.Fragment(orjson.dumps(parsed))
        call = {"type": self._target.type, "call_id": self._call_id}
        return call | {"execution": "client", "arguments": arguments}


CALL_WRITERS: dict[str, type[_CallItemWriter]] = {
    "function_call": _FunctionCallWriter,
    "custom_tool_call": _CustomCallWriter,
    "tool_search_call": _ToolSearchWriter,
}
