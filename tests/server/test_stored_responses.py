"""What the store of /v1/responses does on the event loop. These tests start no engine, and count work."""

import asyncio
import json
import sys

from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import Keys
from atomlike.server.http.middleware import CALLER
from atomlike.server.http.request import BodyBudget, RawRequest
from atomlike.server.http.request_log import REQUEST_LOG
from atomlike.server.response_store import StoredResponse
from atomlike.server.responses_body import MAX_ITEMS, split_body
from atomlike.server.stored_responses import RESPONSES_PATH, StoredResponses


def resolve(stored, **body):
    """Return the chunks that are left to prepare, and the most calls that any turn of the event loop made."""
    responses = StoredResponses(HttpApp("server", Keys()), 1 << 30)
    for name, items in stored.items():
        responses.store.put("", name, StoredResponse(b"{}", items, []))
    scope = {"type": "http", "path": RESPONSES_PATH, CALLER: "", REQUEST_LOG: None}
    request, split = RawRequest(scope, None, None, BodyBudget(1 << 30)), split_body(json.dumps(body).encode())
    calls = [0]

    def count(_, event, __):
        calls[-1] += event in ("call", "c_call")

    async def watch():
        beginning = asyncio.create_task(responses.begin(request, split))
        sys.setprofile(count)
        try:
            while not beginning.done():
                await asyncio.sleep(0)
                calls.append(0)
        finally:
            sys.setprofile(None)
        await beginning

    asyncio.run(watch())
    return request.chunks, max(calls)


def test_a_long_conversation_is_put_together_a_little_at_a_time():
    items = [b'{"id":"%d"}' % i for i in range(MAX_ITEMS - 2)] + [b'{"id":"%b"}' % (b"x" * (8 << 20))]
    chunks, most_calls = resolve({"resp_a": items}, previous_response_id="resp_a", input="Hello", seed=1)
    assert max(map(len, chunks)) <= 256 << 10 and most_calls < 3 * MAX_ITEMS
    assert json.loads(b"".join(chunks)) == {
        "previous_items": list(map(json.loads, items)),
        "input": [{"role": "user", "content": "Hello"}],
        "previous_response_id": "resp_a",
        "seed": 1,
    }


def test_references_to_many_responses_are_resolved_a_little_at_a_time():
    stored = {f"resp_{i}": [b'{"content":"%d"}' % i] for i in range(4000)}
    chunks, most_calls = resolve(stored, input=[{"id": f"item_{i}_0"} for i in range(4000)])
    assert json.loads(b"".join(chunks)) == {"input": [{"content": str(i)} for i in range(4000)]}
    assert most_calls < 3 * MAX_ITEMS
