"""/v1/completions."""

from itertools import accumulate

from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.outputs import Update
from atomlike.protocol.plan import Logprobs
from atomlike.protocol.token_ids import unpack_ids
from atomlike.server.fields import OpenAIRequest
from atomlike.server.prepared import Echo, PreparedRequest, find_prompts, make_prepared, split_batch
from atomlike.server.reply import Json, OpenAIWriter, finite
from atomlike.text.detokenizer import Detokenizer

DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionRequest(OpenAIRequest, kw_only=True):
    prompt: str | list[int | str | list[int]] | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


def prepare(inputs: InputProcessor, request: CompletionRequest) -> PreparedRequest:
    def encode(text: str) -> bytes:
        return inputs.encode(text, "prompt", add_special_tokens=request.add_special_tokens)

    given = split_batch(request.prompt, "prompt")
    prompts, field = find_prompts(inputs, request, given, "prompt", encode)
    sampling = request.sampling()
    sampling["logprobs"] = request.logprobs
    if request.echo:  # with max_tokens=0 the engine needs something to compute, even if it is not shown
        sampling["prompt_logprobs"] = (
            request.logprobs or 0 if sampling.get("max_tokens") == 0 else request.logprobs
        )
    names = {"prompt": field, "prompt_logprobs": "logprobs", **request.names()}
    prepared = make_prepared(
        inputs, request, prompts, sampling, names, request.constraint(), None, DEFAULT_MAX_TOKENS
    )
    prepared.include_usage = bool(request.stream_options and request.stream_options.include_usage)
    if request.echo:
        inputs.check_inline_budget(sum(map(len, prompts)))
        prepared.echoes = [_echo(inputs, *pair) for pair in zip(prompts, given or [None], strict=True)]
    return prepared


def _echo(inputs: InputProcessor, prompt: bytes, given: object) -> Echo:
    ids = unpack_ids(prompt).tolist()
    if inputs.tokenizer is None:
        return Echo("", [0] * len(ids))
    pieces = list(map(Detokenizer(inputs.tokenizer).push, ids))
    spelt = "".join(pieces)
    text = given if isinstance(given, str) else spelt
    added = len(spelt) - len(text) if spelt.endswith(text) else 0  # BOS, and the space that may follow it
    starts = accumulate(map(len, pieces[:-1]), initial=-added)
    return Echo(text, [min(max(start, 0), len(text)) for start in starts])


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def choice(self, update: Update, *, first: bool) -> Json:
        choice: Json = {
            "index": update.index,
            "text": update.text,
            "logprobs": None,
            "finish_reason": update.finish_reason,
        }
        if self.prepared.token_ids:
            choice["token_ids"] = update.token_ids
        echo = self.prepared.echoes and self.prepared.echoes[update.index // self.params.n]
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
        """The likeliest tokens, and the one that was taken."""
        if score is None:
            return None
        top: dict[str, float] = {}
        for other, logprob in (*zip(score.top_ids, score.top_logprobs, strict=True), (token, score.logprob)):
            top.setdefault(self.token_name(other), finite(logprob))
        return top
