"""Turns texts and token ids into embedding requests for the engine."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from atomlike.errors import RequestError
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest, replace_surrogates
from atomlike.frontend.validation import check_encodable
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.executor import context_length
from atomlike.protocol.pooling import PoolingParams
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import ID_BYTES, count_ids

_NO_SAMPLING = SamplingParams()
# A long text is cut before it is tokenized. The cut is this many tokens past those that are kept, so that
# it cannot change them.
_SPARE_TOKENS = 64
_CHARACTERS_PER_TOKEN = 4  # This is only a first guess.


class EmbeddingOptions(Struct, kw_only=True):
    """The keywords of `embed`, which are also fields of /v1/embeddings."""

    dimensions: int | None = None
    normalize: bool | None = None  # By default, the checkpoint decides.
    truncate_prompt_tokens: int | None = None  # -1 stands for the context length.
    truncation_side: Literal["left", "right"] = "right"  # This is the end that is cut off.
    add_special_tokens: bool = True


class EmbeddingInputs:
    """Checks one call's options, and then makes a request of each of its prompts."""

    def __init__(self, inputs: InputProcessor, options: EmbeddingOptions, field: str) -> None:
        """Errors in a prompt are blamed on `field`."""
        info = inputs.info
        if isinstance(info.pooling, str):
            raise RequestError("model", f"cannot embed here, because {info.pooling}")
        self._inputs, self._options, self._field = inputs, options, field
        self._context = context_length(info)
        self.dimensions = _count("dimensions", options.dimensions, info.hidden_size) or info.hidden_size
        limit = self._context if options.truncate_prompt_tokens == -1 else options.truncate_prompt_tokens
        self._keep = _count("truncate_prompt_tokens", limit, self._context)
        if options.truncation_side not in ("left", "right"):
            raise RequestError("truncation_side", "must be 'left' or 'right'")
        normalize = info.pooling.normalize if options.normalize is None else bool(options.normalize)
        self._pooling: PoolingParams = replace(info.pooling, dimensions=self.dimensions, normalize=normalize)

    def process(
        self, prompts: Any, cache_salt: str | None = None, data_parallel_rank: int | None = None
    ) -> list[ProcessedRequest]:
        """`prompts` is one prompt, or a list of them."""
        if isinstance(prompts, str | bytes | Mapping) or (len(prompts) and isinstance(prompts[0], Integral)):
            prompts = [prompts]
        batch = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                batch.append(self.process_one(prompt, cache_salt, data_parallel_rank))
        return batch

    def process_one(
        self, prompt: Any, cache_salt: str | None = None, data_parallel_rank: int | None = None
    ) -> ProcessedRequest:
        check_encodable("cache_salt", cache_salt, str | None)
        if isinstance(prompt, bytes | bytearray):
            raise RequestError(self._field, "must be a string or a list of token ids")
        if isinstance(prompt, str):
            packed = self._encode(prompt)
        else:
            packed = self._truncate(self._inputs.pack(prompt, self._field), self._keep)
        if not packed:
            raise RequestError(self._field, "has no tokens")
        if (length := count_ids(packed)) > self._context:
            reason = f"has {length} tokens, and the maximum context length is {self._context}"
            raise RequestError(self._field, f"{reason}; truncate_prompt_tokens=-1 cuts it to fit")
        request = EngineCoreRequest(
            prompt=packed, params=_NO_SAMPLING, cache_salt=cache_salt or "", pooling=self._pooling
        )
        return ProcessedRequest(request, data_parallel_rank=data_parallel_rank)

    def _encode(self, text: str) -> bytes:
        """Truncation spares the special tokens around a text, as the last may be the one that is pooled."""
        inputs, field, keep = self._inputs, self._field, self._keep
        tokenizer = inputs.require_tokenizer(field)
        before, after = tokenizer.special_frame if self._options.add_special_tokens else ([], [])
        if keep is None:
            body = inputs.encode(text, field, add_special_tokens=False)
        elif keep > (num_special := len(before) + len(after)):
            body = self._encode_part(text, keep - num_special)
        else:
            reason = f"leaves no room for text beside the tokenizer's {num_special} special tokens"
            raise RequestError("truncate_prompt_tokens", reason)
        return inputs.pack(before, field) + body + inputs.pack(after, field)

    def _encode_part(self, text: str, keep: int) -> bytes:
        """The tokens that truncation keeps. The work grows with their number, and not with the whole text."""
        tokenizer = self._inputs.require_tokenizer(self._field)
        size = (keep + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
        while True:
            part = text[:size] if self._options.truncation_side == "right" else text[-size:]
            self._inputs.check_inline_budget(len(part))
            ids = tokenizer.encode(replace_surrogates(part))
            if len(part) == len(text) or len(ids) >= keep + _SPARE_TOKENS:
                return self._truncate(self._inputs.pack(ids, self._field), keep)
            size *= 2

    def _truncate(self, packed: bytes, keep: int | None) -> bytes:
        if keep is None:
            return packed
        nbytes = keep * ID_BYTES
        return packed[:nbytes] if self._options.truncation_side == "right" else packed[-nbytes:]


def _count(field: str, value: object, most: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise RequestError(field, f"must be a whole number from 1 to {most} for this model")
    return int(value)
