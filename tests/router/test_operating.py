"""What an operator sees of the router: request ids, log lines, counters and profiling."""

import asyncio
import json
import logging

import pytest

from tests.router.fake_workers import PATH, FakeWorker, metric, routed, streamed
from tests.router.tools import in_a_loop, until

TICKET = b'{"kv_transfer_params": {"transfer_id": "t-1"}}'


@pytest.fixture(autouse=True)
def info_lines(caplog):
    caplog.set_level(logging.INFO, "atomlike")


@pytest.mark.parametrize(
    ("given", "used"), [(None, None), ("abc-1", "abc-1"), ('a b"\t%s', "a_b___s"), ("x" * 999, "x" * 128)]
)
@in_a_loop
async def test_one_id_goes_to_both_workers_the_log_and_the_client(given, used, caplog):
    prefill, decode = FakeWorker(reply=TICKET), FakeWorker()
    async with routed(decode, prefill_workers=[prefill]) as client:
        reply = await client.post(PATH, json={}, headers={"X-Request-Id": given} if given else {})
    [id] = reply.headers.getall("X-Request-Id")
    assert id == used or (given is None and len(id) == 24)
    assert [worker.requests[0][1]["X-Request-Id"] for worker in (prefill, decode)] == [id, id]
    assert caplog.messages[-1].startswith(f"[request_id={id} transfer_id=t-1 finish_reason=complete] {PATH}")
    assert caplog.messages[-1].endswith(f"by prefill {prefill.url}, decode {decode.url}")


@in_a_loop
async def test_each_refusal_has_a_line_and_a_count(caplog):
    key = {"x-api-key": "k"}
    async with routed(worker := FakeWorker(), keys=["k"]) as client:
        for worker.status, path, body, headers, route, status in (
            (200, PATH, b"{}", {}, PATH, 401),
            (200, "/no%0Awhere", b"{}", key, "other", 404),
            (200, "/v1/models", b"{}", key, "/v1/models", 405),
            (200, "/generate", b"secret", key, "/generate", 400),
            (400, PATH, b"{}", key, PATH, 400),
            (429, PATH, b"{}", key, PATH, 429),
            (200, PATH, b"", key | {"Content-Length": str(1 << 30), "Connection": "close"}, PATH, 413),
        ):
            reply = await client.post(path, data=body, headers=headers)
            assert reply.status == status
            assert await metric(client, "router_requests_refused_total", route=route, status=str(status)) == 1
            line = caplog.messages[-1]
            assert f" with {status}: " in line and reply.headers["X-Request-Id"] in line
            assert line.isprintable() and "secret" not in line
        assert (await client.get("/health", headers={f"x-{n}": "a" * 8000 for n in range(9)})).status == 400
        assert await metric(client, "router_requests_refused_total", route="other", status="400") == 1


@in_a_loop
async def test_each_ending_has_a_line_and_a_count(caplog):
    async with routed(worker := FakeWorker(fails_at=2)) as client:
        await streamed(client)
        worker.fault = "error"
        await streamed(client)
        worker.fault = "wait"
        (await client.post(PATH, json={"stream": True, "max_tokens": 5})).close()
        await until(lambda: "abort" in caplog.text)
        for reason in ("complete", "error", "abort"):
            assert await metric(client, "router_requests_finished_total", finish_reason=reason) == 1
            assert caplog.text.count(f"finish_reason={reason}]") == 1
        assert await metric(client, "router_e2e_request_latency_seconds_count") == 1


@pytest.mark.parametrize("ending", ["leaves in prefill", "leaves in decode", 400, 429, 200])
@in_a_loop
async def test_prefill_is_told_to_free_its_hold_however_the_request_ends(ending):
    prefill = FakeWorker("wait" if ending == "leaves in prefill" else None, reply=TICKET)
    decode = FakeWorker(status=ending) if isinstance(ending, int) else FakeWorker("wait")
    async with routed(decode, prefill_workers=[prefill]) as client:
        asking = asyncio.ensure_future(client.post(PATH, json={}))
        if isinstance(ending, int):
            assert (await asking).status == ending
        else:
            await until(lambda: (prefill if prefill.fault else decode).requests)
            asking.cancel()
    assert prefill.released == [prefill.requests[0][1]["X-KV-Hold-Id"]]


@in_a_loop
async def test_a_prefill_that_is_full_gets_no_release_on_top():
    async with routed(FakeWorker(), prefill_workers=[prefill := FakeWorker(status=429)]) as client:
        assert (await client.post(PATH, json={})).status == 200
    assert len(prefill.requests) == 1 and not prefill.released


@in_a_loop
async def test_a_client_that_leaves_after_the_last_event_has_not_aborted(caplog):
    class Lingering(FakeWorker):
        async def _stream(self, request, body):
            await super()._stream(request, body)
            await self.go.wait()

    async with routed(Lingering()) as client:
        reply = await client.post(PATH, json={"stream": True, "max_tokens": 2})
        await reply.content.readuntil(b"[DONE]")
        reply.close()
        await until(lambda: "finish_reason" in caplog.text)
    assert "finish_reason=complete" in caplog.text


@in_a_loop
async def test_profiling_reaches_every_worker_and_reports_those_that_fail():
    workers = [FakeWorker(reply=json.dumps({"traces": [f"/t/{number}"]}).encode()) for number in range(3)]
    workers[1].health = 503
    async with routed(*workers[1:], prefill_workers=workers[:1]) as client:
        for path in ("/start_profile", "/stop_profile"):
            reply = await client.post(path)
            assert (reply.status, (await reply.json())["traces"]) == (200, ["/t/0", "/t/1", "/t/2"])
        assert [len(worker.requests) for worker in workers] == [2, 2, 2]

        error = {"error": {"message": "no folder", "type": "", "param": None, "code": 400}}
        workers[1].status, workers[1].reply, workers[2].fault = 400, json.dumps(error).encode(), "cut"
        reply = await client.post("/stop_profile")
        result = await reply.json()
        assert (reply.status, result["status"], result["traces"]) == (502, "partial", ["/t/0"])
        assert [each["status"] for each in result["workers"]] == [200, 400, 502]
        assert f"2 of 3 workers failed: decode {workers[1].url}: no folder" in result["error"]["message"]

        workers[0].status, workers[2].status, workers[2].fault = 400, 400, None
        reply = await client.post("/start_profile")
        assert (reply.status, (await reply.json())["status"]) == (400, "failed")
