"""A bounded store of responses, and of the conversations that led to them.

Each owner's conversations form a tree with one node for each item. A turn adds only its new items, whether
it names a previous response or sends the whole history again, so memory is linear in a conversation's length.
"""

from collections import OrderedDict
from typing import NamedTuple

RESPONSE_PREFIX = "resp_"
DEFAULT_STORE_MIB = 256
STORE_FLAG_HELP = "MiB for the stored replies of /v1/responses, or 0 to store none"
MAX_RESPONSES = 10_000
_ENTRY_BYTES = 256  # This is about what a node or a response takes besides its JSON.


class StoredResponse(NamedTuple):
    reply: bytes
    input: list[bytes]  # These are the items of all earlier turns, and then this turn's input.
    output: list[bytes]


class _ItemNode:
    __slots__ = ("item", "parent", "ref_count")

    def __init__(self, parent: "_ItemNode | None", item: bytes) -> None:
        self.parent = parent
        self.item = item
        self.ref_count = 0  # This counts its children, and the responses that end with it.


class _ResponseRecord(NamedTuple):
    reply: bytes
    last_item: _ItemNode | None
    output: list[bytes]


class _OwnerStore:
    """One owner's responses, with the least recently used first."""

    def __init__(self) -> None:
        self.records: OrderedDict[str, _ResponseRecord] = OrderedDict()
        self.num_bytes = 0
        self._nodes: dict[tuple[_ItemNode | None, bytes], _ItemNode] = {}

    def add(self, response_id: str, response: StoredResponse) -> None:
        last = None
        for item in (*response.input, *response.output):
            if (node := self._nodes.get((last, item))) is None:
                node = self._nodes[last, item] = _ItemNode(last, item)
                self.num_bytes += len(item) + _ENTRY_BYTES
                if last:
                    last.ref_count += 1
            last = node
        if last:
            last.ref_count += 1
        self.records[response_id] = _ResponseRecord(response.reply, last, response.output)
        self.num_bytes += len(response.reply) + _ENTRY_BYTES

    def remove(self, response_id: str) -> None:
        reply, node, _ = self.records.pop(response_id)
        self.num_bytes -= len(reply) + _ENTRY_BYTES
        while node:
            node.ref_count -= 1
            if node.ref_count:
                break
            del self._nodes[node.parent, node.item]
            self.num_bytes -= len(node.item) + _ENTRY_BYTES
            node = node.parent


class ResponseStore:
    """When it is full, the owner who holds the most loses a response, so no owner can crowd out the rest."""

    def __init__(self, max_bytes: int, max_responses: int = MAX_RESPONSES) -> None:
        self.max_bytes = max_bytes
        self.num_bytes = self.num_responses = 0
        self._max_responses = max_responses
        self._by_owner: dict[str, _OwnerStore] = {}

    def put(self, owner: str, response_id: str, response: StoredResponse) -> None:
        """A response that could not fit even alone is not kept, and evicts nothing."""
        self.delete(owner, response_id)
        parts = (response.reply, *response.input, *response.output)
        if sum(map(len, parts)) + len(parts) * _ENTRY_BYTES > self.max_bytes:
            return
        owned = self._by_owner.setdefault(owner, _OwnerStore())
        before = owned.num_bytes
        owned.add(response_id, response)
        self.num_bytes += owned.num_bytes - before
        self.num_responses += 1
        while self.num_bytes > self.max_bytes:
            self._evict(max(self._by_owner, key=lambda each: self._by_owner[each].num_bytes))
        if self.num_responses > self._max_responses:
            self._evict(max(self._by_owner, key=lambda each: len(self._by_owner[each].records)))

    def get(self, owner: str, response_id: str) -> StoredResponse | None:
        if (record := self._use(owner, response_id)) is None:
            return None
        items, node = [], record.last_item
        while node:
            items.append(node.item)
            node = node.parent
        return StoredResponse(record.reply, items[len(record.output) :][::-1], record.output)

    def get_output(self, owner: str, response_id: str) -> list[bytes]:
        """Unlike `get`, this takes no longer for a long conversation. It is empty for an unknown id."""
        record = self._use(owner, response_id)
        return record.output if record else []

    def delete(self, owner: str, response_id: str) -> bool:
        """Return whether there was such a response. The responses that continue it keep their history."""
        owned = self._by_owner.get(owner)
        if owned is None or response_id not in owned.records:
            return False
        before = owned.num_bytes
        owned.remove(response_id)
        self.num_bytes -= before - owned.num_bytes
        self.num_responses -= 1
        if not owned.records:
            del self._by_owner[owner]
        return True

    def _use(self, owner: str, response_id: str) -> _ResponseRecord | None:
        owned = self._by_owner.get(owner)
        if owned is None or response_id not in owned.records:
            return None
        owned.records.move_to_end(response_id)
        return owned.records[response_id]

    def _evict(self, owner: str) -> None:
        self.delete(owner, next(iter(self._by_owner[owner].records)))
