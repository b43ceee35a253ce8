"""Token ids travel as packed little-endian int32, from the tokenizer to the worker.

A list of a million Python ints takes tens of milliseconds to copy or encode, and holds the GIL meanwhile.
"""

import numpy as np

ID_BYTES = 4


def count_ids(packed: bytes) -> int:
    return len(packed) // ID_BYTES


def unpack_ids(packed: bytes) -> np.ndarray:
    """A read-only view of the ids."""
    return np.frombuffer(packed, "<i4")
