"""A sequence's token ids, and the keys under which its prefixes are cached."""

from array import array
from hashlib import sha256

from atomlike.protocol.token_ids import ID_BYTES

_KEY_VERSION = b"atomlike prefix key 1"


class SequenceTokens:
    """The prompt stays packed, and is shared by a request's choices."""

    __slots__ = ("_keys", "_stride", "output", "prompt", "prompt_length")

    def __init__(self, prompt: bytes, salt: str, stride: int) -> None:
        self.prompt = prompt
        self.prompt_length = len(prompt) // ID_BYTES
        self.output = array("i")
        self._stride = stride
        # A root starts with a label and a link with a digest, and both have one reading.
        self._keys = [sha256(_KEY_VERSION + b"\0salt=" + salt.encode()).digest()]

    def __len__(self) -> int:
        return self.prompt_length + len(self.output)

    def packed(self, start: int, end: int) -> bytes:
        split = self.prompt_length
        head = self.prompt[start * ID_BYTES : end * ID_BYTES]
        return head if end <= split else head + self.output[max(start - split, 0) : end - split].tobytes()

    def key(self, length: int) -> bytes:
        """Names the salt and the first `length` ids, a multiple of the stride. No id is hashed twice."""
        keys, index = self._keys, length // self._stride
        if index >= len(keys):
            ids, size = self.packed((len(keys) - 1) * self._stride, length), self._stride * ID_BYTES
            for at in range(0, len(ids), size):
                keys.append(sha256(keys[-1] + ids[at : at + size]).digest())
        return keys[index]

    def inherit_keys(self, other: "SequenceTokens") -> None:
        """Take over the hashing that was done for the same prompt."""
        self._keys = other._keys[: self.prompt_length // self._stride + 1]

    def keys_so_far(self) -> list[bytes]:
        return self._keys[1:]
