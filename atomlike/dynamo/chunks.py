"""Turns the engine's outputs into the chunks that Dynamo's frontend reads."""

from collections.abc import Iterator
from typing import Any

from atomlike.frontend.completion_output import ranked
from atomlike.frontend.outputs import Output
from atomlike.protocol.plan import Logprobs

Chunk = dict[str, Any]


class ChunkWriter:
    """Writes the chunks of one request."""

    def __init__(self, prompt: list[int], *, frontend_stops: bool) -> None:
        """With `frontend_stops`, only the frontend looks for the request's stop strings."""
        self._prompt = prompt
        self._frontend_stops = frontend_stops
        self._completion_tokens = 0
        self._prompt_logprobs: list[Logprobs] | None = None

    def chunks(self, output: Output) -> Iterator[Chunk]:
        """If the frontend finds a stop string inside a chunk, it cuts the ids and the logprobs there."""
        if output.prompt_logprobs is not None:
            self._prompt_logprobs = output.prompt_logprobs
        self._completion_tokens += len(output.token_ids)
        chunk: Chunk = {"index": output.index, "token_ids": output.token_ids}
        if output.logprobs:
            chunk |= _logprob_fields(output.logprobs)
        # The first chunk has the usage too, because the frontend may stop reading before the last.
        if output.prompt_token_ids is not None:
            chunk["completion_usage"] = self._usage(output, self._completion_tokens)
        if self._frontend_stops and output.finish_reason == "stop":
            # The frontend ends a request early only if it has found the end of every choice itself. Otherwise
            # it waits for the choices that run on past a stop string. So let it find this stop token too.
            yield chunk
            chunk = {"index": output.index, "token_ids": []}
        yield chunk | self._ending(output) if output.finish_reason else chunk

    def handoff(self, output: Output) -> Chunk:
        """Return prefill's only chunk. The frontend calls decode only after the finish reason "length"."""
        return {
            "index": 0,
            "token_ids": output.token_ids,
            "finish_reason": "length",
            "completion_usage": self._usage(output, 1),
            "disaggregated_params": output.kv_transfer_params,
        }

    def _ending(self, output: Output) -> Chunk:
        ending: Chunk = {
            "finish_reason": "cancelled" if output.finish_reason == "abort" else output.finish_reason,
            "completion_usage": self._usage(output, self._completion_tokens),
        }
        if self._prompt_logprobs is not None:
            scored = map(_prompt_entry, self._prompt[1:], self._prompt_logprobs)
            ending["engine_data"] = {"prompt_logprobs": [None, *scored]}
        return ending

    def _usage(self, output: Output, completion_tokens: int) -> dict[str, Any]:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": completion_tokens,
            "total_tokens": len(self._prompt) + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": output.cached_tokens},
        }


def _logprob_fields(scores: list[Logprobs]) -> Chunk:
    """The frontend fills in the text of each alternative whose `token` is None."""
    alternatives = [
        [
            {"rank": rank, "token_id": token, "token": None, "logprob": logprob}
            for rank, (token, logprob) in enumerate(zip(score.top_ids, score.top_logprobs, strict=True), 1)
        ]
        for score in scores
    ]
    return {"log_probs": [score.logprob for score in scores], "top_logprobs": alternatives}


def _prompt_entry(token: int, score: Logprobs) -> dict[str, Any]:
    entries = ranked(token, score).items()
    return {str(each): {"logprob": logprob, "rank": rank} for each, (logprob, rank) in entries}
