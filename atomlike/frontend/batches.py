"""Says which prompt of a batch an error is about."""

from collections.abc import Iterator
from contextlib import contextmanager

from atomlike.errors import RequestError


@contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Add a prompt's index to the reason of a `RequestError`, if the batch has several. The field stays."""
    try:
        yield
    except RequestError as error:
        if count == 1 or error.field is None:
            raise
        reason = f"{error.reason} (at index {index} of the batch)"
        raise RequestError(error.field, reason, error.status) from None
