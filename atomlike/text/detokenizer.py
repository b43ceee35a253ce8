"""Incremental detokenization: turns token ids into text one token at a time."""

from codecs import utf_8_decode
from collections.abc import Container, Sequence

from atomlike.text.tokenizer import Tokenizer

CONTEXT_TOKENS = 3  # An unfinished character has at most three bytes, and so spans at most three tokens.


class Detokenizer:
    """Returns whole characters only. The bytes of a character that is never finished are dropped."""

    __slots__ = ("_pending", "_pending_from_prompt", "_skipped", "_strip_space", "_token_bytes")

    def __init__(
        self,
        tokenizer: Tokenizer,
        hidden: Container[int] = (),
        before: Sequence[int] = (),
        *,
        starts_text: bool = False,
    ) -> None:
        """Tokens in `hidden` give no text. `before` is the prompt's end, which may split a character.

        With `starts_text`, the tokens are a text of their own, as a chat's reply is. A sentencepiece
        vocabulary spells a text's first word with a space before it, which is then left out.
        """
        self._strip_space = starts_text and tokenizer.strips_first_space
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
        if self._strip_space and text:
            self._strip_space, text = False, text.removeprefix(" ")
        if self._pending_from_prompt and text:
            self._pending_from_prompt = False
            if not data.startswith("\ufffd".encode()):
                return text.removeprefix("\ufffd")  # The prompt's stray bytes are not output.
        return text
