"""Grammars compile on a thread, with llguidance, and then give each choice a bitmask for every token."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import Any

from atomlike.engine.structured_output.trial import GrammarTrial
from atomlike.errors import RequestError
from atomlike.protocol.engine_messages import Grammar

_MAX_ERROR_LENGTH = 500
_CACHED_GRAMMARS = 32  # an agent sends the same tools with every turn
_STACK_BYTES = 128 << 20  # far more than the trial process has, so whatever passed there fits here


def _error_of(parser: Any) -> str:
    reason = parser.get_error().removesuffix("\n<non-verbose/>")[:_MAX_ERROR_LENGTH]
    return "allows no token here" if reason == "NoExtensionBias" else reason


class GrammarMatcher:
    """One choice's position in its grammar.

    Stop tokens are masked until the grammar is complete. After that they stay masked until the choice has
    `min_tokens` tokens, unless the grammar allows nothing else.
    """

    def __init__(self, compiled: Any, stop_ids: frozenset[int], min_tokens: int) -> None:
        self._parser = compiled.deep_copy()
        self._stop_ids = stop_ids
        self._stop_bits = sum(1 << token for token in stop_ids)
        self._tokens_to_min = min_tokens  # how many more tokens min_tokens asks for

    @property
    def error(self) -> str | None:
        if not self._parser.is_error():
            return None
        return f"the grammar could not go on: {_error_of(self._parser)}"

    def dead_end(self) -> str | None:
        """Why the grammar allows no next token, if it allows none."""
        self._parser.compute_bitmask()  # after drafts, only a copy of the parser has looked at this position
        return self.error

    def advance(self, token: int) -> bool:
        """Take a token. False if the choice must end: on an error, or when complete with no stop ids."""
        self._tokens_to_min -= 1
        return self._parser.consume_token(token) and bool(self._stop_ids or not self._parser.is_stopped())

    def allows(self, token: int) -> bool:
        return bool(int.from_bytes(self._bitmask(self._parser, self._tokens_to_min), "little") >> token & 1)

    def valid_prefix(self, drafts: list[int]) -> list[int]:
        """The leading draft tokens that the grammar can go on from."""
        drafts = list(takewhile(lambda token: token not in self._stop_ids, drafts))
        return drafts[: self._parser.validate_tokens(drafts)] if drafts else []

    def bitmasks(self, drafts: list[int]) -> list[bytes]:
        """A bitmask for the next token, and one for the token after each draft."""
        bitmasks = [self._bitmask(self._parser, self._tokens_to_min)]
        if drafts:
            ahead = self._parser.deep_copy()  # a parser never recovers from an error, so drafts go to a copy
            for taken, token in enumerate(drafts, 1):
                ahead.consume_token(token)
                bitmasks.append(self._bitmask(ahead, self._tokens_to_min - taken))
        return bitmasks

    def _bitmask(self, parser: Any, tokens_to_min: int) -> bytes:
        raw = parser.compute_bitmask()
        if parser.is_error():
            return bytes(len(raw))
        allowed = int.from_bytes(raw, "little") & ~self._stop_bits
        if parser.is_accepting() and (tokens_to_min <= 0 or not allowed):
            allowed |= self._stop_bits
        # If nothing is left, the grammar itself asks for a stop token here.
        return allowed.to_bytes(len(raw), "little") if allowed else raw


class GrammarCompiler:
    """Compiles away from the step loop. llguidance releases the GIL while it works."""

    def __init__(self, load_tokenizer: Callable[[], Any]) -> None:
        """`load_tokenizer` returns an LLTokenizer. It is slow, so it is called only for the first grammar."""
        self._load_tokenizer = load_tokenizer
        self._tokenizer: Any = None
        self._trial = GrammarTrial()
        self._compile_once = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._thread = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        self._thread.submit(int)  # starts the thread, while that stack size applies
        threading.stack_size(usual)

    def compile(self, grammar: Grammar) -> Future[Any]:
        """The result is for `GrammarMatcher`. The only exception is RequestError."""
        return self._thread.submit(self._compile_once, grammar)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._trial.kill()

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
        parser.compute_bitmask()  # some faults show only now, and the first bitmask is the slowest
        if parser.is_error():
            raise RequestError(grammar.field, _error_of(parser))
        return parser
