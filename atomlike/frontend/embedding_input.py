"""Turns texts and token ids into embedding requests for the engine."""

from functools import cached_property
from numbers import Integral
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from atomlike.errors import RequestError
from atomlike.frontend.batches import naming_prompt
from atomlike.frontend.call_arguments import as_batch, read_prompt
from atomlike.frontend.chat_input import ChatInput
from atomlike.frontend.input_processor import InputProcessor, ProcessedRequest
from atomlike.frontend.truncation import MAX_UNTRUNCATED
from atomlike.frontend.validation import check_encodable
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.executor import context_length
from atomlike.protocol.pooling import PoolingParams
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_ids import count_ids, unpack_ids


class EmbeddingOptions(Struct, kw_only=True):
    """The keywords of `embed`. The route has fields of the same names."""

    dimensions: int | None = None
    normalize: bool | None = None  # By default, the checkpoint decides.
    truncate_prompt_tokens: int | None = None  # -1 stands for the context length.
    truncation_side: Literal["left", "right"] | None = None  # This is the end that is cut off.
    add_special_tokens: bool = True
    priority: int = 0


class EmbeddingInputs:
    """Checks one call's options, and then makes a request of each of its prompts."""

    def __init__(self, inputs: InputProcessor, options: EmbeddingOptions, field: str) -> None:
        """Errors in a prompt are blamed on `field`."""
        info = inputs.info
        if isinstance(info.pooling, str):
            raise RequestError("model", f"cannot embed here, because {info.pooling}")
        self._inputs, self._field, self._add_special_tokens = inputs, field, options.add_special_tokens
        self._context = context_length(info)
        self.dimensions = _dimensions(options.dimensions, info.hidden_size)
        self._params = params = SamplingParams(
            truncate_prompt_tokens=options.truncate_prompt_tokens,
            truncation_side=options.truncation_side,
            priority=options.priority,
        )
        # No room need be left for output, and it is the end that is cut unless the call says otherwise.
        length = self._context if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        self._truncation = inputs.truncation(length, params.truncation_side or "right")
        normalize = info.pooling.normalize if options.normalize is None else bool(options.normalize)
        self._pooling: PoolingParams = replace(info.pooling, dimensions=self.dimensions, normalize=normalize)

    def process(
        self, prompts: Any, cache_salt: str | None = None, data_parallel_rank: int | None = None
    ) -> list[ProcessedRequest]:
        """`prompts` is one prompt, or a list of them."""
        prompts, batch = as_batch(prompts), []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                content, _, salt = read_prompt(prompt, cache_salt)
                batch.append(self.process_one(content, salt, data_parallel_rank))
        return batch

    def process_one(
        self, prompt: Any, cache_salt: str | None = None, data_parallel_rank: int | None = None
    ) -> ProcessedRequest:
        check_encodable("cache_salt", cache_salt, str | None)
        if isinstance(prompt, bytes | bytearray):
            raise RequestError(self._field, "must be a string or a list of token ids")
        if not isinstance(prompt, str):
            packed = self._inputs.pack(prompt, self._field)
            packed = self._truncation.apply(packed) if self._truncation else packed
        elif self._pooling.chat_template_kwargs is None or not self._add_special_tokens:
            packed = self._encode(prompt)
        else:
            packed = self._encode_message(prompt)
            packed = self._truncation.apply(packed, *self._template_lengths) if self._truncation else packed
        if not packed:
            raise RequestError(self._field, "has no tokens")
        if (length := count_ids(packed)) > self._context:
            reason = f"has {length} tokens, and the maximum context length is {self._context}"
            raise RequestError(self._field, f"{reason}; truncate_prompt_tokens=-1 cuts it to fit")
        request = EngineCoreRequest(
            prompt=packed, params=self._params, cache_salt=cache_salt or "", pooling=self._pooling
        )
        return ProcessedRequest(request, data_parallel_rank=data_parallel_rank)

    def _encode(self, text: str) -> bytes:
        """Truncation spares the special tokens around a text, as the last may be the one that is pooled."""
        inputs, field, truncation = self._inputs, self._field, self._truncation
        tokenizer = inputs.require_tokenizer(field)
        before, after = tokenizer.added_for_embedding if self._add_special_tokens else ([], [])
        body = inputs.encode(text, field, add_special_tokens=False, truncation=truncation)
        packed = inputs.pack(before, field) + body + inputs.pack(after, field)
        return truncation.apply(packed, len(before), len(after)) if truncation else packed

    def _encode_message(self, text: str) -> bytes:
        keywords = dict(self._pooling.chat_template_kwargs or {})
        conversation = ChatInput(
            messages=[{"role": "user", "content": text}],
            add_generation_prompt=bool(keywords.pop("add_generation_prompt", False)),
            chat_template_kwargs=keywords,
        )
        try:
            return self._inputs.encode_chat(conversation, limit=MAX_UNTRUNCATED if self._truncation else 0)
        except RequestError as error:
            raise RequestError(self._field, error.reason, error.status) from None

    @cached_property
    def _template_lengths(self) -> tuple[int, int]:
        """How many tokens the chat template puts before a text, and how many after it."""
        one, other = (unpack_ids(self._encode_message(text)).tolist() for text in "ab")
        return _num_shared(one, other), _num_shared(one[::-1], other[::-1])


def _num_shared(one: list[int], other: list[int]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


def _dimensions(value: object, most: int) -> int:
    if value is None:
        return most
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise RequestError("dimensions", f"must be a whole number from 1 to {most} for this model")
    return int(value)
