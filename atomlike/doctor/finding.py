"""One row of the table that `atomlike doctor` prints."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    # A problem means that a server would not start, or not as asked. A note means that it would start, but
    # would lack something.
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""  # what the user can do about it
