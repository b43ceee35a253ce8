"""Errors as clients see them."""

from typing import Any

from atomlike.errors import RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: RequestError, path: str = "") -> dict[str, Any]:
    """OpenAI's shape. On /v1/messages one more key makes it Anthropic's as well."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    body = {"error": {"message": str(error), "type": kind, "param": error.field, "code": error.status}}
    return {"type": "error", **body} if path.startswith("/v1/messages") else body
