"""The header that goes in front of a block in a file or a store, by which damage is detected."""

import struct

import xxhash

from atomlike.kv_transfer.offload.tiers import BlockKey, Buffer

FORMAT_VERSION = 1
_MAGIC = b"atomlike-kv\0"
# The magic, the format version, the block's length and XXH3-64 checksum, its namespace and its block hash.
_HEADER = struct.Struct("<12sIQQ32s32s")
HEADER_BYTES = _HEADER.size


def make_header(key: BlockKey, block: Buffer) -> bytes:
    checksum = xxhash.xxh3_64()
    checksum.update(block.data)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, len(block), checksum.intdigest(), *key)


def is_intact(key: BlockKey, header: bytes | bytearray, block: Buffer) -> bool:
    """Whether this is the whole block of `key`, unchanged and in this release's format."""
    return header == make_header(key, block)
