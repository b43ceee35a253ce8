"""A request's `allowed_token_ids` and `bad_words`, as the engine and the workers read them."""

from collections.abc import Collection

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from atomlike.protocol.token_ids import ID_BYTES, unpack_ids


def unpack_bitmask(bitmask: bytes, vocab_size: int) -> NDArray[np.bool_]:
    """Return [vocab_size] flags from a mask in which bit i (little-endian) stands for token i."""
    return np.unpackbits(np.frombuffer(bitmask, np.uint8), count=vocab_size, bitorder="little").view(bool)


class TokenMasks(Struct, frozen=True, array_like=True):
    """The API process builds this once for each request, so that a long list costs the step loop nothing."""

    allowed: bytes | None  # a bitmask; None: every token
    # The packed tokens that would complete a bad word, by the packed tokens that come before them in it.
    banned_after: dict[bytes, bytes]
    lookback: int  # the most tokens that come before a bad word's last one

    @property
    def field(self) -> str:
        """The request field to blame if no token is left."""
        return "bad_words" if self.allowed is None else "allowed_token_ids"

    def banned_ids(self, tokens: bytes, prompt_len: int, position: int) -> bytes:
        """The packed ids that would complete a bad word at `position`. Only the output can begin one.

        `tokens` starts with the prompt. It is not read if `lookback` is 0.
        """
        end, longest = position * ID_BYTES, min(self.lookback, position - prompt_len)
        tails = (tokens[end - length * ID_BYTES : end] for length in range(max(longest, 0) + 1))
        return b"".join(self.banned_after.get(tail, b"") for tail in tails)

    def may_start_with(self, token: int) -> bool:
        is_allowed = self.allowed is None or self.allowed[token // 8] >> token % 8 & 1
        return bool(is_allowed) and token not in unpack_ids(self.banned_after.get(b"", b""))

    def allowed_after(self, output: bytes, vocab_size: int, stops: Collection[int] = ()) -> NDArray[np.bool_]:
        """Return [vocab_size] flags for the tokens, other than `stops`, that may follow `output`."""
        flags = unpack_bitmask(self.allowed, vocab_size) if self.allowed else np.ones(vocab_size, bool)
        flags[unpack_ids(self.banned_ids(output, 0, len(output) // ID_BYTES))] = False
        flags[[token for token in stops if token < vocab_size]] = False
        return flags
