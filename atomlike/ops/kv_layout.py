"""How an attention op's two caches relate."""

from torch import Tensor


def values_in_keys(k_cache: Tensor, v_cache: Tensor) -> bool:
    """Whether the values are the keys, or their first features. This also works on the meta device."""
    same_start = v_cache.storage_offset() == k_cache.storage_offset()
    return v_cache.untyped_storage() is k_cache.untyped_storage() and same_start


def entry_bytes(k_cache: Tensor, v_cache: Tensor) -> int:
    """The bytes of one entry's keys and values."""
    return k_cache[0, 0].nbytes + (0 if values_in_keys(k_cache, v_cache) else v_cache[0, 0].nbytes)
