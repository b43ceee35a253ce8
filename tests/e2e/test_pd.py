"""Real prefill, decode and router processes answer with the same bits as one server."""

import base64
import json
import struct
import time

import pytest

from tests.support import pd
from tests.support.checkpoints import EOS, tiny
from tests.support.processes import wait_until
from tests.support.tiers import EXHAUSTIVE

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"max_tokens": 12, "temperature": 0, "logprobs": 2, "return_token_ids": True}
SEEDED = GREEDY | {"temperature": 0.9, "top_p": 0.95, "seed": 5, "frequency_penalty": 0.4}
WANTS_EOS = {"logit_bias": {str(EOS): 100}}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
PREFILL_LEG = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}


@pytest.fixture(scope="module")
def model():
    return tiny("llama")


@pytest.fixture(scope="module")
def single(model):
    with pd.server(model) as server:
        yield server


@pytest.fixture(scope="module")
def requests(single):
    first = single.json(
        COMPLETIONS, GREEDY | {"prompt": "The lamp", "max_tokens": 1, "logit_bias": {"70": 100}}
    )
    stop = first["choices"][0]["text"]
    assert stop
    chat = {"messages": pd.CHAT, "max_tokens": 20, "seed": 3}
    return [
        *((COMPLETIONS, GREEDY | {"prompt": pd.ids(length, length)}) for length in (1, 16, 17, 700)),
        (COMPLETIONS, SEEDED | {"prompt": pd.ids(90), "n": 3, "stream_options": {"include_usage": True}}),
        (COMPLETIONS, SEEDED | {"prompt": pd.ids(90) + pd.ids(40, 1)}),  # decode has its first blocks
        (COMPLETIONS, SEEDED | {"prompt": "A text prompt", "echo": True}),
        # The first token ends the answer in each way that it can, and then min_tokens forbids that.
        (COMPLETIONS, SEEDED | {"prompt": pd.ids(20), "max_tokens": 1, "n": 2}),
        (COMPLETIONS, GREEDY | {"prompt": pd.ids(21)} | WANTS_EOS),
        (COMPLETIONS, GREEDY | {"prompt": "The lamp", "logit_bias": {"70": 100}, "stop": stop}),
        (COMPLETIONS, GREEDY | {"prompt": pd.ids(22), "min_tokens": 3} | WANTS_EOS),
        (CHAT, chat | {"logprobs": True, "top_logprobs": 2, "n": 2}),
        (
            CHAT,
            chat
            | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
        ),
        (
            COMPLETIONS,
            SEEDED | {"prompt": pd.ids(40), "truncate_prompt_tokens": 18, "prompt_logprobs": 2, "n": 2},
        ),
        (CHAT, chat | {"truncate_prompt_tokens": 9, "prompt_logprobs": 1, "return_prompt_token_ids": True}),
        (CHAT, chat | {"allowed_token_ids": [58, 59, 60], "bad_words": ["X", "YZY"], "n": 2, "priority": -1}),
        ("/generate", {"text": "Only the prompt", "sampling_params": {"max_new_tokens": 0}}),
        ("/v1/messages", chat),
        (
            "/generate",
            {
                "input_ids": pd.ids(30),
                "sampling_params": {"max_new_tokens": 9, "min_new_tokens": 4, "n": 2, "seed": 1},
            },
        ),
    ]


def assert_same_answers(front, single, requests):
    for path, body in requests:
        for stream in (False, True):
            asked = body if stream else {name: body[name] for name in body.keys() - {"stream_options"}}
            assert pd.answer(front, path, asked, stream) == pd.answer(single, path, asked, stream), (
                path,
                body,
            )


@pytest.fixture(scope="module")
def plain(model):
    with pd.deployment(model, "shm") as services:
        yield services


@pytest.fixture(scope="module")
def switched(model):
    with pd.deployment(
        model, "mooncake", ["--block-size", 8], env=pd.ALL_ON | {"ATOMLIKE_PD_SECRET": "s"}
    ) as services:
        yield services


@pytest.fixture(params=["plain", "switched"])
def either(request):
    return request.getfixturevalue(request.param)


def test_the_answers_are_one_servers(either, single, requests):
    prefill, decode, front = either
    assert_same_answers(front, single, requests)
    pd.assert_only_decoded(decode)
    pd.wait_for_idle(prefill, decode)
    assert prefill.metric("kv_transfer_bytes_total") == decode.metric("kv_transfer_bytes_total")
    assert decode.metric("kv_landed_to_first_token_seconds_count") > 0


@pytest.mark.slow
@pytest.mark.parametrize("connector", ["shm", pytest.param("mooncake", marks=EXHAUSTIVE)])
def test_each_switch_off_and_on(model, connector, single, requests):
    decodes = [
        pd.decode(model, connector, env=env)
        for env in ({}, pd.SWITCHES["fresh"], pd.SWITCHES["early"], pd.ALL_ON)
    ]
    prefills = [pd.prefill(model, connector, env=env) for env in ({}, pd.SWITCHES["b64"])]
    with pd.running(*prefills, *decodes):
        pairs = [(0, 0), (1, 0), (0, 1), (0, 2), (1, 3)]
        with pd.running(*(pd.router([prefills[p]], [decodes[d]]) for p, d in pairs)) as fronts:
            for front in fronts:
                assert_same_answers(front, single, requests)
        for decode in decodes:
            pd.assert_only_decoded(decode)
        pd.wait_for_idle(*prefills, *decodes)


