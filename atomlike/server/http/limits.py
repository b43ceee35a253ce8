"""How large a request may be, and how slowly it may arrive."""

from atomlike.errors import RequestError

# This fits a million-token prompt as text, together with the token ids that a router adds to it.
MAX_BODY_BYTES = 32 << 20
MAX_HEADER_BYTES = 64 << 10
MAX_NESTING = 64
# A body of up to this size is accepted even while larger ones have used up the app's `max_buffered_bytes`.
SMALL_BODY_BYTES = 64 << 10
MAX_BUFFERED_BYTES = 16 * MAX_BODY_BYTES  # This is the default for all of an app's bodies together.
# An upload may fall this many seconds behind the slowest allowed rate. Being ahead of it earns no credit.
UPLOAD_STALL_SECONDS = 15.0
MIN_UPLOAD_BYTES_PER_SECOND = 1 << 10
# This rate is required instead while the bodies take up more than half of `max_buffered_bytes`.
MIN_CROWDED_UPLOAD_BYTES_PER_SECOND = 16 << 10


def too_large() -> RequestError:
    return RequestError("body", f"is larger than the limit of {MAX_BODY_BYTES} bytes", 413)
