"""Takes a body of /v1/responses apart into what the store needs, and puts it together again.

Splitting takes several passes over the body, so a large one is not split on the event loop.
"""

import asyncio
import itertools
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Raw, Struct

from atomlike.errors import RequestError
from atomlike.server.raw_json import encode, mask, read, split_request, unmask

MAX_ITEMS = 16384  # This bounds the items of one conversation.
_MAX_ID_CHARACTERS = 512  # No stored id is this long, so a longer one can be cut.
_CHUNK_BYTES = 256 << 10
_PARTS_PER_CHUNK = 2048


class ResponsesBody(Struct, frozen=True):
    other_fields: bytes  # This is a JSON object of the fields besides the items.
    items: list[bytes]
    references: dict[int, str]  # The items at these indices only name the id of a stored one.
    previous_response_id: str
    store: bool


def split_body(data: bytes | bytearray) -> ResponsesBody:
    fields = split_request(bytes(data))
    fields.pop("previous_items", None)  # Only the store may set this.
    items, references = _split_input(bytes(fields.pop("input", b"null")))
    previous = (read(fields, "previous_response_id", str) or "")[:_MAX_ID_CHARACTERS]
    return ResponsesBody(
        encode(fields), items, references, previous, read(fields, "store", bool) is not False
    )


async def join_body(body: ResponsesBody, earlier: list[bytes], *, forbids_store: bool) -> list[bytes]:
    """Return the chunks of a body that has `earlier` as its previous items.

    Lists are always spelled the same way, so that each turn's items are a prefix of the next turn's. The
    router's prefix affinity relies on that.
    """

    def parts() -> Iterator[bytes | memoryview]:
        yield memoryview(body.other_fields)[:-1]
        yield b"" if body.other_fields == b"{}" else b","
        if forbids_store:
            yield b'"store":false,'  # If the client has set it too, this later value wins.
        if earlier:
            yield from _list_parts(b'"previous_items":[', earlier, b"],")
        yield from _list_parts(b'"input":[', body.items, b"]}")

    chunks: list[bytes] = []
    for chunk in _in_chunks(parts()):
        if chunks:
            await asyncio.sleep(0)
        chunks.append(chunk)
    return chunks


def too_many_items() -> RequestError:
    return RequestError("input", f"makes a conversation of more than {MAX_ITEMS} items")


def _split_input(given: bytes) -> tuple[list[bytes], dict[int, str]]:
    if given == b"null":
        return [], {}
    if given.startswith(b'"'):
        return [b'{"role":"user","content":%b}' % given], {}
    try:
        try:
            return _split_items(given)
        except msgspec.DecodeError:  # Masking takes several more passes, and few requests need it.
            items, references = _split_items(mask(given))
            return list(map(unmask, items)), references
    except OverflowError:
        raise too_many_items() from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError("input", f"must be a string or a list of items: {error}") from None


def _split_items(items: bytes) -> tuple[list[bytes], dict[int, str]]:
    numbers = itertools.count(1)

    class ItemHead(Struct, gc=False):
        type: str | None = None
        id: str | None = None
        role: str | None = None

        def __post_init__(self) -> None:
            if next(numbers) > MAX_ITEMS:  # Otherwise a body of empty objects would take gigabytes.
                raise OverflowError

    references = {
        i: (head.id or "")[:_MAX_ID_CHARACTERS]
        for i, head in enumerate(msgspec.json.decode(items, type=list[ItemHead]))
        if head.type == "item_reference" or (head.id and not head.type and not head.role)
    }
    return list(map(bytes, msgspec.json.decode(items, type=list[Raw]))), references


def _list_parts(opening: bytes, items: list[bytes], closing: bytes) -> Iterator[bytes]:
    yield opening
    for i, item in enumerate(items):
        yield from (b",", item) if i else (item,)
    yield closing


def _in_chunks(parts: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """Join small parts and cut large ones, so that no chunk takes long to make."""
    chunk = bytearray()
    for number, part in enumerate(parts, 1):
        while (room := _CHUNK_BYTES - len(chunk)) < len(part):
            yield bytes(chunk + part[:room])
            chunk, part = bytearray(), memoryview(part)[room:]
        chunk += part
        if number % _PARTS_PER_CHUNK == 0:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
