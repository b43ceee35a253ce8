"""The parts of a reply that /v1/completions and /v1/chat/completions share."""

import time
from abc import abstractmethod
from collections import Counter
from typing import Any, TypeVar

import orjson
from msgspec import Struct

from atomlike.frontend.completion_output import ranked
from atomlike.frontend.input_processor import ProcessedRequest, is_prefill_only
from atomlike.frontend.output_budget import check_output_size, token_bytes
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.fields import ChoicesRequest, StreamOptions
from atomlike.server.json_list import JsonList
from atomlike.server.reply import DONE, Json, ReplyWriter, event, finite

SIZE_ADVICE = "ask for fewer choices or logprobs, or send fewer prompts"


class OpenAIOptions(Struct, frozen=True, kw_only=True):
    include_usage: bool
    continuous_usage: bool
    tokens_as_ids: bool
    prompt_logprobs: int | None  # The engine may have been asked for more alternatives, for an echo.


def shared_options(request: ChoicesRequest, prompt_logprobs: int | None) -> dict[str, Any]:
    """Return the keywords of `OpenAIOptions`."""
    stream_options = request.stream_options or StreamOptions()
    return {
        "include_usage": stream_options.include_usage,
        "continuous_usage": stream_options.continuous_usage_stats,
        "tokens_as_ids": request.return_tokens_as_token_ids,
        # A prefill server passes them on in its ticket, and the decode server writes them out.
        "prompt_logprobs": None if is_prefill_only(request.kv_transfer_params) else prompt_logprobs,
    }


def prompt_logprobs_bytes(
    field: str, batch: list[ProcessedRequest], alternatives: int | None, copies: int
) -> int:
    """Return how much output the prompts' logprobs come to, or refuse the request if that is too much."""
    if alternatives is None:
        return 0
    nbytes = copies * sum(count_ids(each.request.prompt) for each in batch) * token_bytes(alternatives)
    check_output_size(field, nbytes, SIZE_ADVICE)
    return nbytes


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
        self._plain: set[int] = set()  # The template serves for these choices, until they end.
        self._lengths: Counter[int] = Counter()  # Only continuous usage counts each choice's tokens.
        self._scored_prompts: dict[int, orjson.Fragment] = {}

    @abstractmethod
    def choice(self, update: Update, *, first: bool) -> Json: ...

    def about_prompt(self, first: Update) -> Json:
        """Return the fields that the reply, or its first chunk, has beside its choices."""
        return self.prompt_ids()

    def chunk(self, update: Update) -> bytes:
        if update.index in self._plain and update.finish_reason is None:
            return self._template % orjson.dumps(self.choice(update, first=False))
        extra = self.ticket() if self.begun else self.about_prompt(update) | self.ticket()
        choice = self._full_choice(update, first=update.index not in self.begun)
        self.begun.add(update.index)
        if self.options.continuous_usage:
            extra["usage"] = self._usage_of_choice(update)
        else:
            self._plain.add(update.index)
        return event({**self._head, "choices": [choice], **extra})

    def closing(self) -> bytes:
        if not self.options.include_usage:
            return DONE
        return event({**self._head, "choices": [], "usage": self._usage()}) + DONE

    def whole(self, choices: list[Update]) -> Json:
        return {
            **self._head,
            "object": self.whole_object,
            "choices": [self._full_choice(update, first=True) for update in choices],
            "usage": self._usage(),
            **self.about_prompt(choices[0]),
            **self.ticket(),
        }

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self.options.tokens_as_ids else super().token_name(token)

    def prompt_logprobs(self, update: Update) -> Json:
        """Return vLLM's field of that name, if it was asked for and a choice's first update can fill it."""
        if self.options.prompt_logprobs is None or update.prompt_logprobs is None:
            return {}
        number = update.index // self.params.n
        if number not in self._scored_prompts:
            ids = unpack_ids(self.prepared.batch[number].request.prompt)[1:].tolist()
            entries = map(self._ranked, ids, update.prompt_logprobs)
            self._scored_prompts[number] = JsonList(entries, JsonList([None])).fragment()
        return {"prompt_logprobs": self._scored_prompts[number]}

    def _ranked(self, token: int, score: Logprobs) -> Json:
        """Return the prompt's token and then the likeliest ones, by their ids."""
        name = self.tokenizer.token_name if self.tokenizer else lambda _: None
        return {
            str(each): {"logprob": finite(logprob), "rank": rank, "decoded_token": name(each)}
            for each, (logprob, rank) in ranked(token, score, self.options.prompt_logprobs).items()
        }

    def _full_choice(self, update: Update, *, first: bool) -> Json:
        """Add the fields that only a choice's first or last chunk has."""
        choice, prepared = self.choice(update, first=first), self.prepared
        # A router reads a prefill reply's ids from its top level, and a second copy would only slow it down.
        if first and prepared.prompt_ids_json and not prepared.is_prefill_only:
            choice["prompt_token_ids"] = orjson.Fragment(
                prepared.prompt_ids_json[update.index // self.params.n]
            )
        if update.finish_reason:
            choice["stop_reason"] = update.stop_reason(self.params.stop_token_ids)
        return choice

    def _usage_of_choice(self, update: Update) -> Json:
        number = update.index // self.params.n
        self._lengths[update.index] += len(update.token_ids)
        prompt_tokens = count_ids(self.prepared.batch[number].request.prompt)
        return _usage(prompt_tokens, self._lengths[update.index], self.processors[number].cached_tokens or 0)

    def _usage(self) -> Json:
        cached_tokens = sum(processor.cached_tokens or 0 for processor in self.processors)
        return _usage(self.prompt_tokens, self.completion_tokens, cached_tokens)


def _usage(prompt_tokens: int, completion_tokens: int, cached_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
