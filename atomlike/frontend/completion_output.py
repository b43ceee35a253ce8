"""A choice in the shape that vLLM gives it, which `Output.outputs` has."""

from collections.abc import Callable, Iterable

from msgspec import Struct

from atomlike.protocol.plan import Logprobs


class Logprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


class CompletionOutput(Struct, kw_only=True):
    index: int
    text: str  # This is all that the model wrote, with any reasoning and tool calls unparsed.
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # Each has the sampled token first.
    finish_reason: str | None
    stop_reason: str | int | None  # This is the stop string, or the one of `stop_token_ids`, that ended it.

    def finished(self) -> bool:
        return self.finish_reason is not None

    def followed_by(self, later: "CompletionOutput") -> "CompletionOutput":
        """Join two consecutive parts of one choice."""
        scored = self.logprobs is not None or later.logprobs is not None
        total = (self.cumulative_logprob or 0.0) + (later.cumulative_logprob or 0.0)
        return CompletionOutput(
            index=self.index,
            text=self.text + later.text,
            token_ids=self.token_ids + later.token_ids,
            cumulative_logprob=total if scored else None,
            logprobs=(self.logprobs or []) + (later.logprobs or []) if scored else None,
            finish_reason=later.finish_reason,
            stop_reason=later.stop_reason,
        )


def by_token(
    token_ids: Iterable[int], scores: Iterable[Logprobs], name: Callable[[int], str] | None
) -> list[dict[int, Logprob]]:
    return [
        {
            each: Logprob(logprob, rank, name(each) if name else None)
            for each, (logprob, rank) in ranked(token, score).items()
        }
        for token, score in zip(token_ids, scores, strict=True)
    ]


def ranked(token: int, score: Logprobs, most: int | None = None) -> dict[int, tuple[float, int | None]]:
    """Return the logprob and the rank of the token, and then those of the likeliest ones, by their ids."""
    top = zip(score.top_ids[:most], score.top_logprobs, strict=False)
    return {token: (score.logprob, score.rank)} | {
        other: (logprob, rank) for rank, (other, logprob) in enumerate(top, 1)
    }
