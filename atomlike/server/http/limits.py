"""How large a request may be."""

from atomlike.errors import RequestError

MAX_BODY_BYTES = 32 << 20  # a million-token prompt as text, and again as the ids that a router adds
MAX_HEADER_BYTES = 64 << 10
MAX_NESTING = 64


def too_large() -> RequestError:
    return RequestError("body", f"is larger than the limit of {MAX_BODY_BYTES} bytes", 413)
