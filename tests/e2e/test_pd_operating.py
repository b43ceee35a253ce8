"""A real prefill, decode and router with an API key: hang-ups, request ids, ATOM's routes and a killer."""

import asyncio
import contextlib
import http.client
import json
import os
import random
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from atomlike.kv_transfer.channel import background_loop, run_in_background
from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.processes import ROOT, wait_until

pytestmark = pytest.mark.slow

PATH = "/v1/completions"
KEY = {"x-api-key": "key"}
BODY = {"prompt": pd.ids(100), "max_tokens": 8, "seed": 1, "ignore_eos": True}
PREFILL_LEG = BODY | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """No lease runs out during these tests, so only a release can free a hold."""
    flags = "--enable-request-context-metrics", "--torch-profiler-dir", tmp_path_factory.mktemp("traces")
    flags += ("--enable-admin-routes",)
    env = {"ATOMLIKE_API_KEY": "key", "ATOMLIKE_PD_LEASE_S": "3600", "ATOMLIKE_PD_SECRET": "secret"}
    with pd.deployment(tiny("llama"), "shm", flags, flags, env) as services:
        yield services


def ask(service, path, body=None, headers=None):
    status, reply = service.request(path, body, KEY | (headers or {}))
    assert status == 200, reply
    return json.loads(reply)


def send(service, body):
    """Send a request, and hang up when the block ends."""
    connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=120)
    connection.request("POST", PATH, json.dumps(body), KEY)
    return contextlib.closing(connection)


def wait_for_holds(prefill, count):
    wait_until(lambda: prefill.metric("kv_transfers_held") == count, f"{count} holds", 20)


def wait_until_all_is_free(prefill, decode):
    pd.wait_for_idle(prefill, decode)
    wait_for_holds(prefill, 0)


@contextlib.contextmanager
def withholding(service, marker):
    """A proxy for a server, which passes on nothing more of a connection once it has carried `marker`."""
    state = SimpleNamespace(withheld=0)

    async def pump(reader, writer):
        is_open = True
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                if is_open and marker in data:
                    is_open, state.withheld = False, state.withheld + 1
                if is_open:
                    writer.write(data)

    async def relay(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", service.port)
        await asyncio.gather(pump(near_reader, far_writer), pump(far_reader, near_writer))

    server = run_in_background(asyncio.start_server(relay, "127.0.0.1", 0))
    state.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield state
    finally:
        background_loop().call_soon_threadsafe(server.close)


def test_cached_tokens_are_those_that_nobody_computed_until_the_caches_are_flushed(deployment):
    prefill, _, front = deployment

    def cached(service):
        reply = ask(service, PATH, BODY | {"prompt": pd.ids(100, seed=77)})
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(prefill), cached(front)] == [0, 96]
    ask(front, "/flush_cache", {})
    assert [cached(service) for service in deployment[:2]] == [0, 0]


def test_300_clients_that_hang_up_at_random_leave_nothing_held(deployment):
    prefill, decode, front = deployment
    draw, failures = random.Random(1), decode.metric("kv_load_failures_total")
    visits = [(draw.randint(20, 400), draw.random() < 0.5, draw.random() ** 2) for _ in range(300)]
    ask(front, PATH, BODY)
    started = time.monotonic()
    ask(front, PATH, BODY | {"prompt": pd.ids(400, 1)})
    span = 4 * (time.monotonic() - started)  # The hang-ups must cover the hand-off on any machine.

    def visit(number):
        length, stream, share = visits[number]
        with send(front, BODY | {"prompt": pd.ids(length, number), "max_tokens": 200, "stream": stream}):
            time.sleep(share * span)

    with ThreadPoolExecutor(6) as clients:
        list(clients.map(visit, range(len(visits))))
    wait_until(lambda: front.metric("router_requests_running") == 0, "the router to finish")
    wait_until_all_is_free(prefill, decode)
    assert decode.metric("kv_load_failures_total") == failures, decode.log
    assert "Traceback" not in prefill.log + decode.log + front.log


@pytest.mark.parametrize("stage", ["the router has not read the ticket", "decode has not got the ticket"])
def test_a_hang_up_or_a_drain_frees_the_hold_at_each_stage(deployment, stage):
    prefill, decode, _ = deployment
    at_prefill = stage.startswith("the router")
    with withholding(prefill if at_prefill else decode, b"transfer_id") as proxy:
        workers = ([proxy], [decode]) if at_prefill else ([prefill], [proxy])
        with pd.router(*workers, "--drain-timeout", 0) as front:  # It has no P/D secret.
            with send(front, BODY):
                wait_until(lambda: proxy.withheld == 1, "the ticket")
                wait_for_holds(prefill, 1)
            wait_until_all_is_free(prefill, decode)
            with send(front, BODY):
                wait_until(lambda: proxy.withheld == 2, "the ticket")
                front.process.send_signal(signal.SIGTERM)
                assert front.process.wait(60) == 0
            wait_until_all_is_free(prefill, decode)


