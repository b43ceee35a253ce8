"""A request's id and its lines in the log."""

import logging
import re
import secrets
import time

REQUEST_ID_HEADER = "x-request-id"
REQUEST_LOG = "atomlike.request_log"  # This key of the ASGI scope holds the `RequestLog`.
MAX_ID_LENGTH = 128
_NOT_IN_AN_ID = re.compile(r"[^\w.:/+=@-]", re.ASCII)

logger = logging.getLogger(__name__)


def clean_id(given: str) -> str:
    """Make an id from outside safe to put in a log line, a header or a metric's label."""
    return _NOT_IN_AN_ID.sub("_", given[:MAX_ID_LENGTH])


class RequestLog:
    """Writes lines that start with `[request_id=ID`, so that one search finds a request in every log."""

    def __init__(self, given_id: str = "") -> None:
        self.id = clean_id(given_id) or secrets.token_hex(12)
        self.has_lines = False
        self.refusal = ""  # The reason to log if the reply has an error status.
        self.transfer_id = ""  # The engines' warnings name a KV transfer by this id.
        self.finish_reason = ""
        self._arrived_at = time.monotonic()

    @property
    def seconds(self) -> float:
        """The time since the request's headers arrived."""
        return time.monotonic() - self._arrived_at

    def write(self, text: str, level: int = logging.INFO, error: BaseException | None = None) -> None:
        """Control characters in `text` are escaped, so nothing that it quotes can start another line."""
        self.has_lines = True
        fields = f"request_id={self.id}"
        if self.transfer_id:
            fields += f" transfer_id={clean_id(self.transfer_id)}"
        if self.finish_reason:
            fields += f" finish_reason={self.finish_reason}"
        logger.log(level, "[%s] %s", fields, text if text.isprintable() else repr(text)[1:-1], exc_info=error)
