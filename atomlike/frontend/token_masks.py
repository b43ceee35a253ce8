"""Turns a request's `allowed_token_ids` and `bad_words` into masks for the sampler."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from atomlike.errors import RequestError
from atomlike.protocol.sampling import SamplingParams
from atomlike.protocol.token_masks import TokenMasks
from atomlike.text.tokenizer import Tokenizer

MAX_BAD_WORD_TOKENS = 64  # Sampling a token takes at most this many lookups, however many words there are.


def make_token_masks(params: SamplingParams, tokenizer: Tokenizer | None, vocab_size: int) -> TokenMasks:
    """`tokenizer` is needed only for bad words."""
    allowed = None
    if params.allowed_token_ids is not None:
        ids, flags = np.array(params.allowed_token_ids), np.zeros(vocab_size, bool)
        if (largest := ids.max()) >= vocab_size:
            raise RequestError("allowed_token_ids", f"token id {largest} is not from 0 to {vocab_size - 1}")
        flags[ids] = True
        allowed = np.packbits(flags, bitorder="little").tobytes()
    banned_after: defaultdict[bytes, bytes] = defaultdict(bytes)
    lookback = 0
    for spelling in _spellings(params.bad_words, tokenizer) if tokenizer else ():
        if max(spelling) < vocab_size:  # The model cannot write a token that only its tokenizer has.
            banned_after[spelling[:-1].tobytes()] += spelling[-1:].tobytes()
            lookback = max(lookback, len(spelling) - 1)
    return TokenMasks(allowed, dict(banned_after), lookback)


def _spellings(words: Sequence[str], tokenizer: Tokenizer) -> Iterator["array[int]"]:
    """Yield each word's tokens twice, because a word has other tokens after a space."""
    for word in dict.fromkeys(word.lstrip() or word for word in words):
        for text in (word, " " + word):
            ids = tokenizer.encode_tail(text)
            if not 0 < len(ids) <= MAX_BAD_WORD_TOKENS:
                reason = (
                    f"{word[:40]!r} has {len(ids)} tokens; each must have from 1 to {MAX_BAD_WORD_TOKENS}"
                )
                raise RequestError("bad_words", reason)
            yield array("i", ids)
