"""Tunes glibc's allocator for long prompts. With another C library, these functions do nothing."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These are from malloc.h.
_KEPT_BYTES = 24 << 20  # This is enough for the copies that are made of a million-token request.

_libc = ctypes.CDLL(None)


def keep_some_freed_memory() -> None:
    """Reuse freed memory, because page faults are much of what a long prompt costs the event loop."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        _libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)


def return_freed_memory() -> None:
    """Give free memory back to the system. Tokenizing a long prompt leaves hundreds of megabytes of it."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
