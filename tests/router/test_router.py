"""The router against fake workers. tests/e2e/test_pd*.py put real ones behind it."""

import asyncio
import gzip
import json
import signal
import subprocess
import sys
import zlib

import aiohttp
import pytest
from starlette.responses import Response

from atomlike.server.http.auth import OPEN_PATHS, Keys
from atomlike.server.http.limits import MAX_BODY_BYTES
from atomlike.server.router import worker_pool
from atomlike.server.router.app import Router
from atomlike.server.router.stream_tracker import StreamTracker
from atomlike.server.router.worker_pool import WorkerPool
from atomlike.server.routes import ROUTES
from tests.router.fake_workers import (
    PATH,
    FakeWorker,
    chunk,
    events_of,
    routed,
    started,
    streamed,
    text_of,
    until_health,
)
from tests.router.tools import in_a_loop, until
from tests.support.processes import Service, free_port, run


@in_a_loop
async def test_the_ticket_goes_from_prefill_to_decode_untouched():
    blob = b'"not\\u0020base64!"'  # A router that parsed this would refuse it or spell it differently.
    prefill = FakeWorker(reply=b'{"kv_transfer_params": {"x": 1.10, "prompt_token_ids_b64": ' + blob + b"}}")
    decode = FakeWorker(reply=b'{"answer": 42}')
    body = {
        "prompt": "hi",
        "max_completion_tokens": 9,
        "stream_options": {},
        "kv_transfer_params": {"evil": 1},
    }
    async with routed(decode, prefill_workers=[prefill]) as client:
        assert await (await client.post(PATH, json=body)).json() == {"answer": 42}
        prefill.reply = b'{"kv_transfer_params": {"x": 2}, "prompt_token_ids": [4, 5]}'
        await client.post(PATH, json=body)
    assert prefill.bodies[0] == {
        "prompt": "hi",
        "stream": False,
        "max_tokens": 1,
        "max_completion_tokens": 1,
        "return_token_ids": True,
        "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False},
    }
    assert b'{"x":1.10,"prompt_token_ids_b64":' + blob + b"}" in decode.requests[0][0]
    assert decode.bodies[1] == body | {"kv_transfer_params": {"x": 2, "prompt_token_ids": [4, 5]}}


@in_a_loop
async def test_a_replica_never_sees_a_clients_ticket():
    async with routed(worker := FakeWorker()) as client:
        await client.post(PATH, data=b'{"kv_transfer_params": {}, "kv\\u005ftransfer_params": {}, "n": 1}')
    assert worker.bodies == [{"n": 1}]


@in_a_loop
async def test_prefills_rejection_reaches_the_client_and_its_failure_does_not():
    prefill, decode = FakeWorker(status=400, reply=b'{"error": "bad"}'), FakeWorker()
    async with routed(decode, prefill_workers=[prefill]) as client:
        reply = await client.post(PATH, json={})
        assert (reply.status, await reply.json(), decode.requests) == (400, {"error": "bad"}, [])
        for prefill.status, prefill.reply in ((500, b"{}"), (200, b"<html>")):
            assert (await client.post(PATH, json={"prompt": "hi"})).status == 200
    assert decode.bodies == [{"prompt": "hi"}] * 2


@pytest.mark.parametrize("fault", ["cut", "error", "short"])
@pytest.mark.parametrize("fails_at", [0, 2])
@in_a_loop
async def test_a_stream_goes_on_elsewhere(fault, fails_at):
    first, second = FakeWorker(fault, fails_at), FakeWorker()
    async with routed(first, second) as client:
        events = await streamed(client)
        assert "atomlike:router_failovers_total 1.0" in await (await client.get("/metrics")).text()
    assert text_of(events) == "<0><1><2><3><4>" and events[-1] == "[DONE]"
    assert len({event["id"] for event in events[:-1]}) == 1 and "token_ids" not in str(events)
    assert second.bodies[0]["seed"] == first.bodies[0]["seed"]
    assert second.bodies[0].get("resume_token_ids") == ([[0, 1]] if fails_at else None)


@in_a_loop
async def test_a_clients_own_seed_ids_and_resume_are_kept():
    async with routed(FakeWorker("cut", 3), second := FakeWorker()) as client:
        events = await streamed(client, seed=0, return_token_ids=True, resume_token_ids=[[0]])
    assert [event["choices"][0]["token_ids"] for event in events[:-1]] == [[1], [2], [3], [4]]
    assert (second.bodies[0]["seed"], second.bodies[0]["resume_token_ids"]) == (0, [[0, 1, 2]])


