"""The JSON body of an error reply."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from atomlike.errors import RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ErrorInfo(Struct):
    """`param` names the request field that is at fault, and `code` is the HTTP status."""

    message: str
    type: str
    param: str | None
    code: int


class ErrorResponse(Struct, kw_only=True):
    """An error in OpenAI's format. Under /v1/messages it also has `type`, as Anthropic's format requires."""

    type: Literal["error"] | UnsetType = UNSET
    error: ErrorInfo


def error_body(error: RequestError, path: str = "") -> dict[str, Any]:
    """Return the `ErrorResponse` for a request to `path`, as a dict."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    response = ErrorResponse(
        type="error" if path.startswith("/v1/messages") else UNSET,
        error=ErrorInfo(str(error), kind, error.field, error.status),
    )
    body: dict[str, Any] = msgspec.to_builtins(response)
    return body
