"""Structured output: grammars compile on a thread, and then give each choice a mask per token."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import Any

from atomlike.engine.structured_output.trial import Trial
from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import Grammar

_MESSAGE_LENGTH = 500
_CACHED = 32  # compiled grammars; an agent sends the same tools with every turn
_STACK_BYTES = 128 << 20  # well above what the trial had


def _reason(parser: Any) -> str:
    reason = parser.get_error().removesuffix("\n<non-verbose/>")[:_MESSAGE_LENGTH]
    return "allows no token here" if reason == "NoExtensionBias" else reason


class Matcher:
    """One choice's place in its grammar. Stop ids are masked until the value is complete, and after that
    until `floor` tokens exist, unless the grammar has nothing else left."""

    def __init__(self, compiled: Any, stops: frozenset[int], floor: int) -> None:
        self._parser = compiled.deep_copy()
        self._stops = stops
        self._stop_bits = sum(1 << token for token in stops)
        self._owed = floor

    @property
    def error(self) -> str | None:
        if not self._parser.is_error():
            return None
        return f"the grammar could not go on: {_reason(self._parser)}"

    def advance(self, token: int) -> bool:
        """False if the choice must end here: on an error, or when complete with no stop id to say so."""
        self._owed -= 1
        return self._parser.consume_token(token) and bool(self._stops or not self._parser.is_stopped())

    def allows(self, token: int) -> bool:
        return bool(int.from_bytes(self._mask(self._parser, self._owed), "little") >> token & 1)

    def trim(self, drafts: list[int]) -> list[int]:
        """The leading drafts that the grammar can go on from."""
        drafts = list(takewhile(lambda token: token not in self._stops, drafts))
        return drafts[: self._parser.validate_tokens(drafts)] if drafts else []

    def masks(self, drafts: list[int]) -> list[bytes]:
        """For the next token, and for the one after each draft."""
        masks = [self._mask(self._parser, self._owed)]
        if drafts:
            ahead = self._parser.deep_copy()  # an error is for good, and a draft must not cause one
            for taken, token in enumerate(drafts, 1):
                ahead.consume_token(token)
                masks.append(self._mask(ahead, self._owed - taken))
        return masks

    def _mask(self, parser: Any, owed: int) -> bytes:
        raw = parser.compute_bitmask()
        if parser.is_error():
            return bytes(len(raw))
        allowed = int.from_bytes(raw, "little") & ~self._stop_bits
        if parser.is_accepting() and (owed <= 0 or not allowed):
            allowed |= self._stop_bits
        return allowed.to_bytes(len(raw), "little") if allowed else raw  # the grammar names a stop id itself


class Grammars:
    """Compiles off the step loop. llguidance releases the GIL while it works."""

    def __init__(self, load_tokenizer: Callable[[], Any]) -> None:
        self._load_tokenizer = load_tokenizer  # gives an LLTokenizer; slow, so left until it is needed
        self._tokenizer: Any = None
        self._trial = Trial()
        self._compile_once = functools.lru_cache(_CACHED)(self._compile)
        self._thread = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        self._thread.submit(int)  # starts the thread
        threading.stack_size(usual)

    def compile(self, grammar: Grammar) -> Future[Any]:
        """The result is for `Matcher`. The only exception is RequestError."""
        return self._thread.submit(self._compile_once, grammar)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._trial.close()

    def _compile(self, grammar: Grammar) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        try:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
        except Exception as error:
            raise RequestError(
                grammar.field, f"this model's tokenizer cannot drive a grammar: {error}"
            ) from None
        try:
            survives = self._trial.survives(grammar.source, self._tokenizer.vocab_size)
        except OSError as error:
            raise RequestError(None, f"cannot start a process to try the grammar in: {error}", 503) from None
        if not survives:
            raise RequestError(grammar.field, "is too large or too deeply nested to compile")
        limits = LLParserLimits(verbose_errors=False)
        parser = LLMatcher(self._tokenizer, grammar.source, log_level=0, limits=limits)
        parser.compute_bitmask()  # some faults show only now, and the first mask is the slowest
        if parser.is_error():
            raise RequestError(grammar.field, _reason(parser))
        return parser
