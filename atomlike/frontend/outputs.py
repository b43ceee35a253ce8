"""The types of generated output: `Output` for the Python API, and `Update` inside the front end."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from msgspec import Struct

from atomlike.protocol.plan import Logprobs
from atomlike.text.formats import OutputPiece
from atomlike.text.parser import OutputSyntax

_UPDATES_PER_MERGE = 64


class ToolCall(Struct):
    """In a stream, only a call's first part has `id` and `name`; the parts' `arguments` join into JSON."""

    index: int
    id: str | None
    name: str | None
    arguments: str


class Output(Struct, kw_only=True):
    """One choice. `LLM` returns all of it at once, and `AsyncLLM` yields the part that is new."""

    index: int
    text: str
    token_ids: list[int]  # They include a stop token, which `text` leaves out.
    finish_reason: str | None  # It is None until the end, and then "stop", "length", "tool_calls" or "abort".
    logprobs: list[Logprobs] | None = None  # There is one for each token.
    prompt_logprobs: list[Logprobs] | None = None  # They start at the prompt's second token.
    prompt_token_ids: list[int] | None = None  # In a stream, only a choice's first output has them.
    cached_tokens: int = 0
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    request_id: str | None = None  # This is the id that the caller gave, if any.
    kv_transfer_params: dict[str, Any] | None = None  # A prefill request's last output has the ticket.


class EmbeddingVector(Struct):
    embedding: list[float]


class EmbeddingOutput(Struct, kw_only=True):
    """One prompt's result from `embed`. As in vLLM, its values are in `outputs.embedding`."""

    outputs: EmbeddingVector
    prompt_token_ids: list[int]  # These were embedded, after any truncation.
    cached_tokens: int = 0

    @property
    def embedding(self) -> list[float]:
        return self.outputs.embedding


class Update(Struct, gc=False):
    """What is new in one choice, with the detail that the server's reply formats need."""

    index: int
    token_ids: list[int]
    text: str
    finish_reason: str | None = None
    logprobs: list[Logprobs] | None = None
    offsets: list[int] | None = None  # With logprobs, these say where each token starts in the choice's text.
    prompt_logprobs: list[Logprobs] | None = None
    pieces: list[OutputPiece] | None = (
        None  # If the request has a syntax to parse, this is `text` after parsing.
    )
    calls_before: int = 0  # This many tool calls began in the choice's earlier updates.
    stop_string: str | None = None


class WholeChoice:
    """Gathers one choice's updates. It merges them as they come, as each takes far more than its token."""

    __slots__ = ("_merged", "_recent")

    def __init__(self) -> None:
        self._merged: list[Update] = []
        self._recent: list[Update] = []

    def add(self, update: Update) -> None:
        self._recent.append(update)
        if len(self._recent) == _UPDATES_PER_MERGE:
            self._merged.append(merge(self._recent))
            self._recent = []

    def whole(self) -> Update:
        return merge(self._merged + self._recent)


def merge(updates: Sequence[Update]) -> Update:
    """Join one choice's consecutive updates into a single update."""
    first, last = updates[0], updates[-1]
    scored = any(update.logprobs is not None for update in updates)
    pieces = chain.from_iterable(update.pieces or () for update in updates)
    return Update(
        index=first.index,
        token_ids=list(chain.from_iterable(update.token_ids for update in updates)),
        text="".join(update.text for update in updates),
        finish_reason=last.finish_reason,
        logprobs=list(chain.from_iterable(update.logprobs or () for update in updates)) if scored else None,
        offsets=list(chain.from_iterable(update.offsets or () for update in updates)) if scored else None,
        prompt_logprobs=first.prompt_logprobs,
        pieces=None if first.pieces is None else list(_join_neighbours(pieces)),
        calls_before=first.calls_before,
        stop_string=last.stop_string,
    )


def _join_neighbours(pieces: Iterable[OutputPiece]) -> Iterator[OutputPiece]:
    for kind, run in groupby(pieces, lambda piece: piece.kind):
        if kind == "call":
            yield from run
        else:
            yield OutputPiece(kind, "".join(piece.text for piece in run))


def fold(update: Update, syntax: OutputSyntax | None) -> tuple[str, str, list[ToolCall]]:
    """Gather the update's parsed pieces into its content, its reasoning and its tool calls."""
    if update.pieces is None or syntax is None:
        return update.text, "", []
    content = reasoning = ""
    calls: list[ToolCall] = []
    for kind, text in update.pieces:
        if kind == "content":
            content += text
        elif kind == "reasoning":
            reasoning += text
        elif kind == "call":
            index = calls[-1].index + 1 if calls else update.calls_before
            calls.append(ToolCall(index, syntax.call_id(text, index), text, ""))
        elif calls:
            calls[-1].arguments += text
        else:
            calls.append(ToolCall(update.calls_before - 1, None, None, text))
    return content, reasoning, calls
