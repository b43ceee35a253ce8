"""The parts of a reply that /v1/completions and /v1/chat/completions share."""

import time
from abc import abstractmethod
from typing import Any, TypeVar

import orjson
from msgspec import Struct

from atomlike.frontend.outputs import Update
from atomlike.server.reply import DONE, Json, ReplyWriter, event


class OpenAIOptions(Struct, frozen=True):
    include_usage: bool


AnyOpenAIOptions = TypeVar("AnyOpenAIOptions", bound=OpenAIOptions)


class OpenAIWriter(ReplyWriter[AnyOpenAIOptions]):
    """The envelope that completions and chat completions share. A subclass writes the choices."""

    whole_object: str
    chunk_object: str

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._head = {
            "id": self.id,
            "object": self.chunk_object,
            "created": int(time.time()),
            "model": self.model,
        }
        # Most chunks differ only in their choice, so the rest is encoded once. The slice drops "}\n\n".
        self._template = event(self._head)[:-3].replace(b"%", b"%%") + b',"choices":[%b]}\n\n'

    @abstractmethod
    def choice(self, update: Update, *, first: bool) -> Json: ...

    def chunk(self, update: Update) -> bytes:
        if update.index in self.begun and update.finish_reason is None:
            return self._template % orjson.dumps(self.choice(update, first=False))
        extra = self.ticket() if self.begun else self.prompt_ids() | self.ticket()
        choice = self.choice(update, first=update.index not in self.begun)
        self.begun.add(update.index)
        return event({**self._head, "choices": [choice], **extra})

    def closing(self) -> bytes:
        if not self.options.include_usage:
            return DONE
        return event({**self._head, "choices": [], "usage": self._usage()}) + DONE

    def whole(self, choices: list[Update]) -> Json:
        return {
            **self._head,
            "object": self.whole_object,
            "choices": [self.choice(update, first=True) for update in choices],
            "usage": self._usage(),
            **self.prompt_ids(),
            **self.ticket(),
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(p.cached_tokens or 0 for p in self.processors)},
        }
