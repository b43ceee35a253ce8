"""The HTTP stack that the server and the router share, under a small app of its own."""

import asyncio
import base64
import contextlib
import json

import aiohttp
import msgspec
import pytest
import uvicorn

from atomlike.errors import EngineError, RequestError
from atomlike.server.http import limits, listener, sockets
from atomlike.server.http.app import HttpApp
from atomlike.server.http.auth import Keys
from atomlike.server.http.errors import ErrorResponse
from atomlike.server.http.limits import MAX_BODY_BYTES, SMALL_BODY_BYTES
from atomlike.server.http.listener import listening
from atomlike.server.http.openapi import Operation
from atomlike.server.http.responses import json_response
from tests.router.tools import in_a_loop, until

ERRORS = {"request": RequestError("n", "is bad"), "engine": EngineError("died"), "bug": KeyError("secret")}


class Ask(msgspec.Struct):
    stream: bool = False
    wait: bool = False
    error: str = ""
    endless: bool = False


class Answer(msgspec.Struct):
    caller: str


class Piece(msgspec.Struct):
    text: str


class Toy:
    def __init__(self, keys=(), **options):
        self.app = HttpApp("toy", Keys(keys), **options)
        self.app.add_raw_route(
            Operation("POST", "/ask", "Ask", Ask, Answer, Piece, any_origin=True), self.ask
        )
        self.app.add_control_route(Operation("GET", "/health", "Health"), self.health)
        self.go, self.waiting, self.cancelled = asyncio.Event(), 0, 0

    async def health(self, _):
        return json_response({})

    async def ask(self, request):
        ask = msgspec.json.decode(b"".join(request.chunks), type=Ask)
        if ask.stream:
            await request.events.start()
            await request.events.write(b"data: 1\n\n")
        if ask.error:
            raise ERRORS[ask.error]
        while ask.endless:
            await request.events.write(bytes(1 << 16))
            await asyncio.sleep(0)
        if ask.wait:
            self.waiting += 1
            try:
                await self.go.wait()
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
        if ask.stream:
            return await request.events.end(b"data: 2\n\n")
        return json_response(Answer(request.caller))

    @contextlib.asynccontextmanager
    async def client(self):
        sock = sockets.reserve("127.0.0.1", 0)
        async with listening(self.app, sock), aiohttp.ClientSession(sockets.url_of(sock)) as client:
            yield client


@in_a_loop
async def test_a_stream_passes_through_added_middleware_event_by_event():
    def shouting(app):
        async def middleware(scope, receive, send):
            await app(
                scope, receive, lambda message: send(message | {"body": message.get("body", b"").upper()})
            )

        return middleware

    toy = Toy()
    toy.app.add_middleware(shouting)
    async with toy.client() as client:
        reply = await client.post("/ask", json={"stream": True, "wait": True})
        assert reply.content_type == "text/event-stream"
        assert await reply.content.readuntil(b"\n\n") == b"DATA: 1\n\n"
        toy.go.set()
        assert await reply.content.read() == b"DATA: 2\n\n"


