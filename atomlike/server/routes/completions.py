"""/v1/completions, OpenAI's route for plain text."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import orjson
from msgspec import Struct

from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.output_budget import check_output_size, token_bytes
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.fields import OpenAIRequest
from atomlike.server.json_list import JsonList
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts, split_batch
from atomlike.server.reply import Json, finite
from atomlike.server.routes.openai_writer import OpenAIOptions, OpenAIWriter
from atomlike.text.detokenizer import Detokenizer

DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.
_ECHO_ADVICE = "ask for fewer choices or logprobs, or send fewer prompts"


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[int | str | list[int]] | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Echo(Struct, frozen=True):
    """A prompt as text, and the offset in that text at which each of its tokens starts."""

    text: str
    offsets: list[int]  # It is empty unless the request asks for logprobs.


class CompletionOptions(OpenAIOptions, frozen=True):
    echoes: list[Echo] | None  # With `echo`, there is one for each prompt.


def prepare(inputs: InputProcessor, request: CompletionRequest) -> PreparedRequest[CompletionOptions]:
    def encode(text: str) -> bytes:
        return inputs.encode(text, "prompt", add_special_tokens=request.add_special_tokens)

    given = split_batch(request.prompt, "prompt")
    prompts, field = find_prompts(inputs, request, given, "prompt", encode)
    sampling = request.sampling()
    sampling["logprobs"] = request.logprobs
    if request.echo:
        # The engine accepts max_tokens=0 only with prompt logprobs, so ask for them even if none are shown.
        sampling["prompt_logprobs"] = (
            request.logprobs or 0 if sampling.get("max_tokens") == 0 else request.logprobs
        )
    names = {"prompt": field, "prompt_logprobs": "logprobs", **request.field_names()}
    batch = make_batch(
        inputs,
        request,
        prompts,
        sampling,
        names,
        constraint=request.constraint(),
        default_max_tokens=DEFAULT_MAX_TOKENS,
    )
    echoes, echo_bytes = None, 0
    if request.echo:
        echoes, echo_bytes = _echoes(inputs, prompts, given or [None], batch[0].request.params)
    options = CompletionOptions(request.include_usage(), echoes)
    return make_prepared(inputs, request, batch, names, options, echo_bytes=echo_bytes)


def _echoes(
    inputs: InputProcessor, prompts: list[bytes], given: list[Any], params: SamplingParams
) -> tuple[list[Echo], int]:
    """Return each prompt's echo, and how much output they come to, since every choice repeats its prompt."""
    nbytes = 0
    if params.prompt_logprobs is not None:
        copies = 1 if params.logprobs is None else params.n
        nbytes = copies * sum(map(count_ids, prompts)) * token_bytes(params.prompt_logprobs)
        check_output_size("echo", nbytes, _ECHO_ADVICE)
    inputs.check_inline_budget(sum(map(len, prompts)))
    echoes = []
    for prompt, text in zip(prompts, given, strict=True):
        echo = _echo(inputs, prompt, text)
        echoes.append(Echo(echo.text, []) if params.logprobs is None else echo)
        nbytes += 2 * params.n * len(orjson.dumps(echo.text))  # A choice has it as text, and then as JSON.
        check_output_size("echo", nbytes, _ECHO_ADVICE)
    return echoes, nbytes


def _echo(inputs: InputProcessor, prompt: bytes, given: object) -> Echo:
    ids = unpack_ids(prompt).tolist()
    if inputs.tokenizer is None:
        return Echo("", [0] * len(ids))
    pieces = list(map(Detokenizer(inputs.tokenizer).push, ids))
    decoded = "".join(pieces)
    text = given if isinstance(given, str) else decoded
    # The tokenizer may have put BOS and a space before the text. They take up no characters of the echo.
    added = len(decoded) - len(text) if decoded.endswith(text) else 0
    starts = accumulate(map(len, pieces[:-1]), initial=-added)
    return Echo(text, [min(max(start, 0), len(text)) for start in starts])


class CompletionWriter(OpenAIWriter[CompletionOptions]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._echoed: dict[int, dict[str, JsonList]] = {}  # Each prompt's logprobs, which its choices share.

    def choice(self, update: Update, *, first: bool) -> Json:
        choice: Json = {
            "index": update.index,
            "text": update.text,
            "logprobs": None,
            "finish_reason": update.finish_reason,
        }
        if self.prepared.return_token_ids:
            choice["token_ids"] = update.token_ids
        echo = self.options.echoes and self.options.echoes[update.index // self.params.n]
        if echo and first:
            choice["text"] = echo.text + update.text
        if self.params.logprobs is not None:
            choice["logprobs"] = self._logprobs(update, echo or None, first)
        return choice

    def _logprobs(self, update: Update, echo: Echo | None, first: bool) -> Json:
        shift = len(echo.text) if echo else 0
        offsets = (shift + offset for offset in update.offsets or [0] * len(update.token_ids))
        columns = self._columns(update.token_ids, update.logprobs or (), offsets)
        before = self._echoed_columns(update, echo) if echo and first else {}
        return {name: JsonList(items, before.get(name)).fragment() for name, items in columns.items()}

    def _echoed_columns(self, update: Update, echo: Echo) -> dict[str, JsonList]:
        number = update.index // self.params.n
        columns = self._echoed.get(number)
        if columns is None:
            ids = unpack_ids(self.prepared.batch[number].request.prompt).tolist()
            lazy = self._columns(ids, [None, *(update.prompt_logprobs or ())], echo.offsets)
            columns = {name: JsonList(items) for name, items in lazy.items()}
            if update.prompt_logprobs is not None:  # A choice that is being replayed has none.
                self._echoed[number] = columns
        return columns

    def _columns(
        self, ids: list[int], scores: Sequence[Logprobs | None], offsets: Iterable[int]
    ) -> dict[str, Iterable[Any]]:
        return {
            "tokens": map(self.token_name, ids),
            "token_logprobs": (None if score is None else finite(score.logprob) for score in scores),
            "top_logprobs": map(self._top, ids, scores),
            "text_offset": offsets,
        }

    def _top(self, token: int, score: Logprobs | None) -> dict[str, float] | None:
        """Return the logprobs of the likeliest tokens and of the sampled one, by name."""
        if score is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in (*zip(score.top_ids, score.top_logprobs, strict=True), (token, score.logprob)):
            top.setdefault(self.token_name(other), finite(logprob))
        return top
