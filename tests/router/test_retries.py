"""A request that kills workers is stopped early, and other requests survive their workers' failures."""

import asyncio
import json

import pytest

from atomlike.server.router import worker_pool
from tests.router.fake_workers import PATH, FakeWorker, events_of, metric, routed, streamed, text_of
from tests.router.tools import in_a_loop, until

DIED = json.dumps({"error": {"message": "the engine stopped", "code": 503, "engine_died": True}}).encode()
DEATHS = {
    "its connection breaks": {"fault": "cut"},
    "it reports its engine's death": {"status": 503, "reply": DIED},
    "it hangs": {"fault": "wait"},
}


def tokens(count):
    return "".join(f"<{token}>" for token in range(count))


class DyingWorker(FakeWorker):
    async def handle(self, request):
        if request.path == PATH:
            self.health = 503
        return await super().handle(request)


@pytest.mark.parametrize("num_prefills", [0, 1, 3])
@pytest.mark.parametrize("death", DEATHS)
@in_a_loop
async def test_a_request_kills_at_most_two_workers(death, num_prefills, monkeypatch):
    monkeypatch.setattr(worker_pool, "STALL_S", 0.05)
    monkeypatch.setattr(worker_pool, "LAST_STALL_S", 0.05)
    workers = [DyingWorker(**DEATHS[death]) for _ in range(5)]
    async with routed(*workers[num_prefills:], prefill_workers=workers[:num_prefills]) as client:
        reply = await client.post(PATH, json={"stream": num_prefills == 0, "max_tokens": 5})
    assert reply.status == 503 and sum(worker.health != 200 for worker in workers) == 2


@in_a_loop
async def test_one_token_from_each_worker_does_not_clear_a_stream():
    """This request survives each prefill, and kills in the first decode step."""
    workers = [FakeWorker("error", fails_at) for fails_at in range(1, 6)]
    async with routed(*workers) as client:
        events = await streamed(client, max_tokens=9)
    assert text_of(events) == tokens(2) and "may be the cause" in events[-1]["error"]["message"]
    assert sum(len(worker.requests) for worker in workers) == 2


@in_a_loop
async def test_a_stream_that_makes_progress_survives_any_number_of_deaths():
    workers = [FakeWorker("cut", fails_at) for fails_at in (10, 20, 30, 40)]
    async with routed(*workers, FakeWorker()) as client:
        assert text_of(await streamed(client, max_tokens=50)) == tokens(50)
        assert await metric(client, "router_failovers_total") == 4


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_refusals_are_not_deaths(stream):
    prefills = [FakeWorker(status=503), FakeWorker(status=429)]
    decodes = [FakeWorker(status=429), FakeWorker("cut"), FakeWorker(status=503), FakeWorker()]
    async with routed(*decodes, prefill_workers=prefills) as client:
        assert (await client.post(PATH, json={"stream": stream, "max_tokens": 1})).status == 200
    assert all(worker.requests for worker in prefills + decodes)


@in_a_loop
async def test_a_worker_that_timed_out_the_routers_upload_is_passed_over():
    """A worker that has been frozen does this when it goes on. The client's own upload was complete."""
    workers = [FakeWorker(status=408), FakeWorker(status=408), FakeWorker()]
    async with routed(*workers) as client:
        assert (await client.post(PATH, json={})).status == 200
    assert all(worker.requests for worker in workers)


@in_a_loop
async def test_a_full_fleet_is_not_asked_worker_by_worker():
    workers = [FakeWorker(status=429) for _ in range(24)]
    async with routed(*workers) as client:
        assert (await client.post(PATH, json={})).status == 429
    assert sum(len(worker.requests) for worker in workers) == 16


@in_a_loop
async def test_a_likely_killer_waits_until_the_running_streams_have_resumed():
    """If both went to the next worker at once, its death would be the innocent stream's second."""
    first, second = FakeWorker("wait", 10), FakeWorker("wait", 10)
    second.health = 503
    async with routed(first, second) as client:
        stream = await client.post(PATH, json={"stream": True, "max_tokens": 30})
        await stream.content.readuntil(b"<9>")
        await stream.content.readuntil(b"\n\n")
        suspect = asyncio.ensure_future(client.post(PATH, json={}))
        await until(lambda: len(first.requests) == 2)
        second.health = 200
        while await metric(client, "router_worker_healthy") < 2:
            await asyncio.sleep(0.01)
        first.close_connections()
        await until(lambda: second.requests)
        await asyncio.sleep(0.3)
        assert [body.get("stream") for body in second.bodies] == [True]
        second.go.set()
        assert tokens(10) + text_of(await events_of(stream)) == tokens(30)
        assert (await suspect).status == 200
