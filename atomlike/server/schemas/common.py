"""Reply fields that all generating routes share."""

from typing import Any

from msgspec import UNSET, Struct, UnsetType


class RouterFields(Struct, kw_only=True):
    """Fields for routers. `prompt_token_ids` is a list of lists if the request had several prompts."""

    prompt_token_ids: list[int | list[int]] | UnsetType = UNSET
    kv_transfer_params: dict[str, Any] | UnsetType = UNSET
