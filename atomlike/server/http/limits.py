"""How large a request may be."""

from atomlike.errors import RequestError

# This fits a million-token prompt as text, together with the token ids that a router adds to it.
MAX_BODY_BYTES = 32 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_NESTING = 64
# A body of up to this size is accepted even while larger ones have used up the app's `max_buffered_bytes`.
SMALL_BODY_BYTES = 64 << 10


def too_large() -> RequestError:
    return RequestError("body", f"is larger than the limit of {MAX_BODY_BYTES} bytes", 413)
