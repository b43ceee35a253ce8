"""Gives /v1/responses its memory: `previous_response_id`, item references, and the routes that take an id.

The store is in the process that the client talks to. A router resolves the ids itself, and sends each worker
a request that needs no store, so any worker can answer any turn.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.requests import Request
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import offered_keys_digest
from atomlike.server.http.openapi import Operation
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.raw_json import Fields, encode, mask, read, split_fields, split_request, unmask
from atomlike.server.response_store import RESPONSE_PREFIX, ResponseStore, StoredResponse
from atomlike.server.schemas.responses import DeletedResponse, InputItemList, ResponseObject

RESPONSES_PATH = "/v1/responses"
ROUTER_STORES_HEADER = "x-router-stores-responses"  # With this header, a server leaves its own store alone.
MAX_ITEMS = 16384  # This bounds the items of one conversation.
_MAX_ITEMS_READ = 16 * MAX_ITEMS  # This bounds the work of resolving one request's references.
_LISTED_PREFIX = "item"  # An input item that came without an id is listed under one that starts with this.
_NOT_FOUND = (
    "is not stored here: it may have been deleted or evicted, or made with another key or store false"
)


class _ItemPage(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ResponseTurn:
    """One request, between the resolving of its ids and the storing of its reply."""

    def __init__(
        self, store: ResponseStore, owner: str, body: Fields, count_bytes: Callable[[int], None]
    ) -> None:
        """Edit `body` so that it refers to nothing in the store. `count_bytes` is told how much that adds."""
        self._store = store
        self._owner = owner
        self.wants_store = read(body, "store", bool) is not False
        self.is_changed = body.pop("previous_items", None) is not None  # If not, the body as sent will do.
        if not store.max_bytes:
            body["store"], self.is_changed = False, True
        earlier = self._earlier_items(read(body, "previous_response_id", str))
        given = self._resolved(body.get("input"))
        self._items = earlier + given
        if len(self._items) > MAX_ITEMS:
            raise _too_many_items()
        count_bytes(max(0, sum(map(len, self._items)) - len(body.get("input", b""))))
        # In one spelling, a turn's items are a prefix of the next turn's, which prefix affinity relies on.
        body["input"] = _as_list(given)
        if earlier:
            body["previous_items"], self.is_changed = _as_list(earlier), True

    def save(self, reply: bytes) -> None:
        fields = split_fields(reply)
        if self.wants_store and (response_id := read(fields, "id", str)):
            output = list(map(bytes, read(fields, "output", list[Raw]) or ()))
            self._store.put(self._owner, response_id, StoredResponse(reply, self._items, output))

    def _earlier_items(self, response_id: str | None) -> list[bytes]:
        if not response_id:
            return []
        if (previous := self._store.get(self._owner, response_id)) is None:
            raise RequestError("previous_response_id", f"{response_id[:200]!r} {_NOT_FOUND}", 404)
        return previous.input + previous.output

    def _resolved(self, given: Raw | None) -> list[bytes]:
        if given is None or memoryview(given)[:1] == b"n":
            return []
        if memoryview(given)[:1] == b'"':
            return [b'{"role":"user","content":%b}' % bytes(given)]
        items, inputs = [], dict[str, list[bytes]]()
        for i, (item, reference) in enumerate(_split_items(given)):
            self.is_changed |= reference is not None
            items.append(item if reference is None else self._find(reference, f"input[{i}].id", inputs))
        return items

    def _find(self, item_id: str, field: str, inputs: dict[str, list[bytes]]) -> bytes:
        """An item's id is PREFIX_KEY_INDEX, where the key is that of its response. `inputs` is a cache."""
        prefix, _, rest = item_id.partition("_")
        key, _, index = rest.rpartition("_")
        if prefix == _LISTED_PREFIX and key not in inputs:
            response = self._store.get(self._owner, RESPONSE_PREFIX + key)
            inputs[key] = response.input if response else []
            if sum(map(len, inputs.values())) > _MAX_ITEMS_READ:
                raise RequestError(field, "refers to the inputs of too many long conversations")
        output = self._store.get_output(self._owner, RESPONSE_PREFIX + key)
        items = inputs[key] if prefix == _LISTED_PREFIX else output
        if not (index.isdecimal() and len(index) < 9 and int(index) < len(items)):
            raise RequestError(field, f"{item_id[:200]!r} {_NOT_FOUND}", 404)
        return items[int(index)]


