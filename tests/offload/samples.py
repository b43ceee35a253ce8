"""Keys and blocks for the tests of the tiers that other libraries provide."""

import hashlib

import numpy as np

from atomlike.kv_transfer.offload.tiers import BlockKey


def samples(count, nbytes, namespace=b"n"):
    """`count` keys, and a block for each. The same arguments give the same ones in any process."""
    namespace = hashlib.sha256(namespace + str(nbytes).encode()).digest()
    keys = [BlockKey(namespace, hashlib.sha256(str(index).encode()).digest()) for index in range(count)]
    generator = np.random.default_rng(list(namespace))
    return keys, list(np.frombuffer(generator.bytes(count * nbytes), np.uint8).reshape(count, nbytes))


def read_back(tier, keys, blocks):
    """For each block, whether the tier gives it. It must give nothing else."""
    found = tier.get(keys, len(blocks[0]))
    assert all(got is None or np.array_equal(got, block) for got, block in zip(found, blocks, strict=True))
    return [got is not None for got in found]
