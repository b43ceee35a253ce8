"""A choice's position in its grammar, which gives it a bitmask for every token."""

import functools
from itertools import takewhile
from typing import Any

_MAX_ERROR_LENGTH = 500


@functools.lru_cache(64)
def _as_bits(ids: frozenset[int]) -> int:
    bits = bytearray(max(ids, default=0) // 8 + 1)
    for token in ids:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


def error_of(parser: Any) -> str:
    reason = parser.get_error().removesuffix("\n<non-verbose/>")[:_MAX_ERROR_LENGTH]
    return "allows no token here" if reason == "NoExtensionBias" else reason


class CompiledGrammar:
    """A parser at the start of a grammar, which each choice copies.

    Despite its name, `deep_copy` copies only a parser's position. All copies share the rules and the lexer,
    which take nearly all of the memory. A lexer that has passed one of its limits fails for every copy.
    """

    def __init__(self, num_bytes: int) -> None:
        self.num_bytes = num_bytes
        self.parser: Any = None  # set by the compiler, which reserves the memory first
        self.has_failed = False  # if so, the lexer may be ruined, and a new request must not get it


class GrammarMatcher:
    """One choice's position in its grammar.

    Stop tokens are masked until the grammar is complete. After that they stay masked until the choice has
    `min_tokens` tokens, unless the grammar allows nothing else.
    """

    def __init__(self, compiled: CompiledGrammar, stop_ids: frozenset[int], min_tokens: int) -> None:
        self._compiled = compiled
        self._stop_ids = stop_ids
        self._tokens_to_min = min_tokens  # how many more tokens min_tokens asks for

    # These two can be large, so a choice gets them only when it runs, and not while it waits in the queue.

    @functools.cached_property
    def _parser(self) -> Any:
        return self._compiled.parser.deep_copy()

    @functools.cached_property
    def _stop_bits(self) -> int:
        return _as_bits(self._stop_ids)

    @property
    def error(self) -> str | None:
        if not self._parser.is_error():
            return None
        return f"the grammar could not go on: {error_of(self._parser)}"

    def dead_end(self) -> str | None:
        """Why the grammar allows no next token, if it allows none."""
        # After drafts, only a copy of the parser has looked at this position.
        self._bitmask(self._parser, self._tokens_to_min)
        return self.error

    def advance(self, token: int) -> bool:
        """Take a token. False if the choice must end: on an error, or when complete with no stop ids."""
        self._tokens_to_min -= 1
        if not self._parser.consume_token(token):
            self._compiled.has_failed = True
            return False
        return bool(self._stop_ids) or not self._parser.is_stopped()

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
            self._compiled.has_failed = True
            return bytes(len(raw))
        allowed = int.from_bytes(raw, "little") & ~self._stop_bits
        if parser.is_accepting() and (tokens_to_min <= 0 or not allowed):
            allowed |= self._stop_bits
        # If nothing is left, the grammar itself asks for a stop token here.
        return allowed.to_bytes(len(raw), "little") if allowed else raw