class StoredResponses:
    """A store, and the routes of an app that read it."""

    def __init__(self, app: HttpApp, max_bytes: int, *, keys_checked_later: bool = False) -> None:
        """With `keys_checked_later`, callers are told apart by the keys that they offer, valid or not."""
        self.store = ResponseStore(max_bytes)
        self._keys_checked_later = keys_checked_later
        path = f"{RESPONSES_PATH}/{{id}}"
        for method, suffix, summary, response, handler in (
            ("GET", "", "A stored response", ResponseObject, self._get),
            ("DELETE", "", "Forget a stored response", DeletedResponse, self._delete),
            ("GET", "/input_items", "The items that a response answers", InputItemList, self._input_items),
        ):
            app.add_raw_route(Operation(method, path + suffix, summary, response=response), handler)

    def begin(self, request: RawRequest, body: Fields) -> ResponseTurn:
        return ResponseTurn(self.store, self._owner(request), body, request.count_body_bytes)

    def begin_on_server(self, request: RawRequest) -> ResponseTurn | None:
        """Resolve the ids in `request.chunks`. Returns None if the reply is not to be stored here."""
        if request.path != RESPONSES_PATH or ROUTER_STORES_HEADER in request.headers:
            return None
        body = split_request(b"".join(request.chunks))
        turn = self.begin(request, body)
        if turn.is_changed:
            request.chunks[:] = [encode(body)]
        return turn if turn.wants_store else None

    def _owner(self, request: RawRequest) -> str:
        if self._keys_checked_later and not request.caller:
            return offered_keys_digest(request.headers)
        return request.caller

    def _requested(self, request: RawRequest) -> StoredResponse:
        if (response := self.store.get(self._owner(request), request.path_params["id"])) is None:
            raise _no_such_response(request)
        return response

    async def _get(self, request: RawRequest) -> Response:
        if request.query_params.get("stream", "").lower() == "true":
            raise RequestError("stream", "is not supported here, because a response's events are not stored")
        return json_response(self._requested(request).reply)

    async def _delete(self, request: RawRequest) -> Response:
        if not self.store.delete(self._owner(request), request.path_params["id"]):
            raise _no_such_response(request)
        return json_response(DeletedResponse(request.path_params["id"], "response", True))

    async def _input_items(self, request: RawRequest) -> Response:
        try:
            page = msgspec.convert(dict(request.query_params), _ItemPage, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError("query", str(error).replace("`$.", "`")[:200]) from None
        key = request.path_params["id"].removeprefix(RESPONSE_PREFIX)
        numbered = list(enumerate(self._requested(request).input))
        named = (
            (read(split_request(item), "id", str) or f"{_LISTED_PREFIX}_{key}_{i}", item)
            for i, item in (numbered if page.order == "asc" else reversed(numbered))
        )
        if page.after is not None and not any(item_id == page.after for item_id, _ in named):
            raise RequestError("after", "is not the id of one of these items", 404)
        data = [_listed(item_id, item) for item_id, item in itertools.islice(named, page.limit)]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        reply = InputItemList("list", data, first, last, has_more=next(named, None) is not None)
        # Python's encoder can write an unpaired surrogate, which a client's item may have.
        return json_response(json.dumps(msgspec.structs.asdict(reply)).encode())


def _split_items(items: Raw) -> Iterator[tuple[bytes, str | None]]:
    """Yield the JSON of each item in a list, with the id that it names if it is only a reference."""
    numbers = itertools.count(1)

    class ItemHead(Struct, gc=False):
        type: str | None = None
        id: str | None = None
        role: str | None = None

        def __post_init__(self) -> None:
            if next(numbers) > MAX_ITEMS:  # Otherwise a body of empty objects would take gigabytes.
                raise OverflowError

    def split(data: bytes | Raw) -> Iterator[tuple[ItemHead, Raw]]:
        heads = msgspec.json.decode(data, type=list[ItemHead])
        return zip(heads, msgspec.json.decode(data, type=list[Raw]), strict=True)

    try:
        try:
            pairs = [(head, bytes(item)) for head, item in split(items)]
        except msgspec.DecodeError:  # Masking takes several more passes, and few requests need it.
            numbers = itertools.count(1)
            pairs = [(head, unmask(bytes(item))) for head, item in split(mask(bytes(items)))]
    except OverflowError:
        raise _too_many_items() from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError("input", f"must be a string or a list of items: {error}") from None
    for head, item in pairs:
        is_reference = head.type == "item_reference" or (head.id and not head.type and not head.role)
        yield item, (head.id or "") if is_reference else None


def _as_list(items: list[bytes]) -> Raw:
    return Raw(b"[%b]" % b",".join(items))


def _listed(item_id: str, stored: bytes) -> dict[str, Any]:
    """Spell out what a request may leave implicit in an item."""
    item = {"type": "message", "status": "completed"}
    given = json.loads(stored.decode(errors="replace"))
    item |= {name: value for name, value in given.items() if value is not None}
    result: dict[str, Any] = item | {"id": item_id}
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        is_output = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        result["content"] = [{**part, "text": text}]
    return result


def _too_many_items() -> RequestError:
    return RequestError("input", f"makes a conversation of more than {MAX_ITEMS} items")


def _no_such_response(request: Request) -> RequestError:
    return RequestError(None, f"the response {request.path_params['id'][:200]!r} {_NOT_FOUND}", 404)
