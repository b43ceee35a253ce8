"""/v1/completions, OpenAI's route for plain text."""

from itertools import accumulate

from msgspec import Struct

from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.fields import OpenAIRequest
from atomlike.server.prepared import PreparedRequest, make_batch, make_prepared
from atomlike.server.prompts import find_prompts, split_batch
from atomlike.server.reply import Json, OpenAIOptions, OpenAIWriter, finite
from atomlike.text.detokenizer import Detokenizer

DEFAULT_MAX_TOKENS = 16  # This is OpenAI's default.


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[int | str | list[int]] | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Echo(Struct, frozen=True):
    """A prompt as text, and the offset in that text at which each of its tokens starts."""

    text: str
    offsets: list[int]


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
    echoes = None
    if request.echo:
        inputs.check_inline_budget(sum(map(len, prompts)))
        echoes = [_echo(inputs, *pair) for pair in zip(prompts, given or [None], strict=True)]
    return make_prepared(inputs, request, batch, names, CompletionOptions(request.include_usage(), echoes))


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
        ids = update.token_ids
        scores: list[Logprobs | None] = list(update.logprobs or ())
        offsets = [len(echo.text if echo else "") + offset for offset in update.offsets or [0] * len(ids)]
        if echo and first:
            ids = unpack_ids(self.prepared.batch[update.index // self.params.n].request.prompt).tolist() + ids
            scores = [None, *(update.prompt_logprobs or ()), *scores]
            offsets = echo.offsets + offsets
        return {
            "tokens": [self.token_name(token) for token in ids],
            "token_logprobs": [None if score is None else finite(score.logprob) for score in scores],
            "top_logprobs": [self._top(token, score) for token, score in zip(ids, scores, strict=False)],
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
