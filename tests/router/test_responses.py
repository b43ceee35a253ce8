"""The router keeps the store of /v1/responses, so its workers need none."""

import json

import pytest

from tests.router.fake_workers import FakeWorker, routed
from tests.router.tools import in_a_loop

PATH = "/v1/responses"
OUTPUT = {"id": "msg_k_0", "type": "message", "role": "assistant", "content": "Hi"}
REPLY = json.dumps({"id": "resp_k", "output": [OUTPUT]}).encode()
HELLO = {"role": "user", "content": "Hello"}


@in_a_loop
async def test_the_next_turn_goes_to_another_worker_with_its_history():
    async with routed(one := FakeWorker(reply=REPLY), other := FakeWorker(reply=REPLY)) as client:
        await client.post(PATH, json={"input": "Hello", "previous_items": [OUTPUT]})
        await client.post(PATH, json={"previous_response_id": "resp_k", "input": [{"id": "msg_k_0"}]})
    assert one.bodies == [{"input": [HELLO]}]
    assert other.bodies == [
        {"previous_response_id": "resp_k", "previous_items": [HELLO, OUTPUT], "input": [OUTPUT]}
    ]


@in_a_loop
async def test_a_router_without_keys_still_keeps_its_workers_callers_apart():
    async with routed(FakeWorker(reply=REPLY)) as client:
        await client.post(PATH, json={"input": "Hello"}, headers={"authorization": "Bearer mine"})
        for headers, status in (({}, 404), ({"x-api-key": "other"}, 404), ({"x-api-key": "mine"}, 200)):
            for path, body in (
                (PATH, {"previous_response_id": "resp_k"}),
                (PATH, {"input": [{"id": "msg_k_0"}]}),
            ):
                assert (
                    await client.post(path, json=body | {"store": False}, headers=headers)
                ).status == status
            for method in ("GET", "DELETE"):
                assert (await client.request(method, f"{PATH}/resp_k", headers=headers)).status == status


@in_a_loop
async def test_references_cannot_grow_a_body_past_its_limit():
    large = json.dumps({"id": "resp_k", "output": [OUTPUT | {"content": "x" * (1 << 20)}]}).encode()
    async with routed(worker := FakeWorker(reply=large)) as client:
        await (await client.post(PATH, json={"input": "Hello"})).read()
        reply = await client.post(PATH, json={"input": [{"id": "msg_k_0"}] * 10000})
        assert reply.status == 413 and "makes a conversation of more than" in await reply.text()
    assert len(worker.requests) == 1


@in_a_loop
async def test_with_no_store_the_reply_is_told_to_say_so():
    async with routed(worker := FakeWorker(reply=REPLY), response_store_bytes=0) as client:
        await client.post(PATH, json={"input": "Hello"})
        assert (await client.get(f"{PATH}/resp_k")).status == 404
    assert worker.bodies[0]["store"] is False


class DyingWorker(FakeWorker):
    async def _stream(self, request, body):
        stream = await self.open_stream(request)
        created = {"type": "response.created", "response": {"id": "resp_k"}, "token_ids": [5]}
        if "resume_token_ids" not in body:
            await stream.write(b"data: %b\n\n" % json.dumps(created).encode())
        return stream


@pytest.mark.parametrize("store", [True, False])
@in_a_loop
async def test_a_stream_that_no_worker_can_finish_ends_as_a_failed_response(store):
    async with routed(DyingWorker()) as client:
        text = await (await client.post(PATH, json={"input": "Hello", "stream": True, "store": store})).text()
        assert (await client.get(f"{PATH}/resp_k")).status == 404
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    kinds = ["response.created", "error", "response.failed"]
    assert [(event["sequence_number"], event["type"]) for event in events] == list(enumerate(kinds))
    assert (events[-1]["response"]["id"], events[-1]["response"]["error"]["code"]) == (
        "resp_k",
        "server_error",
    )
