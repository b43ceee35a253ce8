"""Drafts by prompt lookup: find the latest tokens earlier in the sequence, and propose what followed them."""

from array import array

from atomlike.engine.sequence import Sequence
from atomlike.protocol.token_ids import ID_BYTES

_NGRAM_SIZES = (2, 3, 5, 8)  # the longest one that is found wins
# The sequences of a step share this many tokens of search, but each gets at least the second number.
_SEARCHED_PER_STEP, _MIN_SEARCHED = 65536, 1024


def continuation(ids: bytes, count: int) -> list[int]:
    """The `count` tokens that followed the latest earlier occurrence of the n-gram that ends `ids`."""
    follows, before = 0, len(ids) - ID_BYTES  # byte offsets
    for size in _NGRAM_SIZES:
        suffix = ids[-size * ID_BYTES :]
        while (at := ids.rfind(suffix, 0, before)) > 0 and at % ID_BYTES:  # skip a match that straddles ids
            before = at + len(suffix) - 1
        if at < 0:
            break
        follows = before = at + len(suffix)
    if not follows:
        return []
    seen = array("i", ids[follows : follows + count * ID_BYTES]).tolist()
    return (seen * count)[:count]  # a match close to the end means that the text repeats, so repeat it


class NgramProposer:
    is_cheap = True
    executor = None

    def propose(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        searched = max(_SEARCHED_PER_STEP // max(len(sequences), 1), _MIN_SEARCHED)
        return [
            continuation(
                sequence.tokens.packed(max(sequence.num_tokens - searched, 0), sequence.num_tokens), count
            )
            for sequence, count in zip(sequences, counts, strict=True)
        ]

    def remove(self, sequence: Sequence) -> None:
        """It keeps nothing about a sequence."""

    def reset_prefix_cache(self) -> None:
        """It shares nothing between requests."""

    def close(self) -> None:
        """It holds nothing."""