@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_request_that_succeeds_is_sent_once_even_if_replies_are_false(stream, monkeypatch):
    """A reply that is also a mapping is false while it is empty, as aiohttp's were before 3.12."""
    for kind in (Response, aiohttp.ClientResponse):
        monkeypatch.setattr(kind, "__bool__", lambda _: False, raising=False)
    async with routed(worker := FakeWorker()) as client:
        async with asyncio.timeout(5):
            await streamed(client, stream=stream) if stream else await client.post(PATH, json={})
    assert len(worker.requests) == 1


@pytest.mark.parametrize(
    ("path", "body", "choices"),
    [
        ("/generate", {"n": 3, "sampling_params": {"n": 2}}, 2),
        ("/generate", {"n": 3, "sampling_params": {"n": None}}, 3),
        (PATH, {"sampling_params": {"n": 2}}, 1),
        (PATH, {"n": 2, "prompt": ["a", "b"]}, 4),
    ],
)
@in_a_loop
async def test_failover_resumes_as_many_choices_as_the_server_makes(path, body, choices):
    async with routed(FakeWorker("cut", 2), second := FakeWorker()) as client:
        await streamed(client, path, **body)
    assert len(second.bodies[0]["resume_token_ids"]) == choices


@pytest.mark.parametrize(
    ("path", "params", "seeded"),
    [
        ("/generate", {"sampling_seed": 0}, False),
        ("/generate", {"seed": 0}, False),
        ("/generate", {"sampling_seed": None}, True),
        (PATH, {"seed": 0}, True),
    ],
)
@in_a_loop
async def test_a_stream_gets_a_seed_unless_the_server_would_find_one(path, params, seeded):
    async with routed(worker := FakeWorker()) as client:
        await streamed(client, path, sampling_params=params)
    assert ("seed" in worker.bodies[0]) == seeded


@pytest.mark.parametrize(
    ("path", "body", "scored_only"),
    [
        (PATH, {"max_tokens": 0}, True),
        (PATH, {"max_tokens": 5, "max_completion_tokens": 0}, True),
        (PATH, {"max_tokens": 0, "max_completion_tokens": 5}, False),
        ("/generate", {"sampling_params": {"max_tokens": 0}}, True),
        ("/generate", {"sampling_params": {"max_tokens": 5, "max_new_tokens": 0}}, True),
        ("/generate", {"max_tokens": 0, "sampling_params": {"max_new_tokens": 5}}, False),
    ],
)
@in_a_loop
async def test_only_a_prompt_that_is_just_scored_goes_on_after_prefill_refuses_it(path, body, scored_only):
    async with routed(FakeWorker(), prefill_workers=[FakeWorker(status=400)]) as client:
        assert (await client.post(path, json=body)).status == (200 if scored_only else 400)


@in_a_loop
async def test_an_idle_connection_to_a_worker_is_kept_for_reuse(monkeypatch):
    monkeypatch.setattr(worker_pool, "PROBE_EVERY_S", 60)  # Health checks would keep the connection busy.
    async with routed(worker := FakeWorker()) as client:
        await client.post(PATH, json={})
        await asyncio.sleep(2.5)
        await client.post(PATH, json={})
    assert len(worker.peers) == 1


def test_events_may_be_split_anywhere():
    data = b"".join(chunk("a", token) for token in range(3)) + b"data: [DONE]\n\n"
    whole, _ = StreamTracker(PATH, {}).feed(data)
    tracker = StreamTracker(PATH, {})
    assert b"".join(tracker.feed(data[at : at + 1])[0] for at in range(len(data))) == whole
    assert tracker.ended and tracker.next_request()["resume_token_ids"] == [[0, 1, 2]]


@in_a_loop
async def test_with_nowhere_to_go_a_stream_fails_openly():
    async with routed(worker := FakeWorker("error", 2)) as client:
        events = await streamed(client)
    assert text_of(events) == "<0><1>"
    assert worker.url in events[-1]["error"]["message"] and events[-1]["error"]["code"] == 503


@in_a_loop
async def test_a_whole_reply_is_retried_and_the_last_refusal_kept():
    workers = FakeWorker("cut"), FakeWorker(status=429), FakeWorker(reply=b"7")
    async with routed(*workers) as client:
        assert await (await client.post(PATH, json={})).json() == 7
        workers[2].status = 429
        assert (await client.post(PATH, json={})).status == 429


@in_a_loop
async def test_a_hung_worker_loses_its_stream(monkeypatch):
    monkeypatch.setattr(worker_pool, "STALL_S", 0.1)
    async with routed(hung := FakeWorker("wait", 2), FakeWorker()) as client:
        events = asyncio.create_task(streamed(client))
        await until(lambda: hung.requests)
        assert not (await asyncio.wait([events], timeout=0.3))[0]  # It is slow, but still healthy.
        hung.health = 503
        assert text_of(await events) == "<0><1><2><3><4>"
        await until(lambda: hung.cancelled)