def test_vllm_router_drives_the_same_servers(either, single, requests):
    pytest.importorskip("vllm_router")
    prefill, decode, _ = either
    # It drops the sampling_params that it does not know, n and seed among them.
    greedy = (
        "/generate",
        {"input_ids": pd.ids(30), "sampling_params": {"max_new_tokens": 9, "temperature": 0}},
    )
    with pd.VllmRouter(prefill, decode) as front:
        assert_same_answers(front, single, [greedy if each[0] == "/generate" else each for each in requests])
    pd.assert_only_decoded(decode)
    pd.wait_for_idle(prefill, decode)


def test_blocks_that_decode_has_are_not_sent_again(plain):
    _, decode, front = plain
    totals = [decode.metric("kv_transfer_bytes_total")]
    for _ in range(2):
        front.json(COMPLETIONS, GREEDY | {"prompt": pd.ids(165, 99)})
        totals.append(decode.metric("kv_transfer_bytes_total"))
    assert (totals[2] - totals[1]) / 5 == (totals[1] - totals[0]) / 165


def test_packed_ids_go_only_to_a_router(switched, plain, single):
    prefill, decode, _ = switched
    body = GREEDY | {"prompt": "Packed"}
    expected = single.json(COMPLETIONS, body)
    prompt = expected["prompt_token_ids"]
    assert prefill.json(COMPLETIONS, body)["prompt_token_ids"] == prompt
    reply = prefill.json(COMPLETIONS, body | PREFILL_LEG)
    ticket = reply["kv_transfer_params"]
    assert "prompt_token_ids" not in reply and ticket["do_remote_prefill"]
    assert ticket["first_token_id"] == expected["choices"][0]["token_ids"][0]
    assert base64.b64decode(ticket["prompt_token_ids_b64"]) == struct.pack(f"<{len(prompt)}i", *prompt)
    for change, field in (
        ({"prompt_token_ids_b64": "@@@@"}, "prompt_token_ids_b64"),
        ({"prompt_token_ids": [*prompt, 5]}, "prompt_token_ids_b64"),
        ({"first_token_id": 9}, "signature"),
    ):
        status, error = decode.request(COMPLETIONS, body | {"kv_transfer_params": ticket | change})
        assert (status, json.loads(error)["error"]["param"]) == (400, f"kv_transfer_params.{field}")
    status, error = plain[1].request(COMPLETIONS, body | {"kv_transfer_params": ticket})
    assert (status, json.loads(error)["error"]["param"]) == (400, "kv_transfer_params.kv_connector")
    answer = decode.json(COMPLETIONS, body | {"kv_transfer_params": ticket})
    assert (answer["choices"], answer["prompt_token_ids"]) == (expected["choices"], prompt)


def test_a_request_that_decode_refuses_frees_prefill(either):
    prefill, _, front = either
    status, error = front.request(COMPLETIONS, {"prompt": pd.ids(40), "max_tokens": -1})
    assert (status, json.loads(error)["error"]["param"]) == (400, "max_tokens")
    pd.wait_for_idle(prefill)


def test_a_prompt_that_fills_the_context_can_be_scored(plain, single):
    length = single.json("/v1/models")["data"][0]["max_model_len"]
    body = {"prompt": pd.ids(length), "max_tokens": 0, "echo": True, "logprobs": 0}
    with pd.router(plain[:1], [single]) as front:  # the shared decode must go on showing no prefill
        assert front.json(COMPLETIONS, body)["choices"] == single.json(COMPLETIONS, body)["choices"]
    pd.wait_for_idle(plain[0])


def test_the_router_passes_on_what_it_does_not_handle(plain, single):
    prefill, _, front = plain
    assert front.json("/v1/models")["data"][0]["id"] == single.json("/v1/models")["data"][0]["id"]
    assert front.json("/tokenize", {"prompt": "hi"}) == single.json("/tokenize", {"prompt": "hi"})
    assert prefill.json("/kv_transfer_info")["kv_role"] == "kv_producer"
    assert_same_answers(front, single, [(COMPLETIONS, SEEDED | {"prompt": ["one", "two"], "n": 2})])


def test_an_idle_deployment_uses_no_cpu(either):
    def spent():
        return sum(sum(process.cpu_times()[:2]) for service in either for process in service.family())

    either[2].json(COMPLETIONS, GREEDY | {"prompt": "Hello"})

    def is_idle():
        before = spent()
        time.sleep(0.5)
        return spent() - before < 0.05  # one spinning thread would take most of the half second

    wait_until(is_idle, "the servers to go idle", 10)
