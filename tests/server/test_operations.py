"""Clients that leave or lag, large requests, and the routes that operators use."""

import json
import re
import threading

import pytest

from tests.server.tools import CONTEXT, HELLO, connect, read_to_end, refusal
from tests.support.processes import wait_until

ENDLESS = {"max_tokens": CONTEXT - 100, "ignore_eos": True}
LEAVERS = {
    "/v1/completions": {"prompt": ["a", "b"], "n": 3, **ENDLESS},
    "/v1/chat/completions": {"messages": HELLO, "n": 3, "stop": "never said", **ENDLESS},
    "/v1/messages": {"messages": HELLO, **ENDLESS},
    "/generate": {"input_ids": [5], "sampling_params": {"n": 3, **ENDLESS}},
}


def idle(server):
    return not any(
        server.metric(name) for name in ("requests_running", "requests_waiting", "kv_cache_blocks_used")
    )


def preprocess_processes(server):
    return [
        p
        for p in server.family()
        if p.status() != "zombie" and "atomlike.server.preprocess_process" in p.cmdline()
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", LEAVERS)
def test_a_client_that_leaves_stops_all_its_choices(server, path, stream):
    before = server.metric("generation_tokens_total")
    with connect(server, path, {**LEAVERS[path], "stream": stream, "request_id": f"{path}{stream}."}):
        wait_until(lambda: server.metric("generation_tokens_total") > before, "decode to start")
    wait_until(lambda: idle(server), "the request to stop")
    assert server.metric("generation_tokens_total") - before < ENDLESS["max_tokens"]
    [line] = [line for line in server.log.splitlines() if f"{path}{stream}." in line]
    assert line.endswith("client left")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_while_queued_or_in_prefill(server, stream):
    with connect(server, "/v1/completions", {"prompt": "a", "n": 8, **ENDLESS}):
        wait_until(lambda: server.metric("requests_running") == 8, "max_num_seqs to be reached")
        with connect(server, "/v1/completions", {"prompt": "b", "n": 2, "stream": stream}):
            wait_until(lambda: server.metric("requests_waiting"), "the second request to queue")
        wait_until(lambda: not server.metric("requests_waiting"), "it to leave the queue")
        assert server.metric("requests_running") == 8
    before = server.metric("prefill_tokens_computed_total")
    with connect(server, "/v1/completions", {"prompt": [9 + stream] * 100_000, "n": 2, "stream": stream}):
        wait_until(lambda: server.metric("prefill_tokens_computed_total") > before, "prefill to start")
    wait_until(lambda: idle(server), "the prefill to stop")
    assert server.metric("prefill_tokens_computed_total") - before < 100_000


def test_a_client_may_leave_in_the_middle_of_its_body(server):
    connect(server, "/v1/completions", {}, length=999).close()
    assert server.request("/health")[0] == 200


def test_a_reader_that_stalls_loses_nothing(server):
    body = {"prompt": "a", "n": 8, "max_tokens": 900, "ignore_eos": True, "logprobs": 20, "seed": 3}
    body |= {"return_token_ids": True, "request_id": "stalled"}
    before, merged = server.metric("generation_tokens_total"), server.metric("stream_deltas_merged_total")
    connection = connect(server, "/v1/completions", {**body, "stream": True})
    wait_until(lambda: server.metric("generation_tokens_total") == before + 7200, "generation to end unread")
    events = [json.loads(data) for data in re.findall(rb"data: (\{.*)\n", read_to_end(connection))]
    assert server.metric("stream_deltas_merged_total") > merged
    assert server.log.count("cmpl-stalled: 1 tokens in, 7200 out") == 1
    for expected in server.json("/v1/completions", body)["choices"]:
        parts = [e["choices"][0] for e in events if e["choices"][0]["index"] == expected["index"]]
        assert [token for part in parts for token in part["token_ids"]] == expected["token_ids"]
        assert [x for part in parts for x in part["logprobs"]["token_logprobs"]] == expected["logprobs"][
            "token_logprobs"
        ]


def test_a_full_queue_refuses_at_once(server):
    body = {"prompt": ["a"] * 8, "n": 128, "stream": True, **ENDLESS}
    holders = []
    try:
        for _ in range(4):
            holders.append(connect(server, "/v1/completions", body))
            assert holders[-1].recv(12) == b"HTTP/1.1 200"
        assert refusal(server, "/v1/completions", {"prompt": "a", "n": 128}) == (429, None)
        assert server.request("/health")[0] == 200
    finally:
        for connection in holders:
            connection.close()


def test_large_requests_go_to_a_process_that_is_replaced_if_it_dies(server):
    line = "naïve 🙂 text\n"
    short = server.json("/tokenize", {"prompt": line})["tokens"]
    assert server.json("/tokenize", {"prompt": line * 9000})["tokens"] == short * 9000
    killed = preprocess_processes(server)
    assert killed
    for process in killed:
        process.kill()
    wait_until(lambda: not preprocess_processes(server), "the processes to die")
    body = {"messages": HELLO, "max_tokens": 9, "seed": 1, "logit_bias": {7: 2}, "stop": "x", "regex": ".+"}
    assert (
        server.json("/v1/chat/completions", {**body, "padding": "x" * 99_000})["choices"]
        == server.json("/v1/chat/completions", body)["choices"]
    )


@pytest.mark.slow
def test_a_template_that_spins_holds_up_nobody_else(server):
    body = {"messages": HELLO, "chat_template_kwargs": {"spin": 99_999}}
    refusals, served = [], 0
    spinning = threading.Thread(target=lambda: refusals.append(refusal(server, "/v1/chat/completions", body)))
    spinning.start()
    while spinning.is_alive():
        server.json("/v1/completions", {"prompt": "x", "max_tokens": 1})
        served += 1
        spinning.join(0.1)
    assert refusals == [(400, "messages")] and served > 5


def test_the_server_describes_itself_and_loads_no_torch(server):
    info = server.json("/server_info")
    assert (info["served_model_name"], info["tool_call_parser"], info["reasoning_parser"]) == (
        "tiny",
        "hermes",
        "think",
    )
    assert info["ops"]["linear"] and {"enabled", "reason", "segments"} <= set(info["mono"])
    speculation = "speculative_method", "num_speculative_tokens", "forced_acceptance_length"
    assert [info[key] for key in speculation] == [None, 0, None]
    assert server.json("/kv_transfer_info")["kv_role"] is None
    assert refusal(server, "/start_profile", {})[0] == 400
    assert not any("libtorch" in mapped.path for mapped in server.family()[0].memory_maps())


def test_the_admin_routes_need_their_flag(server):
    paths = "/reset_prefix_cache", "/flush_cache", "/sleep", "/wake_up", "/update_weights_from_disk"
    assert [server.request(path, {})[0] for path in paths] == [404] * len(paths)
