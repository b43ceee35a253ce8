"""The types of generated output: `Output` for the Python API, and `Update` inside the front end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, groupby
from typing import Any, Self

from msgspec import Struct, structs

from atomlike.frontend.completion_output import CompletionOutput, by_token
from atomlike.protocol.plan import Logprobs
from atomlike.text.output_scanner import OutputPiece
from atomlike.text.parser import OutputSyntax

_UPDATES_PER_MERGE = 64


class ToolCall(Struct):
    """In a stream, only a call's first part has `id` and `name`; the parts' `arguments` join into JSON."""

    index: int
    id: str | None
    name: str | None
    arguments: str


class Output(Struct, kw_only=True, dict=True):
    """One choice. `LLM` returns all of it at once, and `AsyncLLM` yields the part that is new.

    The properties are vLLM's names. They are not fields, so they take no part in equality or in encoding.
    """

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

    @cached_property
    def outputs(self) -> list[CompletionOutput]:
        """This choice alone, unless the call had vLLM's keyword `sampling_params`. Then it is all of them."""
        update = Update(self.index, self.token_ids, self.text, self.finish_reason, self.logprobs)
        return [self.__dict__.get("_completion", update.as_completion)()]

    @cached_property
    def prompt(self) -> str | None:
        """The prompt's text, if `generate` was given one."""
        return None

    @cached_property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def num_cached_tokens(self) -> int:
        return self.cached_tokens

    def __reduce__(self) -> tuple[Any, ...]:
        """RL frameworks send outputs between processes, and a Struct would leave its properties behind."""
        return *super().__reduce__()[:2], {
            name: getattr(self, name) for name in ("outputs", "prompt", "finished")
        }

    def __copy__(self) -> Self:
        duplicate = structs.replace(self)
        duplicate.__dict__.update(self.__dict__)
        return duplicate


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

    def stop_reason(self, stop_token_ids: Sequence[int]) -> str | int | None:
        """Return the stop string, or the one of these ids, that has ended the choice."""
        last = self.token_ids[-1] if self.token_ids and self.finish_reason else None
        return self.stop_string or (last if last in stop_token_ids else None)

    def as_completion(
        self, stop_token_ids: Sequence[int] = (), token_name: Callable[[int], str] | None = None
    ) -> CompletionOutput:
        scores = self.logprobs
        return CompletionOutput(
            index=self.index,
            text=self.text,
            token_ids=self.token_ids,
            cumulative_logprob=None if scores is None else sum(score.logprob for score in scores),
            logprobs=None if scores is None else by_token(self.token_ids, scores, token_name),
            finish_reason="stop" if self.finish_reason == "tool_calls" else self.finish_reason,
            stop_reason=self.stop_reason(stop_token_ids),
        )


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
