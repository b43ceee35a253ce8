"""/generate, SGLang's native route."""

import time
from typing import Any, get_args

from msgspec import Struct, field

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor, is_prefill_only
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.fields import BaseRequest, SamplingFields, Schema
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts, split_batch
from atomlike.server.reply import Json, ReplyWriter, event, finite
from atomlike.text.grammar import Constraint, ConstraintKind, only_constraint

DEFAULT_MAX_NEW_TOKENS = 128  # This is SGLang's default.


class GenerateParams(SamplingFields, kw_only=True):
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    json_schema: Schema | str | None = None
    regex: str | None = None
    choice: list[str] | None = None


class GenerateRequest(BaseRequest, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: GenerateParams = field(default_factory=GenerateParams)
    rid: str = ""
    return_logprob: bool = False
    top_logprobs_num: int = 0
    logprob_start_len: int = -1  # Logprobs are returned from this prompt token on, or for none if it is -1.
    return_text_in_logprobs: bool = False

    def reply_id(self) -> str:
        return self.request_id or self.rid[:256]


class GenerateOptions(Struct, frozen=True):
    as_list: bool  # Whether a reply that is not streamed is a list of choices.
    logprob_start_len: int
    return_text_in_logprobs: bool


# These map the names in `SamplingParams` to SGLang's.
_RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_NAMES = {name: f"sampling_params.{name}" for name in GenerateParams.__struct_fields__}
_NAMES |= {name: _NAMES[_RENAMED[name]] for name in ("max_tokens", "min_tokens")} | {
    "logprobs": "top_logprobs_num"
}


def _sampling(request: GenerateRequest) -> dict[str, Any]:
    """Merge the sampling fields. Routers put some at the top level, but those in `sampling_params` win."""
    own = request.sampling_params
    renamed = {
        name: getattr(own, theirs) for name, theirs in _RENAMED.items() if getattr(own, theirs) is not None
    }
    sampling = request.sampling() | own.sampling() | renamed
    if request.return_logprob:
        sampling["logprobs"] = request.top_logprobs_num
        sampling["prompt_logprobs"] = request.top_logprobs_num if request.logprob_start_len >= 0 else None
    return sampling


def prepare(inputs: InputProcessor, request: GenerateRequest) -> PreparedRequest[GenerateOptions]:
    if request.text is not None and request.input_ids is not None:
        raise RequestError("input_ids", "cannot be used together with text")
    name, prompt = ("text", request.text) if request.input_ids is None else ("input_ids", request.input_ids)
    given = split_batch(prompt, name)
    prompts, name = find_prompts(inputs, request, given, name, lambda text: inputs.encode(text, "text"))
    own, kinds = request.sampling_params, get_args(ConstraintKind)
    constraint = only_constraint([Constraint(kind, getattr(own, kind), _NAMES[kind]) for kind in kinds])
    sampling, names = _sampling(request), _NAMES | {"prompt": name}
    batch = make_batch(
        inputs,
        request,
        prompts,
        sampling,
        names,
        constraint=constraint,
        default_max_tokens=DEFAULT_MAX_NEW_TOKENS,
    )
    several = given is prompt or batch[0].request.params.n > 1
    # A router reads the ticket from the top level of a prefill reply, so that reply is never a list.
    as_list = several and not is_prefill_only(request.kv_transfer_params)
    options = GenerateOptions(as_list, request.logprob_start_len, request.return_text_in_logprobs)
    return make_prepared(inputs, request, batch, names, options)


class GenerateWriter(ReplyWriter[GenerateOptions]):
    """As in SGLang, each chunk holds all of its choice so far."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._started = time.monotonic()
        self._so_far: dict[int, Json] = {}

    def chunk(self, update: Update) -> bytes:
        extra = self.ticket() if self._so_far else self.prompt_ids() | self.ticket()
        return event(self._advance(update) | extra)

    def whole(self, choices: list[Update]) -> Json | list[Json]:
        first, *others = map(self._advance, choices)
        first |= self.prompt_ids() | self.ticket()
        return [first, *others] if self.options.as_list else first

    def _advance(self, update: Update) -> Json:
        """Add an update to its choice, and return the choice so far."""
        choice = self._so_far.get(update.index) or self._so_far.setdefault(update.index, self._begin(update))
        meta = choice["meta_info"]
        if self.tokenizer:
            choice["text"] += update.text
        choice["output_ids"] += update.token_ids
        meta["completion_tokens"] = len(choice["output_ids"])
        meta["cached_tokens"] = self.processors[update.index // self.params.n].cached_tokens or 0
        if self.params.logprobs is not None:
            self._score(meta, "output", update.token_ids, update.logprobs or [])
        if update.finish_reason == "length":
            meta["finish_reason"] = {"type": "length", "length": meta["completion_tokens"]}
        elif update.finish_reason:
            last = choice["output_ids"][-1] if choice["output_ids"] else None
            meta["finish_reason"] = {"type": "stop", "matched": update.stop_string or last}
        if update.finish_reason:
            meta["e2e_latency"] = time.monotonic() - self._started
        return choice

    def _begin(self, update: Update) -> Json:
        prompt = unpack_ids(self.prepared.batch[update.index // self.params.n].request.prompt)
        meta = {"id": self.id, "finish_reason": None, "prompt_tokens": len(prompt)}
        if update.prompt_logprobs is not None:
            start = self.options.logprob_start_len
            self._score(meta, "input", prompt[start:].tolist(), [None, *update.prompt_logprobs][start:])
        return ({"text": ""} if self.tokenizer else {}) | {
            "output_ids": [],
            "index": update.index,
            "meta_info": meta,
        }

    def _score(
        self, meta: Json, side: str, ids: list[int], scores: list[Logprobs] | list[Logprobs | None]
    ) -> None:
        def entry(token: int, logprob: float | None) -> list[Any]:
            name = self.token_name(token) if self.options.return_text_in_logprobs else None
            return [None if logprob is None else finite(logprob), token, name]

        taken = (
            entry(token, score.logprob if score else None) for token, score in zip(ids, scores, strict=False)
        )
        meta.setdefault(f"{side}_token_logprobs", []).extend(taken)
        if self.params.logprobs:
            top = (list(map(entry, score.top_ids, score.top_logprobs)) if score else None for score in scores)
            meta.setdefault(f"{side}_top_logprobs", []).extend(top)
