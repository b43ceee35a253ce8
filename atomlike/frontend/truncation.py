"""`truncate_prompt_tokens`, which cuts a long prompt down to a given number of tokens."""

from typing import NamedTuple

from atomlike.errors import RequestError
from atomlike.protocol.token_ids import ID_BYTES, count_ids

# A text that is to be cut may have this many tokens, even if the context is shorter.
MAX_UNTRUNCATED = 1 << 20


class Truncation(NamedTuple):
    length: int
    side: str  # Tokens are dropped from the "left" or the "right".

    def apply(self, prompt: bytes, num_before: int = 0, num_after: int = 0) -> bytes:
        """Cut packed ids. The special tokens before and after a text are kept, if they fit."""
        excess = (count_ids(prompt) - self.length) * ID_BYTES
        if excess <= 0:
            return prompt
        if num_before + num_after >= self.length:
            num_before = num_after = 0
        start = num_before * ID_BYTES if self.side == "left" else len(prompt) - num_after * ID_BYTES - excess
        return prompt[:start] + prompt[start + excess :]


def find_truncation(length: int | None, side: str | None, context: int) -> Truncation | None:
    """A `length` of -1 keeps as much as leaves room for one token of output.

    The result must not depend on `max_tokens`, which routers change for prefill. Otherwise a prefill and a
    decode server would arrive at different prompts.
    """
    if length is None:
        return None
    if length != -1 and not 1 <= length <= context:
        raise RequestError(
            "truncate_prompt_tokens", f"must be -1, or from 1 to the context length, {context}"
        )
    return Truncation(context - 1 if length == -1 else length, side or "left")