@pytest.mark.parametrize(
    ("allowed", "marked"),
    [([], None), (["*"], "*"), (["HTTP://Page.test:80/"], "http://page.test"), (["http://other.test"], None)],
)
@in_a_loop
async def test_cors_answers_preflights_and_marks_streams_and_errors_only_for_allowed_origins(allowed, marked):
    toy = Toy(["k"], allowed_origins=allowed)

    @toy.app.get("/broken")
    async def broken():
        raise KeyError

    origin = {"Origin": "http://page.test"}
    keyed = origin | {"x-api-key": "k"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with toy.client() as client:
        preflight = await client.options("/ask", headers=origin | asked)
        replies = [
            await client.post("/ask", json={"stream": True}, headers=keyed),
            await client.post("/ask", json={"error": "request"}, headers=keyed),
            await client.post("/ask", json={}, headers=origin),
            await client.get("/broken", headers=keyed),
        ]
    assert [reply.status for reply in replies] == [200, 400, 401, 500]
    assert preflight.ok == bool(marked)
    assert {reply.headers.get("Access-Control-Allow-Origin") for reply in [preflight, *replies]} == {marked}
    if marked:
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
        assert "x-request-id" in replies[0].headers["Access-Control-Expose-Headers"]


@pytest.mark.parametrize("allowed", [[], ["*"], ["http://named.test"]])
@in_a_loop
async def test_only_its_own_and_named_origins_change_state_however_the_route_was_added(allowed):
    calls = []

    async def change(_):
        calls.append(1)
        return json_response({})

    toy = Toy(allowed_origins=allowed)
    toy.app.add_control_route(Operation("POST", "/control", "Change"), change)
    toy.app.add_raw_route(Operation("DELETE", "/things/{id}", "Forget"), change)
    toy.app.add_route("/plain", change, methods=["PUT"])
    async with toy.client() as client:
        own = str((await client.get("/health")).url.origin())
        for method, path in ("POST", "/control"), ("DELETE", "/things/a"), ("PUT", "/plain"):
            for origin in None, own, "http://named.test", "http://page.test", "http://127.0.0.1", "null":
                calls.clear()
                reply = await client.request(method, path, headers={"Origin": origin} if origin else {})
                is_let_in = origin in (None, own, *allowed)
                assert (reply.status, len(calls)) == ((200, 1) if is_let_in else (403, 0))
        assert (await reply.json())["error"]["param"] == "Origin"


@pytest.mark.parametrize("decorated", [False, True])
@pytest.mark.parametrize("stream", [False, True])
@in_a_loop
async def test_a_disconnect_cancels_the_handler(stream, decorated, caplog):
    toy = Toy()
    if decorated:

        @toy.app.middleware("http")
        async def passing(request, call_next):
            return await call_next(request)

    async def ask():
        async with client.post("/ask", json={"stream": stream, "wait": True}) as reply:
            await reply.read()

    async with toy.client() as client:
        asking = asyncio.create_task(ask())
        await until(lambda: toy.waiting)
        asking.cancel()
        await toy.app.wait_until_idle()
        assert toy.cancelled == 1
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.parametrize(("error", "status"), [("request", 400), ("engine", 503), ("bug", 500)])
@in_a_loop
async def test_errors_have_the_documented_type(error, status):
    async with Toy().client() as client:
        reply = await client.post("/ask", json={"error": error})
        body = await reply.read()
    assert reply.status == msgspec.json.decode(body, type=ErrorResponse).error.code == status
    assert ("Retry-After" in reply.headers) == (status == 503) and b"secret" not in body


@in_a_loop
async def test_an_ordinary_fastapi_route_needs_the_key_and_is_described():
    toy = Toy(["k"])

    @toy.app.get("/added")
    async def added() -> int:
        return 7

    async with toy.client() as client:
        refused = await client.get("/added")
        assert (refused.status, refused.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert await (await client.get("/added", headers={"x-api-key": "k"})).json() == 7
    assert set(toy.app.openapi()["paths"]) == {"/added", "/ask", "/health", "/openapi.json"}


@in_a_loop
async def test_a_path_parameter_reaches_the_handler_and_is_described_but_is_no_label():
    async def find(request):
        if request.method == "DELETE":
            raise RequestError("id", "is not known", 404)
        return json_response(request.path_params)

    toy = Toy()
    toy.app.add_control_route(Operation("GET", "/things/{id:path}", "Find"), find)
    toy.app.add_raw_route(Operation("DELETE", "/things/{id:path}", "Forget"), find)
    async with toy.client() as client:
        assert await (await client.get("/things/a/b%2Fc")).json() == {"id": "a/b/c"}
        assert (await client.delete("/things/a")).status == 404
    labels = {"route": "/things/{id}", "status": "404"}
    assert toy.app.metrics.registry.get_sample_value("toy_requests_refused_total", labels) == 1
    described = toy.app.openapi()["paths"]["/things/{id}"]
    assert [described[method]["parameters"][0]["name"] for method in ("get", "delete")] == ["id", "id"]


def test_the_schema_has_requests_replies_events_errors_and_keys():
    def types(content):
        schemas = {media: each["schema"] for media, each in content["content"].items()}
        return {
            media: " or ".join(each["$ref"].rpartition("/")[2] for each in schema.get("anyOf", [schema]))
            for media, schema in schemas.items()
        }

    document = Toy(["k"]).app.openapi()
    ask = document["paths"]["/ask"]["post"]
    assert types(ask["requestBody"]) == {"application/json": "Ask"}
    assert types(ask["responses"]["200"]) == {
        "application/json": "Answer",
        "text/event-stream": "Piece or ErrorResponse",
    }
    assert types(ask["responses"]["default"]) == {"application/json": "ErrorResponse"}
    assert {"Ask", "Answer", "Piece", "ErrorResponse"} < set(document["components"]["schemas"])
    assert document["security"] == [{name: []} for name in document["components"]["securitySchemes"]]
    assert document["paths"]["/health"]["get"]["security"] == []
    assert {} in Toy().app.openapi()["security"]


@in_a_loop
async def test_a_browser_opens_docs_and_nothing_else_with_the_key_as_its_password():
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(b"anyone:" + password).decode()}

    async with Toy(["k:1"]).client() as client:
        for wrong in ({}, basic(b"k"), basic(b"\xff"), {"Authorization": "Basic é"}):
            reply = await client.get("/docs", headers=wrong)
            assert reply.status == 401 and reply.headers["WWW-Authenticate"].startswith("Basic ")
        page = await client.get("/docs", headers=basic(b"k:1"))
        assert page.content_type == "text/html" and '"/ask"' in await page.text()
        assert (await client.get("/openapi.json", headers=basic(b"k:1"))).status == 401
        assert (await client.post("/ask", json={}, headers=basic(b"k:1"))).status == 401


@in_a_loop
async def test_draining_refuses_new_work_and_waits_for_the_old():
    toy = Toy()
    async with toy.client() as client:
        running = asyncio.ensure_future(client.post("/ask", json={"wait": True}))
        await until(lambda: toy.waiting)
        toy.app.draining = True
        idle = asyncio.create_task(toy.app.wait_until_idle())
        refused = await client.post("/ask", json={})
        assert refused.status == 503 and "the toy is shutting down" in await refused.text()
        assert (await client.head("/health")).status == 200 and not idle.done()
        toy.go.set()
        await idle
        assert (await running).status == 200


@in_a_loop
async def test_large_bodies_share_a_budget_and_small_ones_always_pass():
    toy = Toy(max_buffered_bytes=3 * SMALL_BODY_BYTES)
    large = {"padding": "x" * (3 * SMALL_BODY_BYTES - 100)}
    async with toy.client() as client:
        holder = asyncio.ensure_future(client.post("/ask", json=large | {"wait": True}))
        await until(lambda: toy.waiting)
        assert (await client.post("/ask", json=large)).status == 429
        assert (await client.post("/ask", json={"padding": "x" * 999})).status == 200
        toy.go.set()
        await holder
        assert (await client.post("/ask", json=large)).status == 200


@pytest.mark.parametrize(("path", "status"), [("/ask", 413), ("/nowhere", 404)])
@in_a_loop
async def test_a_client_that_sends_all_of_a_refused_chunked_body_learns_why(path, status):
    sock = sockets.reserve("127.0.0.1", 0)
    async with listening(Toy().app, sock):
        reader, writer = await asyncio.open_connection(*sock.getsockname())
        writer.write(
            f"POST {path} HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )
        for _ in range(2 * MAX_BODY_BYTES >> 20):
            writer.write(b"100000\r\n" + bytes(1 << 20) + b"\r\n")
            await writer.drain()
        writer.write(b"0\r\n\r\n")
        reply = await reader.read()
        writer.close()
    assert json.loads(reply.partition(b"\r\n\r\n")[2])["error"]["code"] == status


@pytest.mark.parametrize("piece_size", [7, 10**4])
@in_a_loop
async def test_an_offer_to_upgrade_is_ignored(piece_size):
    """Java's HttpClient and `curl --http2` send this. Two requests show that the connection goes on."""
    body = b'{"error": "request"}'
    request = b"POST /ask HTTP/1.1\r\nHost: toy\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
    request += b"HTTP2-Settings: AAMAAABk\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    sock = sockets.reserve("127.0.0.1", 0)
    async with listening(Toy().app, sock):
        reader, writer = await asyncio.open_connection(*sock.getsockname())
        for _ in range(2):
            for start in range(0, len(request), piece_size):
                writer.write(request[start : start + piece_size])
                await asyncio.sleep(0.001)
            assert b"n: is bad" in await reader.readuntil(b"}}")
        writer.close()


@contextlib.asynccontextmanager
async def raw_connections(toy):
    """Yield a function that connects to the toy and sends it some bytes."""
    sock = sockets.reserve("127.0.0.1", 0)

    async def connect(data):
        reader, writer = await asyncio.open_connection(*sock.getsockname())
        stack.callback(writer.close)
        writer.write(data)
        return reader, writer

    async with listening(toy.app, sock):
        with contextlib.ExitStack() as stack:
            yield connect


def head(length):
    return b"POST /ask HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length


@pytest.mark.parametrize("trickles", [False, True])
@in_a_loop
async def test_stalled_uploads_time_out_and_give_their_room_back(trickles, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_STALL_SECONDS", 0.5, raising=False)
    size = 2 * SMALL_BODY_BYTES
    async with raw_connections(Toy(max_buffered_bytes=16 * size + 9999)) as connect:
        uploads = [await connect(head(2 * size) + bytes(size)) for _ in range(16)]
        replies = asyncio.gather(*(reader.readuntil(b"}}") for reader, _ in uploads))
        async with asyncio.timeout(10):
            while trickles and not (await asyncio.wait([replies], timeout=0.05))[0]:
                for _, writer in uploads:
                    writer.write(b" ")
            assert all(reply.startswith(b"HTTP/1.1 408") for reply in await replies)
        reader, _ = await connect(head(size) + b"{}".ljust(size))
        assert b" 200 " in await reader.readline()


@in_a_loop
async def test_a_slow_upload_that_keeps_up_is_not_timed_out(monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_STALL_SECONDS", 1.0, raising=False)
    async with raw_connections(Toy()) as connect:
        reader, writer = await connect(head(2 + 15 * SMALL_BODY_BYTES) + b"{}")
        for _ in range(15):
            await asyncio.sleep(0.1)
            writer.write(b" " * SMALL_BODY_BYTES)
        assert b" 200 " in await reader.readline()


@pytest.mark.parametrize(("room", "status"), [(1 << 20, b" 200 "), (1 << 10, b" 408 ")])
@in_a_loop
async def test_an_upload_over_a_slow_link_is_timed_out_only_when_room_is_short(room, status, monkeypatch):
    """It sends at most 5,000 bytes a second, as each of many clients on one uplink may."""
    monkeypatch.setattr(limits, "UPLOAD_STALL_SECONDS", 1.0)
    async with raw_connections(Toy(max_buffered_bytes=room)) as connect:
        reader, writer = await connect(head(2 + 20 * 500) + b"{}")
        reply = asyncio.ensure_future(reader.readline())
        for _ in range(20):
            if not (await asyncio.wait([reply], timeout=0.1))[0]:
                writer.write(b" " * 500)
        assert status in await reply


@pytest.mark.parametrize("sent", [b"", b"POST /ask HTTP/1.1\r\nX: ", head(2) + b"{}" + b"GET /"])
@in_a_loop
async def test_a_connection_whose_headers_do_not_come_is_closed(sent, monkeypatch):
    monkeypatch.setattr(listener, "KEEP_ALIVE_SECONDS", 0.2)
    async with raw_connections(Toy()) as connect:
        reader, writer = await connect(sent)
        if b"{}" in sent:
            await reader.readuntil(b"}")
            writer.write(b"health")
        assert await asyncio.wait_for(reader.read(), 10) == b""


@in_a_loop
async def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(listener, "WRITE_STALL_SECONDS", 0.1, raising=False)
    toy, body = Toy(), b'{"stream": true, "endless": true}'
    async with raw_connections(toy) as connect:
        reader, _ = await connect(head(len(body)) + body)
        assert b" 200 " in await reader.readline()
        await asyncio.wait_for(toy.app.wait_until_idle(), 10)


@in_a_loop
async def test_a_bug_in_the_middle_of_a_stream_ends_it_with_an_error_event(caplog):
    async with Toy().client() as client:
        reply = await client.post("/ask", json={"stream": True, "error": "bug"})
        last = (await reply.read()).split(b"data: ")[-1]
    assert json.loads(last)["error"]["code"] == 500
    assert f"request_id={reply.headers['X-Request-Id']}" in caplog.text and "KeyError" in caplog.text


@in_a_loop
async def test_a_failure_of_the_listener_ends_the_block(monkeypatch):
    monkeypatch.setattr(uvicorn.Server, "on_tick", None)
    with pytest.raises(EngineError, match="the HTTP listener failed: TypeError"):
        async with asyncio.timeout(10), listening(Toy().app, sockets.reserve("127.0.0.1", 0)):
            await asyncio.Event().wait()
