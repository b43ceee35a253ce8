"""/v1/completions, OpenAI's route for plain text."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import orjson
from msgspec import Struct

from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.output_budget import check_output_size
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids, unpack_ids
from atomlike.server.fields import ChoicesRequest
from atomlike.server.json_list import JsonList
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts, split_batch
from atomlike.server.reply import Json, finite
from atomlike.server.routes.openai_writer import (
    SIZE_ADVICE,
    OpenAIOptions,
    OpenAIWriter,
    prompt_logprobs_bytes,
    shared_options,
)
from atomlike.text.detokenizer import Detokenizer

DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: str | list[int | str | list[int]] | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Echo(Struct, frozen=True):
    """A prompt as text, and the offset in that text at which each of its tokens starts."""

    text: str
    offsets: list[int]  # It is empty unless the request asks for logprobs.


class CompletionOptions(OpenAIOptions, frozen=True, kw_only=True):
    echoes: list[Echo] | None  # With `echo`, there is one for each prompt.


def prepare(inputs: InputProcessor, request: CompletionRequest) -> PreparedRequest[CompletionOptions]:
    truncation = request.prompt_truncation(inputs)
    encode = partial(
        inputs.encode, field="prompt", add_special_tokens=request.add_special_tokens, truncation=truncation
    )
    given = split_batch(request.prompt, "prompt")
    prompts, field = find_prompts(inputs, request, given, "prompt", encode)
    echo_logprobs = request.logprobs if request.echo else None
    scored = [count for count in (request.prompt_logprobs, echo_logprobs) if count is not None]
    sampling = request.sampling() | {
        "logprobs": request.logprobs,
        "prompt_logprobs": max(scored, default=None),
        "_allow_no_tokens": request.echo,
    }
    names = {"prompt": field, **request.field_names()}
    batch = make_batch(
        inputs,
        request,
        prompts,
        sampling,
        names,
        constraint=request.constraint(),
        default_max_tokens=DEFAULT_MAX_TOKENS,
    )
    params, echoes = batch[0].request.params, None
    nbytes = prompt_logprobs_bytes("prompt_logprobs", batch, request.prompt_logprobs, params.n)
    if request.echo:
        nbytes += prompt_logprobs_bytes("echo", batch, echo_logprobs, params.n)
        # A text that may have been cut is echoed from the ids that are left of it.
        texts = [
            None if truncation and count_ids(prompt) == truncation.length else text
            for prompt, text in zip(prompts, given or [None], strict=True)
        ]
        echoes, nbytes = _echoes(inputs, prompts, texts, params, nbytes)
    options = CompletionOptions(echoes=echoes, **shared_options(request, request.prompt_logprobs))
    return make_prepared(
        inputs, request, batch, names, options, echo_bytes=nbytes, prompt_ids_in_choices=True
    )


def _echoes(
    inputs: InputProcessor, prompts: list[bytes], given: list[Any], params: SamplingParams, nbytes: int
) -> tuple[list[Echo], int]:
    """Return each prompt's echo, and `nbytes` plus the output that they come to in all of the choices."""
    inputs.check_inline_budget(sum(map(len, prompts)))
    echoes = []
    for prompt, text in zip(prompts, given, strict=True):
        echo = _echo(inputs, prompt, text)
        echoes.append(Echo(echo.text, []) if params.logprobs is None else echo)
        nbytes += 2 * params.n * len(orjson.dumps(echo.text))  # A choice has it as text, and then as JSON.
        check_output_size("echo", nbytes, SIZE_ADVICE)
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
        return choice | self.prompt_logprobs(update) if first else choice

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
        likeliest = zip(score.top_ids[: self.params.logprobs], score.top_logprobs, strict=False)
        for other, logprob in (*likeliest, (token, score.logprob)):
            top.setdefault(self.token_name(other), finite(logprob))
        return top
