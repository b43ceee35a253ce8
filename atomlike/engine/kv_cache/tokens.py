"""A sequence's token ids, and the block hashes under which its prefixes are cached."""

from array import array
from hashlib import sha256

from atomlike.protocol.token_ids import ID_BYTES, count_ids

_HASH_VERSION = b"atomlike prefix key 1"


class SequenceTokens:
    """The prompt stays packed, and all of a request's choices share the same bytes."""

    __slots__ = ("_hash_block_size", "_hashes", "_lookahead", "output", "prompt", "prompt_len")

    def __init__(self, prompt: bytes, salt: str, hash_block_size: int, lookahead: int = 0) -> None:
        """A block's hash also covers the `lookahead` tokens after it, if its cache entries depend on them."""
        self._lookahead = lookahead
        self.prompt = prompt
        self.prompt_len = count_ids(prompt)
        self.output = array("i")
        self._hash_block_size = hash_block_size
        # Entry i covers the salt and the first i blocks. Entry 0 hashes a fixed label and the salt, and each
        # later one hashes the previous digest and a block's ids, so no salt can pose as a run of tokens.
        self._hashes = [sha256(_HASH_VERSION + b"\0salt=" + salt.encode()).digest()]

    def __len__(self) -> int:
        return self.prompt_len + len(self.output)

    def packed(self, start: int, end: int) -> bytes:
        """The ids at positions `start` to `end`."""
        split = self.prompt_len
        if start >= split:
            return self.output[start - split : end - split].tobytes()
        head = self.prompt[start * ID_BYTES : end * ID_BYTES]
        return head if end <= split else head + self.output[: end - split].tobytes()

    def block_hash(self, num_tokens: int) -> bytes:
        """The hash of the salt and the first `num_tokens` ids, which must be whole hash blocks.

        Hashes are computed when they are first asked for, and only once.
        """
        hashes, index, end = self._hashes, num_tokens // self._hash_block_size, num_tokens + self._lookahead
        if index == len(hashes):  # the usual case while decoding
            ids = self.packed(num_tokens - self._hash_block_size, end)
            hashes.append(sha256(hashes[-1] + ids).digest())
        elif index > len(hashes):
            ids = self.packed((len(hashes) - 1) * self._hash_block_size, end)
            size, beyond = self._hash_block_size * ID_BYTES, self._lookahead * ID_BYTES
            for offset in range(0, (index + 1 - len(hashes)) * size, size):
                hashes.append(sha256(hashes[-1] + ids[offset : offset + size + beyond]).digest())
        return hashes[index]

    def block_hashes(self, ends: range) -> list[bytes]:
        """`block_hash` for each of these ascending lengths, far quicker than one by one."""
        if not ends:
            return []
        self.block_hash(ends[-1])
        size = self._hash_block_size
        return self._hashes[ends[0] // size : ends[-1] // size + 1 : ends.step // size]

    def inherit_hashes(self, other: "SequenceTokens") -> None:
        """Take the hashes that another sequence has computed for the same prompt."""
        self._hashes = other._hashes[: (self.prompt_len - self._lookahead) // self._hash_block_size + 1]

    def hashes_so_far(self) -> list[bytes]:
        return self._hashes[1:]