def test_a_release_may_overtake_its_request(deployment):
    prefill, decode, _ = deployment
    name = {"X-KV-Hold-Id": "early"}
    ask(prefill, "/release_kv", {}, name)
    assert ask(prefill, PATH, PREFILL_LEG, name)["kv_transfer_params"]["transfer_id"]
    wait_until_all_is_free(prefill, decode)
    assert prefill.request("/release_kv", {}, name)[0] == 401


def test_a_decode_that_rejects_a_request_frees_its_hold_without_a_router(deployment):
    prefill, decode, _ = deployment
    ticket = ask(prefill, PATH, PREFILL_LEG)["kv_transfer_params"]
    wait_for_holds(prefill, 1)
    assert decode.request(PATH, BODY | {"top_p": 2, "kv_transfer_params": ticket}, KEY)[0] == 400
    wait_until_all_is_free(prefill, decode)
    for body in (
        b"{",
        BODY | {"top_p": 2},
        BODY | {"top_p": 2, "kv_transfer_params": ticket | {"lease_ms": 1}},
    ):
        assert decode.request(PATH, body, KEY)[0] == 400


@pytest.mark.parametrize("given", [None, "follow-me"])
def test_one_id_and_one_transfer_id_are_in_all_three_logs(deployment, given):
    reply = ask(deployment[2], PATH, BODY, {"X-Request-Id": given} if given else {})
    [id] = re.findall(rf"request_id=(\S+) .* {reply['id']}:", deployment[1].log)
    assert given in (None, id)
    found = [re.findall(rf"request_id={id} transfer_id=(\w+)", each.log) for each in deployment]
    assert len(found[0]) == 1 and found == [found[0]] * 3


def test_each_server_reports_the_context_of_its_own_phase(deployment):
    prefill, decode, front = deployment
    ask(front, PATH, BODY | {"n": 2}, {"X-Request-Id": "gauged"})
    assert prefill.metric("prefill_request_context_tokens", request_id="gauged") == 100
    assert decode.metric("decode_request_context_tokens", request_id="gauged") == 2 * 101
    for server in (prefill, decode):
        assert server.request("/metrics")[1].count(b"gauged") == (1 if server is prefill else 2)
    for _ in range(2):
        ask(prefill, PATH, {"prompt": [[5]] * 600, "max_tokens": 1})
    assert prefill.request("/metrics")[1].count(b"prefill_request_context_tokens{") == 1024


def test_atoms_router_finds_what_it_asks_for_without_a_key(deployment):
    prefill, decode, _ = deployment
    sizes = {"tp_size": 1, "pp_size": 1, "dp_size": 1, "dcp_size": 1, "kv_role": "kv_producer"}
    assert prefill.json("/kv_transfer_info") == prefill.json("/get_server_info") == sizes
    assert "handshake_port" in ask(prefill, "/kv_transfer_info")
    assert ask(prefill, "/get_server_info") == ask(prefill, "/server_info")
    for server in (prefill, decode):
        generated = server.metric("generation_tokens_total")
        assert server.json("/health_generate") == {"status": "ok"}
        assert server.metric("generation_tokens_total") == generated + 1
        assert [server.request(path)[0] for path in ("/get_load", "/get_model_info")] == [401, 401]
    assert ask(deployment[2], "/get_model_info")["architectures"] == ["LlamaForCausalLM"]
    assert deployment[2].request("/get_server_info")[0] == 401


def test_a_list_of_prompts_can_be_relayed_as_atoms_router_does(deployment):
    prefill, decode, _ = deployment
    batch = {"prompt": [pd.ids(9), pd.ids(7, 1)]}
    first = ask(prefill, PATH, PREFILL_LEG | batch | {"return_token_ids": True})
    assert "prompt_token_ids" not in first  # The router would pass them on as the ids of a single prompt.
    ticket = first["kv_transfer_params"] | {"remote_tp_size": 1, "remote_dp_size": 1}
    reply = ask(decode, PATH, BODY | batch | {"kv_transfer_params": ticket})
    assert reply["choices"] == ask(prefill, PATH, BODY | batch)["choices"]
    wait_until_all_is_free(prefill, decode)


def test_profiling_through_the_router_writes_a_trace_on_each_worker(deployment):
    front = deployment[2]
    ask(front, "/start_profile", {})
    ask(front, PATH, BODY)
    workers = ask(front, "/stop_profile", {})["workers"]
    assert [len(list(filter(os.path.getsize, worker["traces"]))) for worker in workers] == [1, 1]


KILLER = """
import os
from atomlike.engine.core import EngineCore

add_request = EngineCore.add_request
EngineCore.add_request = lambda core, command: (
    os._exit(1) if command.request.params.seed == 666 else add_request(core, command)
)
"""


def test_a_request_that_kills_its_engine_kills_only_two(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLER)
    model, env = tiny("llama"), {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    servers = pd.prefill(model, env=env), pd.decode(model, env=env), pd.decode(model, env=env)
    with pd.running(*servers), pd.router(servers[:1], servers[1:]) as front:
        status, reply = front.request(PATH, BODY | {"seed": 666})
        assert [each.process.wait(60) for each in servers[:2]] == [1, 1]
        assert front.request(PATH, BODY)[0] == 200
        assert status == 503 and json.loads(reply)["error"]["engine_died"] is True
