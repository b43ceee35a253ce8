"""Lists a stored response's input, a page at a time. No item is parsed beyond its top-level fields."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct

from atomlike.errors import RequestError
from atomlike.server.raw_json import Fields, encode, read, split_request
from atomlike.server.schemas.responses import InputItemList

LISTED_PREFIX = "item"  # An item with no id of its own is listed under one that starts with this.


class PageQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def list_page(items: list[bytes], response_key: str, query: PageQuery) -> bytes:
    by_id: dict[str, bytes] = {}
    for i, item in enumerate(items):
        own_id = read(split_request(item), "id", str)
        # A client asks for the page after an id, and would go round for ever if two items had the same one.
        by_id[own_id if own_id and own_id not in by_id else f"{LISTED_PREFIX}_{response_key}_{i}"] = item
    ids = list(by_id if query.order == "asc" else reversed(by_id))
    if query.after is not None and query.after not in by_id:
        raise RequestError("after", "is not the id of one of these items", 404)
    rest = ids if query.after is None else ids[ids.index(query.after) + 1 :]
    page = rest[: query.limit]
    first, last = (page[0], page[-1]) if page else (None, None)
    data = [_spelled_out(by_id[item_id]) | {"id": item_id} for item_id in page]
    reply = encode(InputItemList("list", data, first, last, has_more=len(rest) > len(page)))
    return reply.decode(errors="replace").encode()  # A client's item may not be valid UTF-8.


def _spelled_out(item: bytes) -> Fields:
    """Add what a request may leave implicit in an item."""
    given = {name: value for name, value in split_request(item).items() if value != Raw(b"null")}
    fields: Fields = {"type": "message", "status": "completed"} | given
    if read(fields, "type", str) == "message" and memoryview(given.get("content", b""))[:1] == b'"':
        is_output = read(fields, "role", str) == "assistant"
        part: dict[str, Any] = (
            {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        )
        fields["content"] = [part | {"text": given["content"]}]
    return fields
