"""The JSON body of an error reply."""

from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from atomlike.errors import RequestError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class DiedWithRequest(RequestError):
    """The engine stopped while it had this request, which may therefore be the cause."""

    def __init__(self, cause: str) -> None:
        super().__init__(None, cause, 503)


class ErrorInfo(Struct):
    """`param` names the request field that is at fault, and `code` is the HTTP status.

    `engine_died` is present if the engine stopped while it had this request.
    """

    message: str
    type: str
    param: str | None
    code: int
    engine_died: bool | UnsetType = UNSET


class ErrorResponse(Struct, kw_only=True):
    """An error in OpenAI's format. Under /v1/messages it also has `type`, as Anthropic's format requires."""

    type: Literal["error"] | UnsetType = UNSET
    error: ErrorInfo


def error_body(error: RequestError, path: str = "") -> dict[str, Any]:
    """Return the `ErrorResponse` for a request to `path`, as a dict."""
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    response = ErrorResponse(
        type="error" if path.startswith("/v1/messages") else UNSET,
        error=ErrorInfo(
            str(error), kind, error.field, error.status, isinstance(error, DiedWithRequest) or UNSET
        ),
    )
    body: dict[str, Any] = msgspec.to_builtins(response)
    return body


def error_event(error: RequestError, path: str) -> bytes:
    """Return the server-sent event that reports `error` in a stream, whose status has already been sent."""
    name = b"event: error\n" if path == "/v1/messages" else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(error_body(error, path)))


def internal_error() -> RequestError:
    return RequestError(None, "internal error; the server's log has the cause", 500)


def loggable(error: RequestError) -> str:
    """Describe an error for the log. A 400's reason may quote the request, so only its field is named."""
    return f"{error.field or 'the request':.200} is not valid" if error.status == 400 else f"{error!s:.500}"