@pytest.mark.parametrize(("stage", "stream"), [(0, False), (0, True), (1, False), (1, True)])
@in_a_loop
async def test_a_clients_leaving_is_passed_on(stage, stream):
    workers = [FakeWorker("wait" if index == stage else None, 2) for index in range(2)]
    async with routed(workers[1], prefill_workers=workers[:1]) as client:
        asking = asyncio.create_task(streamed(client, stream=stream))
        await until(lambda: workers[stage].requests)
        asking.cancel()
        await until(lambda: workers[stage].cancelled)
        metrics = await (await client.get("/metrics")).text()
    assert "router_requests_running 0.0" in metrics and "router_failovers_total 0.0" in metrics


@in_a_loop
async def test_health_follows_the_workers():
    prefill, decode = FakeWorker(), FakeWorker()
    prefill.health = 503
    async with routed(decode, prefill_workers=[prefill]) as client:
        assert (await client.get("/health")).status == 503
        prefill.health = 200
        await until_health(client, 200)
        prefill.health = decode.health = 503
        await until_health(client, 503)
        reply = await client.post(PATH, json={})
        assert reply.status == 503 and "no decode server is healthy" in await reply.text()
        decode.health = 200
        await until_health(client, 200)
        assert (await client.post(PATH, json={})).status == 200


@in_a_loop
async def test_every_route_but_two_needs_the_key():
    routes = Router(WorkerPool([], ["http://127.0.0.1:1"]), "round_robin", Keys()).app.routes
    assert {*ROUTES, "/v1/models", "/server_info", "/docs", "/openapi.json"} < {each.path for each in routes}
    async with routed(worker := FakeWorker(), keys=["k"]) as client:
        for method, path in ((method, route.path) for route in routes for method in route.methods):
            body = {} if method == "POST" else None
            assert (await client.request(method, path, json=body)).status == (
                200 if path in OPEN_PATHS else 401
            )
            if "{" not in path:  # The others need an id that exists.
                reply = await client.request(method, path, json=body, headers={"x-api-key": "k"})
                assert reply.status == 200
    assert {headers["x-api-key"] for _, headers in worker.requests} == {"k"}


@in_a_loop
async def test_a_key_need_not_be_ascii():
    async with routed(FakeWorker(), keys=["clé"]) as client:  # aiohttp sends headers as UTF-8
        assert (await client.post(PATH, json={}, headers={"authorization": "Bearer clé"})).status == 200
        assert (await client.post(PATH, json={}, headers={"authorization": "Bearer clè"})).status == 401


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
@in_a_loop
async def test_a_compressed_body_is_inflated_up_to_the_limit(encoding, compress):
    body = {"prompt": "a" * 900_000}
    whole = compress(json.dumps(body).encode())
    async with routed(worker := FakeWorker()) as client:
        for data, status in (
            (compress(bytes(MAX_BODY_BYTES + 1)), 413),
            (b"{}", 400),
            (compress(b"") * 2000 + whole, 400),
            (whole[:-4], 400),
        ):
            reply = await client.post(PATH, data=data, headers={"content-encoding": encoding})
            assert (reply.status, (await reply.json())["error"]["param"]) == (status, "body")
        assert (await client.post(PATH, data=whole, headers={"content-encoding": encoding})).status == 200
        two = compress(b'{"prompt"') + compress(b': "b"}')
        assert (await client.post(PATH, data=two, headers={"content-encoding": encoding})).status == 200
        assert (
            await client.post(PATH, data=two + b"junk", headers={"content-encoding": encoding})
        ).status == 400
        assert worker.bodies == [body, {"prompt": "b"}]
        assert (await client.get("/v1/models", headers={"content-encoding": encoding})).status == 200


@in_a_loop
async def test_the_router_describes_the_servers_routes_with_their_types():
    async with routed(FakeWorker()) as client:
        paths = (await (await client.get("/openapi.json")).json())["paths"]
    forwarded = {"/v1/models", "/server_info", "/get_server_info", "/get_model_info"}
    own = {"/health", "/metrics", "/openapi.json", "/start_profile", "/stop_profile"}
    own |= {"/v1/models/{id}", "/v1/responses/{id}", "/v1/responses/{id}/input_items"}
    admin = {"/reset_prefix_cache", "/flush_cache", "/sleep", "/wake_up", "/is_sleeping"}
    assert set(paths) == {*ROUTES, *forwarded, *own, *admin, "/update_weights_from_disk"}
    replies = paths[PATH]["post"]["responses"]["200"]["content"]
    assert replies["application/json"]["schema"]["$ref"].endswith("/CompletionResponse")
    events = [each["$ref"].rpartition("/")[2] for each in replies["text/event-stream"]["schema"]["anyOf"]]
    assert events == ["CompletionChunk", "ErrorResponse"]


