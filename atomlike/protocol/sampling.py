"""How one request's tokens are chosen, and when they end."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from msgspec import Struct
from msgspec.structs import force_setattr

from atomlike.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BIASES = 4096
MAX_ALLOWED_TOKEN_IDS = 1 << 20
MAX_BAD_WORDS = 1024
GREEDY_BELOW = 1e-5  # dividing logits by a smaller temperature could overflow
_INT32_MAX = 2**31 - 1

_WHOLE_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (0, _INT32_MAX),
    "min_tokens": (0, _INT32_MAX),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "truncate_prompt_tokens": (-1, _INT32_MAX),
    "priority": (-(2**63), 2**63 - 1),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs", "truncate_prompt_tokens")
_FLAGS = (
    "ignore_eos",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "detokenize",
    "spaces_between_special_tokens",
)
_REAL_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


class SamplingParams(Struct, frozen=True, kw_only=True):
    """Raises RequestError, naming the field, for a value that no model could accept."""

    n: int = 1
    max_tokens: int | None = None  # None: until the context is full. 0 needs `prompt_logprobs`
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 or -1: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: Sequence[str] = ()  # a lone string is one stop
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # alternatives to report beside each token; None: no logprobs
    prompt_logprobs: int | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # -1: to the context length, less one token for the output
    truncation_side: str | None = None  # where tokens are dropped: "left", which is the default, or "right"
    priority: int = 0  # a lower number is admitted sooner and preempted later
    detokenize: bool = True  # if false, the output has token ids and no text
    spaces_between_special_tokens: bool = True  # vLLM's scripts pass it; no space is ever added
    _allow_no_tokens: bool = False  # lets `max_tokens` be 0 in a request that only fills the prefix cache

    def __post_init__(self) -> None:
        # Values become plain Python ones, so that numpy scalars and the like can cross to the engine.
        for name, bounds in _WHOLE_RANGES.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                force_setattr(self, name, _whole(name, getattr(self, name), *bounds))
        for name, bounds in _REAL_RANGES.items():
            force_setattr(self, name, _real(name, getattr(self, name), *bounds))
        for name in _FLAGS:
            if getattr(self, name) not in (True, False):
                raise RequestError(name, "must be true or false")
            force_setattr(self, name, bool(getattr(self, name)))
        force_setattr(self, "top_k", min(self.top_k, _INT32_MAX))
        force_setattr(self, "stop", _strings("stop", self.stop, MAX_STOP_STRINGS))
        force_setattr(self, "bad_words", _strings("bad_words", self.bad_words, MAX_BAD_WORDS))
        force_setattr(self, "stop_token_ids", _ids("stop_token_ids", self.stop_token_ids, MAX_STOP_TOKEN_IDS))
        force_setattr(self, "logit_bias", _biases(self.logit_bias))
        if self.allowed_token_ids is not None:
            if not (allowed := _ids("allowed_token_ids", self.allowed_token_ids, MAX_ALLOWED_TOKEN_IDS)):
                raise RequestError("allowed_token_ids", "cannot be empty; leave it out to allow every token")
            force_setattr(self, "allowed_token_ids", allowed)
        if self.truncation_side not in (None, "left", "right"):
            raise RequestError("truncation_side", 'must be "left" or "right"')
        if self.stop and not self.detokenize:
            raise RequestError("stop", "is searched for in the text, so it needs detokenize to be true")
        if self.top_p == 0:
            raise RequestError("top_p", "must be above 0; for greedy sampling set temperature to 0")
        if self.max_tokens == 0 and self.prompt_logprobs is None and not self._allow_no_tokens:
            raise RequestError("max_tokens", "must be at least 1, unless the prompt's logprobs are asked for")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens", f"{self.min_tokens} is above max_tokens, {self.max_tokens}")


def _whole(field: str, value: object, low: float, high: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise RequestError(field, f"must be a whole number, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise RequestError(field, f"must be from {low} to {high}" if high < math.inf else f"must be >= {low}")
    return int(value)


def _real(field: str, value: object, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise RequestError(field, f"must be a number, not {type(value).__name__}")
    if value < low or not value <= high:  # NaN fails the second test
        raise RequestError(field, f"must be from {low:g} to {high:g}")
    return float(value)


def _items(field: str, values: object, most: int) -> tuple[object, ...]:
    if values is None:
        return ()
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise RequestError(field, f"must be a list, not {type(values).__name__}")
    items = tuple(values)
    if len(items) > most:
        raise RequestError(field, f"has {len(items)} entries; the limit is {most}")
    return items


def _all_within(values: Collection[Any], kind: type, low: float, high: float) -> bool:
    """Whether the values need no converting and are in range.

    The engine checks every request again when it decodes it, in its step loop. This test takes a small part
    of the time that checking thousands of values one by one would.
    """
    if set(map(type, values)) != {kind}:
        return False
    return bool(low <= min(values) and max(values) <= high) and not math.isnan(sum(values))


def _strings(field: str, given: object, most: int) -> tuple[str, ...]:
    strings = []
    for text in _items(field, [given] if isinstance(given, str) else given, most):
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
            raise RequestError(field, f"each entry must be a string of 1 to {MAX_STOP_LENGTH} characters")
        strings.append(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
    return tuple(strings)


def _ids(field: str, ids: object, most: int) -> tuple[int, ...]:
    items: Any = _items(field, ids, most)
    if _all_within(items, int, 0, _INT32_MAX):
        return tuple(items)
    return tuple(_whole(field, token, 0, _INT32_MAX) for token in items)


def _biases(biases: object) -> dict[int, float] | None:
    field = "logit_bias"
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise RequestError(field, "must map token ids to numbers")
    keys = _items(field, biases, MAX_BIASES)
    if _all_within(keys, int, 0, _INT32_MAX) and _all_within(biases.values(), float, -100, 100):
        return dict(biases)
    checked = {}
    for key in keys:
        is_json_key = isinstance(key, str) and key.removeprefix("-").isdecimal() and len(key) < 20
        token = _whole(field, int(str(key)) if is_json_key else key, 0, _INT32_MAX)
        checked[token] = _real(field, biases[key], -100, 100)
    return checked
