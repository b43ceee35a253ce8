"""Bad input is refused before a stream opens, with the name of the field at fault.

After each test, the `server` fixture checks that no block has leaked and no traceback has been logged.
"""

import json
import socket

import pytest

from atomlike.server.http.limits import MAX_BODY_BYTES
from tests.server.tools import CONTEXT, HELLO, KEYS, TOOLS, connect, read_to_end, refusal
from tests.support.checkpoints import VOCAB_SIZE, tiny
from tests.support.processes import Service

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GOOD = {
    COMPLETIONS: {"prompt": "x"},
    CHAT: {"messages": HELLO},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1},
    "/generate": {"text": "x"},
    "/tokenize": {},
    "/detokenize": {},
}


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


BAD = [
    *((COMPLETIONS, {"prompt": bad}, "prompt") for bad in ("", [], [""], [[]], ["x", ""], [1, "x"], None, 5)),
    *((COMPLETIONS, {"prompt": [1, bad]}, "prompt") for bad in (-1, VOCAB_SIZE, 2**31, 2**70)),
    *((COMPLETIONS, {"temperature": bad}, "temperature") for bad in (float("nan"), float("inf"), -1, "hot")),
    *((CHAT, {"logit_bias": bad}, "logit_bias") for bad in ({-1: 1}, {VOCAB_SIZE: 1}, {1: 1e300}, {"x": 1})),
    *((COMPLETIONS, {"stop_token_ids": [bad]}, "stop_token_ids") for bad in (-1, VOCAB_SIZE)),
    (COMPLETIONS, {"prompt": [1] * (CONTEXT + 1)}, "prompt"),
    (COMPLETIONS, {"prompt": "#" * 9 * CONTEXT}, "prompt"),
    (COMPLETIONS, {"prompt": ["x"] * 1025}, "prompt"),
    (COMPLETIONS, {"prompt": ["x"] * 9, "n": 128}, "n"),
    (COMPLETIONS, {"prompt": ["x", "#" * 99], "max_tokens": CONTEXT - 9, "ignore_eos": True}, "max_tokens"),
    (COMPLETIONS, {"prompt_token_ids": [VOCAB_SIZE]}, "prompt_token_ids"),
    (COMPLETIONS, {"resume_token_ids": [[-1]]}, "resume_token_ids"),
    (COMPLETIONS, {"resume_token_ids": [[1], [1]]}, "resume_token_ids"),
    (COMPLETIONS, {"n": 1_000_000}, "n"),
    (COMPLETIONS, {"seed": 2**64}, "seed"),
    (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
    (COMPLETIONS, {"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"best_of": 2}, "best_of"),
    (COMPLETIONS, {"suffix": "end"}, "suffix"),
    (COMPLETIONS, {"stop": ["x"] * 65}, "stop"),
    (COMPLETIONS, {"stop": ""}, "stop"),
    (COMPLETIONS, {"regex": "("}, "regex"),
    (COMPLETIONS, {"regex": "a", "choice": ["a"]}, "choice"),
    (COMPLETIONS, {"structured_outputs": {"grammar": "root ::= x"}}, "structured_outputs.grammar"),
    (COMPLETIONS, {"anything": nested(70)}, "anything"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
    (CHAT, {"max_completion_tokens": CONTEXT}, "max_completion_tokens"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"tool_choice": "required"}, "tool_choice"),
    (CHAT, {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
    (CHAT, {"tools": [{"type": "retrieval"}]}, "tools[0]"),
    (CHAT, {"response_format": {"type": "xml"}}, "response_format.type"),
    (CHAT, schema({"type": "thing"}), "response_format"),
    (CHAT, schema({"$ref": "#/nowhere"}), "response_format"),
    (CHAT, schema({"enum": ["x" * 300_000]}), "response_format"),
    ("/v1/messages", {"max_tokens": None}, "max_tokens"),
    ("/v1/messages", {"messages": None}, "messages"),
    ("/v1/messages", {"tool_choice": {"type": "any", "disable_parallel_tool_use": None}}, "tool_choice"),
    ("/v1/messages", {"stop_sequences": [""]}, "stop_sequences"),
    ("/v1/messages", {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools[0].type"),
    ("/generate", {"text": None, "input_ids": [VOCAB_SIZE]}, "input_ids"),
    ("/generate", {"text": ""}, "text"),
    ("/generate", {"sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
    ("/generate", {"sampling_params": {"stop_token_ids": [VOCAB_SIZE]}}, "sampling_params.stop_token_ids"),
    ("/generate", {"image_data": "x"}, "image_data"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
]


@pytest.mark.parametrize(
    ("path", "body", "field"), BAD, ids=[f"{i}-{field}" for i, (_, _, field) in enumerate(BAD)]
)
def test_a_bad_field_is_named(server, path, body, field):
    assert refusal(server, path, {**GOOD[path], **body, "stream": True}) == (400, field)


def test_a_whole_message_cannot_be_resumed(server):
    body = {"messages": HELLO, "max_tokens": 4, "resume_token_ids": [[40, 41]]}
    assert refusal(server, "/v1/messages", body) == (400, "resume_token_ids")


def test_a_grammar_that_fails_inside_the_answer_is_blamed(server):
    """The status must not be 500, which clients and routers would retry."""
    body = {"prompt": "x", "n": 2, **schema({"type": "object", "properties": {i: {} for i in range(600)}})}
    assert refusal(server, COMPLETIONS, body) == (400, "response_format")
    error = server.stream(COMPLETIONS, body)[-1]["error"]
    assert (error["code"], error["param"]) == (400, "response_format")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 30_000, b"[" * 300_000, b"9" * 9000], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    assert refusal(server, COMPLETIONS, body) == (400, "body")


def test_extremes_that_have_a_meaning_are_served(server):
    def ids(**body):
        body = {"prompt": "x", "seed": 1, "return_token_ids": True, **body}
        return server.json(COMPLETIONS, body)["choices"][0]["token_ids"]

    assert ids(temperature=1e-8) == ids(temperature=0) != ids()
    assert (
        ids(top_k=2**31)
        == ids(top_k=-1)
        == ids(n=None, stop=None, suffix=None, no_stop_trim=False, new_field=1)
    )


def test_half_a_surrogate_pair_is_replaced(server):
    def ids(text):
        messages = [{"role": "user", "content": text}]
        return server.json(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True})[
            "prompt_token_ids"
        ]

    assert ids("a\ud83d \\ud83d 🙂\ude42") == ids("a\ufffd \\ud83d 🙂\ufffd")


def test_a_huge_body_is_refused_before_it_is_read(server):
    assert read_to_end(connect(server, COMPLETIONS, {}, length=MAX_BODY_BYTES + 1)).startswith(
        b"HTTP/1.1 413"
    )


def test_a_huge_body_of_unstated_length_is_refused_too(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall(b"%x\r\n" % (MAX_BODY_BYTES + 1) + b" " * (MAX_BODY_BYTES + 1))
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_an_endless_header_is_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection, pytest.raises(OSError):
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ")
        for _ in range(1024):
            connection.sendall(b"x" * 65536)
    assert server.request("/health", headers={"X-Long": "x" * 60_000})[0] == 200


def test_unknown_routes_and_methods_answer_in_the_same_shape(server):
    assert [refusal(server, "/v1/rerank", {}), refusal(server, COMPLETIONS, None)] == [
        (404, None),
        (405, None),
    ]


def test_every_route_needs_the_key_except_those_for_probes(keyed):
    open_paths = "/health", "/metrics", "/health_generate", "/kv_transfer_info", "/get_server_info"
    paths = json.loads(keyed.request("/openapi.json", headers={"x-api-key": KEYS[0]})[1])["paths"]
    assert {*GOOD, "/server_info", "/start_profile", "/metrics"} < set(paths)
    for path, methods in {**paths, "/unknown": ["get"], "/health/": ["get"]}.items():
        body = {} if "post" in methods else None
        for wrong in (
            {},
            {"Authorization": "Bearer "},
            {"Authorization": f"Basic {KEYS[0]}"},
            {"x-api-key": "é"},
        ):
            assert keyed.request(path, body, wrong)[0] == (200 if path in open_paths else 401)
        assert keyed.request(path, body, {"Authorization": f"bearer {KEYS[1]}"})[0] != 401
    assert KEYS[0] not in keyed.log


def test_a_client_that_sends_all_of_a_refused_body_still_learns_why(server, keyed):
    assert refusal(server, COMPLETIONS, b" " * 2 * MAX_BODY_BYTES) == (413, "body")
    assert refusal(keyed, COMPLETIONS, b" " * MAX_BODY_BYTES) == (401, None)


def test_a_default_limit_that_does_not_fit_ends_with_the_context_instead():
    body = {"prompt": [[5] * 29, [5]], "ignore_eos": True, "return_token_ids": True}
    with Service("serve", tiny("llama"), "--max-model-len", 32) as short:
        assert [len(choice["token_ids"]) for choice in short.json(COMPLETIONS, body)["choices"]] == [3, 16]
