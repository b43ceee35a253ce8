"""Incremental detokenization: turns token ids into text one token at a time."""

from codecs import utf_8_decode
from collections.abc import Container, Sequence

from atomlike.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 3  # An unfinished character has at most three bytes, and so spans at most three tokens.


class Detokenizer:
    """Returns whole characters only. The bytes of a character that is never finished are dropped."""

    __slots__ = ("_pending", "_pending_from_prompt", "_skipped", "_token_bytes")

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int] = (), before: Sequence[int] = ()) -> None:
        """Tokens in `hidden` give no text. `before` is the prompt's end, which may split a character."""
        self._token_bytes = tokenizer.token_bytes
        self._skipped = hidden
        tail = b"".join(map(tokenizer.token_bytes, before[-CONTEXT_TOKENS:]))
        self._pending = tail[utf_8_decode(tail, "replace", False)[1] :]
        self._pending_from_prompt = bool(self._pending)

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        data = self._pending + self._token_bytes(token)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        if self._pending_from_prompt and text:
            self._pending_from_prompt = False
            if not data.startswith("\ufffd".encode()):
                return text.removeprefix("\ufffd")  # The prompt's stray bytes are not output.
        return text
