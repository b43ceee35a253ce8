"""Gives /v1/responses its memory: `previous_response_id`, item references, and the routes that take an id.

The store is in the process that the client talks to. A router resolves the ids itself, and sends each worker
a request that needs no store, so any worker can answer any turn.
"""

import asyncio
from typing import NamedTuple

import msgspec
from msgspec import Raw
from starlette.requests import Request
from starlette.responses import Response

from atomlike.errors import RequestError
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import offered_keys_digest
from atomlike.server.http.limits import MAX_BODY_BYTES
from atomlike.server.http.openapi import Operation
from atomlike.server.http.request import RawRequest
from atomlike.server.http.responses import json_response
from atomlike.server.input_items import LISTED_PREFIX, PageQuery, list_page
from atomlike.server.raw_json import read, split_fields
from atomlike.server.response_store import RESPONSE_PREFIX, ResponseStore, StoredResponse
from atomlike.server.responses_body import MAX_ITEMS, ResponsesBody, join_body, too_many_items
from atomlike.server.schemas.responses import DeletedResponse, InputItemList, ResponseObject

RESPONSES_PATH = "/v1/responses"
ROUTER_STORES_HEADER = "x-router-stores-responses"  # With this header, a server leaves its own store alone.
_MAX_ITEMS_READ = 16 * MAX_ITEMS  # This bounds the work of resolving one request's references.
_READS_PER_YIELD = 512  # The event loop gets a turn each time that about this many items have been read.
_NOT_FOUND = (
    "is not stored here: it may have been deleted or evicted, or made with another key or store false"
)


class ResponseTurn(NamedTuple):
    """A request whose reply is to be stored, with all the items of its conversation."""

    store: ResponseStore
    owner: str
    items: list[bytes]

    def save(self, reply: bytes) -> None:
        fields = split_fields(reply)
        if response_id := read(fields, "id", str):
            output = list(map(bytes, read(fields, "output", list[Raw]) or ()))
            self.store.put(self.owner, response_id, StoredResponse(reply, self.items, output))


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

    async def begin(self, request: RawRequest, body: ResponsesBody) -> ResponseTurn | None:
        """Replace `request.chunks` with a body that refers to nothing in the store.

        Returns None if the reply is not to be stored.
        """
        owner = self._owner(request)
        earlier = self._earlier_items(owner, body.previous_response_id)
        if len(earlier) + len(body.items) > MAX_ITEMS:
            raise too_many_items()
        await self._resolve_references(owner, body)
        items = earlier + body.items
        size = len(body.other_fields) + sum(map(len, items))
        if size > MAX_BODY_BYTES:
            raise RequestError("input", f"makes a conversation of more than {MAX_BODY_BYTES} bytes", 413)
        request.count_body_bytes(max(0, size - request.body_size))
        has_room = self.store.max_bytes > 0
        request.chunks[:] = await join_body(body, earlier, forbids_store=not has_room)
        return ResponseTurn(self.store, owner, items) if body.store and has_room else None

    def _earlier_items(self, owner: str, response_id: str) -> list[bytes]:
        if not response_id:
            return []
        if (previous := self.store.get(owner, response_id)) is None:
            raise RequestError("previous_response_id", f"{response_id[:200]!r} {_NOT_FOUND}", 404)
        return previous.input + previous.output

    async def _resolve_references(self, owner: str, body: ResponsesBody) -> None:
        """An item's id is PREFIX_KEY_INDEX, where the key is that of its response."""
        inputs: dict[str, list[bytes]] = {}  # Reading an input walks its conversation, so it is done once.
        num_read = num_read_at_yield = 0
        for i, item_id in body.references.items():
            prefix, _, rest = item_id.partition("_")
            key, _, index = rest.rpartition("_")
            if prefix != LISTED_PREFIX:
                items = self.store.get_output(owner, RESPONSE_PREFIX + key)
            elif key in inputs:
                items = inputs[key]
            else:
                response = self.store.get(owner, RESPONSE_PREFIX + key)
                items = inputs[key] = response.input if response else []
                num_read += len(items)
            if not (index.isdecimal() and int(index) < len(items)):
                raise RequestError(f"input[{i}].id", f"{item_id[:200]!r} {_NOT_FOUND}", 404)
            body.items[i] = items[int(index)]
            if (num_read := num_read + 1) > _MAX_ITEMS_READ:
                raise RequestError(f"input[{i}].id", "refers to the inputs of too many long conversations")
            if num_read - num_read_at_yield >= _READS_PER_YIELD:
                num_read_at_yield = num_read
                await asyncio.sleep(0)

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
            query = msgspec.convert(dict(request.query_params), PageQuery, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError("query", str(error).replace("`$.", "`")[:200]) from None
        key = request.path_params["id"].removeprefix(RESPONSE_PREFIX)
        return json_response(await asyncio.to_thread(list_page, self._requested(request).input, key, query))


def _no_such_response(request: Request) -> RequestError:
    return RequestError(None, f"the response {request.path_params['id'][:200]!r} {_NOT_FOUND}", 404)
