"""Finds the tokens behind a piece of parsed output, which the parser reports only as text."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable

from atomlike.text.tokenizer import Tokenizer


class TokenSpans:
    """Each token is given to the first piece that has any of its bytes. Markup belongs to no piece."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._text = bytearray()
        self._ends = array("q")  # For each token, this is where it ends in `_text`.
        self._num_bytes_taken = self._num_tokens_taken = 0

    def extend(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            self._text += self._tokenizer.token_bytes(token)
            self._ends.append(len(self._text))

    def take(self, piece: str) -> range:
        """Return the positions in the output of the next piece's tokens."""
        text, wanted, start = self._text, piece.encode(), self._num_bytes_taken
        if not text.startswith(wanted, start):
            # Markup comes first, and a short piece may occur in that too. A piece that is not found has a
            # hidden token or broken UTF-8 inside it, and is taken to be as long as it looks.
            found = len(text) - len(wanted) if text.endswith(wanted) else text.find(wanted, start)
            start = max(start, found)
        self._num_bytes_taken = min(start + len(wanted), len(text))
        first = max(self._num_tokens_taken, bisect_right(self._ends, start))
        self._num_tokens_taken = max(first, bisect_left(self._ends, self._num_bytes_taken) + 1)
        return range(first, min(self._num_tokens_taken, len(self._ends)))
