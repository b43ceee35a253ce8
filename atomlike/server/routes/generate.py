"""/generate, SGLang's native route."""

import io
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

from msgspec import Struct, field

from atomlike.errors import RequestError
from atomlike.frontend.input_processor import InputProcessor, is_prefill_only
from atomlike.frontend.output_budget import check_output_size, token_bytes
from atomlike.frontend.outputs import Update
from atomlike.frontend.truncation import Truncation
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.fields import BaseRequest, SamplingFields, Schema
from atomlike.server.json_list import JsonList
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts, split_batch
from atomlike.server.reply import Json, ReplyWriter, event, finite
from atomlike.text.grammar import Constraint, ConstraintKind, only_constraint

DEFAULT_MAX_NEW_TOKENS = 128  # This is SGLang's default.
# A chunk repeats its whole choice, so a chunk for every token would cost the square of the choice's length.
# A choice is therefore sent only once it has a new token for each this many bytes of its size.
_CHUNK_BYTES_PER_TOKEN = 256 << 10


class GenerateParams(SamplingFields, kw_only=True):
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    use_remaining_context: bool = False  # With this, `max_new_tokens` has no default.
    json_schema: Schema | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    ebnf: str | None = None


class GenerateRequest(BaseRequest, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: GenerateParams = field(default_factory=GenerateParams)
    return_logprob: bool = False
    top_logprobs_num: int = 0
    logprob_start_len: int = -1  # Logprobs are returned from this prompt token on, or for none if it is -1.
    require_reasoning: bool = False  # This asks that a constraint bind only what follows the reasoning.
    return_text_in_logprobs: bool = False

    def prompt_truncation(self, inputs: InputProcessor) -> Truncation | None:
        sampling = _sampling(self)
        return inputs.truncation(sampling.get("truncate_prompt_tokens"), sampling.get("truncation_side"))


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
    return request.sampling() | own.sampling() | renamed | {"_allow_no_tokens": True}


def _logprob_start(request: GenerateRequest, max_tokens: int | None) -> int:
    """With no output to score, logprobs can only mean the prompt's. SGLang's `select` relies on that."""
    return max(request.logprob_start_len, 0) if max_tokens == 0 else request.logprob_start_len


def prepare(inputs: InputProcessor, request: GenerateRequest) -> PreparedRequest[GenerateOptions]:
    if request.text is not None and request.input_ids is not None:
        raise RequestError("input_ids", "cannot be used together with text")
    name, prompt = ("text", request.text) if request.input_ids is None else ("input_ids", request.input_ids)
    given = split_batch(prompt, name)
    encode = partial(inputs.encode, field="text", truncation=request.prompt_truncation(inputs))
    prompts, name = find_prompts(inputs, request, given, name, encode)
    own, kinds = request.sampling_params, get_args(ConstraintKind)
    candidates = [Constraint(kind, getattr(own, kind), _NAMES[kind]) for kind in kinds]
    constraint = only_constraint([*candidates, Constraint("grammar", own.ebnf, _NAMES["ebnf"])])
    if constraint and request.require_reasoning:
        raise RequestError("require_reasoning", "is not supported by this route; use /v1/chat/completions")
    sampling, names = _sampling(request), _NAMES | {"prompt": name}
    start = _logprob_start(request, sampling.get("max_tokens"))
    if request.return_logprob:
        sampling["logprobs"] = request.top_logprobs_num
        sampling["prompt_logprobs"] = request.top_logprobs_num if start >= 0 else None
    batch = make_batch(
        inputs,
        request,
        prompts,
        sampling,
        names,
        constraint=constraint,
        default_max_tokens=None if own.use_remaining_context else DEFAULT_MAX_NEW_TOKENS,
    )
    several = given is prompt or batch[0].request.params.n > 1
    # A router reads the ticket from the top level of a prefill reply, so that reply is never a list.
    as_list = several and not is_prefill_only(request.kv_transfer_params)
    options = GenerateOptions(as_list, start, request.return_text_in_logprobs)
    echo_bytes = _echo_bytes(prompts, batch[0].request.params, start)
    return make_prepared(inputs, request, batch, names, options, echo_bytes=echo_bytes, cumulative=True)


def _echo_bytes(prompts: list[bytes], params: SamplingParams, start: int) -> int:
    """The engine scores the whole of each prompt once, and every choice repeats the part from `start` on."""
    if params.prompt_logprobs is None:
        return 0
    count = sum(max(length, params.n * (length - start)) for length in map(count_ids, prompts))
    nbytes = count * token_bytes(params.prompt_logprobs)
    check_output_size("logprob_start_len", nbytes, "ask for fewer choices or logprobs, or send fewer prompts")
    return nbytes


class _ChoiceSoFar:
    def __init__(self, index: int, meta: Json) -> None:
        self.index = index
        self.meta = meta
        self.text = io.StringIO(newline="")
        self.ids = JsonList()
        self.last_id: int | None = None
        self.logprobs: defaultdict[str, JsonList] = defaultdict(JsonList)  # by their key in `meta_info`
        self.length = self.num_sent = 0

    def size(self) -> int:
        return self.text.tell() + sum(len(each.encoded) for each in (self.ids, *self.logprobs.values()))


class GenerateWriter(ReplyWriter[GenerateOptions]):
    """As in SGLang, each chunk holds all of its choice so far."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._started = time.monotonic()
        self._so_far: dict[int, _ChoiceSoFar] = {}

    def chunk(self, update: Update) -> bytes:
        extra = self.ticket() if self._so_far else self.prompt_ids() | self.ticket()
        choice = self._advance(update)
        allowed = max(choice.length - choice.num_sent, 1) * _CHUNK_BYTES_PER_TOKEN
        if choice.num_sent and not update.finish_reason and choice.size() > allowed:
            return b""
        choice.num_sent = choice.length
        return event(self._json(choice) | extra)

    def whole(self, choices: list[Update]) -> Json | list[Json]:
        written = []
        for update in choices:
            written.append(self._json(self._advance(update)))
            del self._so_far[update.index]
        written[0] |= self.prompt_ids() | self.ticket()
        return written if self.options.as_list else written[0]

    def _json(self, choice: _ChoiceSoFar) -> Json:
        logprobs = {name: entries.fragment() for name, entries in choice.logprobs.items()}
        return ({"text": choice.text.getvalue()} if self.tokenizer else {}) | {
            "output_ids": choice.ids.fragment(),
            "index": choice.index,
            "meta_info": choice.meta | logprobs,
        }

    def _advance(self, update: Update) -> _ChoiceSoFar:
        """Add an update to its choice."""
        choice = self._so_far.get(update.index) or self._so_far.setdefault(update.index, self._begin(update))
        meta = choice.meta
        choice.text.write(update.text)
        choice.ids.extend(update.token_ids)
        choice.last_id = update.token_ids[-1] if update.token_ids else choice.last_id
        choice.length += len(update.token_ids)
        meta["completion_tokens"] = choice.length
        meta["cached_tokens"] = self.processors[update.index // self.params.n].cached_tokens or 0
        if self.params.logprobs is not None:
            self._score(choice, "output", update.token_ids, update.logprobs or [])
        if update.finish_reason == "length":
            meta["finish_reason"] = {"type": "length", "length": choice.length}
        elif update.finish_reason == "abort":
            meta["finish_reason"] = {"type": "abort"}
        elif update.finish_reason:
            meta["finish_reason"] = {"type": "stop", "matched": update.stop_string or choice.last_id}
        if update.finish_reason:
            meta["e2e_latency"] = time.monotonic() - self._started
        return choice

    def _begin(self, update: Update) -> _ChoiceSoFar:
        prompt = unpack_ids(self.prepared.batch[update.index // self.params.n].request.prompt)
        choice = _ChoiceSoFar(
            update.index, {"id": self.id, "finish_reason": None, "prompt_tokens": len(prompt)}
        )
        if update.prompt_logprobs is not None:
            start = self.options.logprob_start_len
            scores = update.prompt_logprobs[start - 1 :] if start else [None, *update.prompt_logprobs]
            self._score(choice, "input", prompt[start:].tolist(), scores)
        return choice

    def _score(
        self, choice: _ChoiceSoFar, side: str, ids: list[int], scores: Sequence[Logprobs | None]
    ) -> None:
        def entry(token: int, logprob: float | None) -> list[Any]:
            name = self.token_name(token) if self.options.return_text_in_logprobs else None
            return [None if logprob is None else finite(logprob), token, name]

        taken = (
            entry(token, score.logprob if score else None) for token, score in zip(ids, scores, strict=False)
        )
        choice.logprobs[f"{side}_token_logprobs"].extend(taken)
        if self.params.logprobs:
            top = (list(map(entry, score.top_ids, score.top_logprobs)) if score else None for score in scores)
            choice.logprobs[f"{side}_top_logprobs"].extend(top)
