"""Every request leaves a line with its id in the log, and a count in the metrics."""

import http.client
import json
import re
from contextlib import closing

import pytest

from tests.server.tools import HELLO, KEYS, SPEECH, TOOLS, connect
from tests.support.processes import wait_until

PATH = "/v1/completions"
TOO_COMPLEX = {"type": "object", "properties": {i: {} for i in range(600)}}
ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 100_000, "ignore_eos": True}


def lines(server, id):
    return [line for line in server.log.splitlines() if re.search(rf"\[request_id={id}[] ]", line)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reason", "path", "body"),
    [
        ("length", PATH, {"prompt": ["a", "b"], "max_tokens": 2, "ignore_eos": True}),
        ("stop", PATH, {"prompt": "a", "n": 2, "choice": ["yes"]}),
        ("stop", PATH, {"prompt": "a", "n": 2, "choice": ["one two three"], "stop": "w"}),
        (
            "tool_calls",
            "/v1/chat/completions",
            {"messages": HELLO, "n": 2, "tools": TOOLS, "choice": [SPEECH]},
        ),
        ("error", PATH, {"prompt": "a", "n": 2, "json_schema": TOO_COMPLEX, "max_tokens": 99}),
    ],
)
def test_each_choice_is_counted_under_its_finish_reason(server, reason, path, body, stream, request):
    def counts():
        finished = server.metric("requests_finished_total", finish_reason=reason)
        return finished, server.metric("e2e_request_latency_seconds_count")

    id, (finished, timed) = request.node.callspec.id.replace("/", ""), counts()
    server.request(path, body | {"stream": stream}, {"X-Request-Id": id})
    assert counts() == (finished + 2, timed + (reason != "error"))
    assert f"finish_reason={reason}]" in lines(server, id)[0]


def test_requests_that_share_an_id_get_replies_that_do_not(server):
    """A client may send one id for a whole conversation, and keep its messages by the replies' ids."""
    body, headers = {"prompt": "a", "max_tokens": 1}, {"X-Request-Id": "shared"}
    first, second = (json.loads(server.request(PATH, body, headers)[1])["id"] for _ in range(2))
    assert first != second
    assert [re.search(r"] (\S+):", line)[1] for line in lines(server, "shared")] == [first, second]


def test_an_open_request_is_in_the_load_and_then_counts_as_aborted(server):
    aborted = server.metric("requests_finished_total", finish_reason="abort")
    with connect(server, PATH, ENDLESS | {"n": 2, "request_id": "leaver"}):
        wait_until(lambda: server.json("/get_load")[0]["num_tokens"] > 3, "the load to show output")
        assert server.json("/get_load")[0]["num_reqs"] == 1
    wait_until(lambda: server.json("/get_load") == [{"num_reqs": 0, "num_tokens": 0}], "the load to end")
    assert server.metric("requests_finished_total", finish_reason="abort") == aborted + 2
    assert "finish_reason=abort] cmpl-leaver: 3 tokens in" in server.log
    assert b"request_context_tokens" not in server.request("/metrics")[1]


@pytest.mark.parametrize(
    ("path", "body", "headers", "route", "status"),
    [
        (PATH, {}, {"x-api-key": "wrong"}, PATH, 401),
        ("/private-path", {}, {}, "other", 404),
        (PATH, {"prompt": [5], "model": "x"}, {}, PATH, 404),
        ("/generate", {"input_ids": [5], "sampling_params": {"top_p": 7654321}}, {}, "/generate", 400),
        ("/start_profile", {}, {}, "/start_profile", 400),
        ("/tokenize", {}, {"Content-Length": str(1 << 30)}, "/tokenize", 413),
    ],
)
def test_each_refusal_has_an_id_a_line_and_a_count(keyed, path, body, headers, route, status):
    def count():
        text = keyed.request("/metrics")[1].decode()
        series = f'atomlike:requests_refused_total{{route="{route}",status="{status}"}} '
        return float(text.partition(series)[2].partition("\n")[0] or 0)

    before = count()
    with closing(http.client.HTTPConnection("127.0.0.1", keyed.port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(body), {"x-api-key": KEYS[0]} | headers)
        reply = connection.getresponse()
    [line] = lines(keyed, reply.headers["X-Request-Id"])
    assert reply.status == status and f"refused POST {path} with {status}: " in line
    assert count() == before + 1 and "7654321" not in line
