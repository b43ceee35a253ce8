"""The arguments of `generate`, `chat` and `embed`, in our spellings and in vLLM's."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

from atomlike.errors import RequestError
from atomlike.protocol.sampling import SamplingParams

Prompt = str | Sequence[int] | Mapping[str, Any]
T = TypeVar("T")

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt")


class PromptParts(NamedTuple):
    content: Any  # This is the text or the ids, which have not been checked yet.
    text: str | None
    cache_salt: str | None


def read_prompt(prompt: Any, cache_salt: str | None = None) -> PromptParts:
    """A prompt may be a dict, as in vLLM. If that has both a text and ids, the ids are used."""
    if not isinstance(prompt, Mapping):
        return PromptParts(prompt, prompt if isinstance(prompt, str) else None, cache_salt)
    for key, value in prompt.items():
        if key not in _PROMPT_KEYS and value is not None and not (isinstance(value, dict) and not value):
            raise RequestError("prompt", f"has the key {key!r:.80}; supported: {', '.join(_PROMPT_KEYS)}")
    text, ids, own_salt = map(prompt.get, _PROMPT_KEYS)
    if text is None and ids is None:
        raise RequestError("prompt", "needs the key 'prompt' or 'prompt_token_ids'")
    if None not in (own_salt, cache_salt) and own_salt != cache_salt:
        raise RequestError("cache_salt", "differs from the one in the prompt")
    return PromptParts(
        text if ids is None else ids, text if isinstance(text, str) else None, own_salt or cache_salt
    )


def as_batch(prompts: Any) -> Sequence[Any]:
    """`prompts` is one prompt, or a list of them."""
    is_single = isinstance(prompts, str | bytes | Mapping) or (
        len(prompts) and isinstance(prompts[0], Integral)
    )
    return [prompts] if is_single else prompts


def either(params: T | None, sampling_params: T | None) -> T | None:
    if params is not None and sampling_params is not None:
        raise TypeError("`sampling_params` is another name for `params`; give only one")
    given = sampling_params if params is None else params
    for each in given if isinstance(given, Sequence) else [given]:
        if each is not None and not isinstance(each, SamplingParams):
            raise TypeError(f"the parameters must be a SamplingParams, not {type(each).__name__}")
    return given