@in_a_loop
async def test_bad_bodies_get_an_error_in_openais_shape():
    async def endless():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield bytes(2**20)

    deep = b'{"a":' + b"[" * 10**6
    async with routed(worker := FakeWorker()) as client:
        for body, status in (
            (b"", 400),
            (b"[]", 400),
            (b"\xff", 400),
            (b'{"\xff": 1}', 400),
            (deep, 400),
            (endless(), 413),
        ):
            reply = await client.post(PATH, data=body)
            assert (reply.status, (await reply.json())["error"]["param"]) == (status, "body")
        assert (await (await client.get("/nowhere")).json())["error"]["code"] == 404
        assert not worker.requests
        for body in (
            b'{"prompt": "\\ud83d"}',
            b'{"stream": 0, "n": "x", "prompt": [["a"], 5], "sampling_params": 1}',
        ):
            assert (await client.post(PATH, data=body)).status == 200
            assert worker.bodies[-1] == json.loads(body)


@in_a_loop
async def test_sigterm_finishes_streams_and_refuses_new_ones():
    async with started(worker := FakeWorker("wait", 2)):
        router = Service(
            "route", "--worker", worker.url, f"http://127.0.0.1:{free_port()}", "--policy", "round-robin"
        )
        await asyncio.to_thread(router.__enter__)
        async with aiohttp.ClientSession(router.url) as client:
            try:
                events = asyncio.create_task(streamed(client))
                await until(lambda: worker.requests)
                router.process.send_signal(signal.SIGTERM)
                await until_health(client, 503)
                assert (await client.post(PATH, json={})).status == 503
                worker.go.set()
                assert text_of(await events) == "<0><1><2><3><4>"
                assert await asyncio.to_thread(router.process.wait) == 0
            finally:
                router.kill()


@pytest.mark.parametrize("second_signal", [False, True])
@in_a_loop
async def test_the_drain_timeout_or_a_second_signal_ends_requests_with_an_error(second_signal):
    async with started(worker := FakeWorker("wait", 2)):
        router = Service("route", "--worker", worker.url, "--drain-timeout", 600 if second_signal else 0.5)
        await asyncio.to_thread(router.__enter__)
        async with aiohttp.ClientSession(router.url) as client:
            try:
                whole = asyncio.ensure_future(client.post(PATH, json={}))
                stream = await client.post(PATH, json={"stream": True, "max_tokens": 5})
                await until(lambda: len(worker.requests) == 2)
                router.process.send_signal(signal.SIGTERM)
                if second_signal:
                    await until_health(client, 503)
                    router.process.send_signal(signal.SIGINT)
                assert "the router is shutting down" in (await events_of(stream))[-1]["error"]["message"]
                assert (await whole).status == 503
                assert await asyncio.to_thread(router.process.wait) == 0
                assert "Traceback" not in router.log
            finally:
                router.kill()


@in_a_loop
async def test_a_slow_client_slows_its_worker_and_loses_nothing_in_a_failover(monkeypatch):
    monkeypatch.setattr(worker_pool, "STALL_S", 0.1)
    first, second, count = FakeWorker(padding=1 << 16), FakeWorker(), 2000
    async with routed(first, second) as client:
        reply = await client.post(PATH, json={"stream": True, "max_tokens": count})
        written = None
        while written != first.written:
            written = first.written
            await asyncio.sleep(0.5)
        assert written < count / 2
        first.health = 503
        await until(lambda: second.requests)
        assert text_of(await events_of(reply)) == "".join(f"<{token}>" for token in range(count))


@in_a_loop
async def test_only_the_listed_headers_are_forwarded_in_each_direction():
    headers = {"X-Request-Id": "a-1", "Anthropic-Version": "1", "Cookie": "a=b"}
    async with routed(worker := FakeWorker()) as client:
        for body in ({}, {"stream": True, "max_tokens": 1}):
            reply = await client.post(PATH, json=body, headers=headers)
            assert reply.headers["X-Request-Id"] == "a-1" and "X-Private" not in reply.headers
            assert [worker.requests[-1][1].get(name) for name in headers] == ["a-1", "1", None]


def test_the_router_loads_neither_torch_nor_a_second_http_server():
    code = "import sys, atomlike.cli.route; print({'torch', 'aiohttp.web'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--prefill", "http://127.0.0.1:1"], "give both"),
        (["--worker", "localhost:1"], "is not a server's URL"),
    ],
)
def test_a_wrong_command_line_is_explained(words, message):
    result = run("route", *words)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr
