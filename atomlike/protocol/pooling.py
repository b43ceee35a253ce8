"""How a prompt's final hidden states become its embedding."""

from typing import Any, Literal

from msgspec import Struct


class PoolingParams(Struct, frozen=True, kw_only=True):
    """The defaults are those of a checkpoint that says nothing about pooling."""

    method: Literal["last", "mean"] = "last"
    dimensions: int | None = None  # how many leading values to keep; None: all
    normalize: bool = True  # whether to scale what is kept to a length of 1
    # If set, a text is first rendered as a user's message, with these keywords for the chat template.
    chat_template_kwargs: dict[str, Any] | None = None
