"""The HTTP side of prefill/decode disaggregation."""

import base64
import json

import numpy as np
import pytest

from atomlike.errors import RequestError
from tests.server.tools import HELLO, input_processor, long_model, prepare_body
from tests.support.checkpoints import VOCAB_SIZE
from tests.support.processes import Service

B64 = "kv_transfer_params.prompt_token_ids_b64"
PREFILL = {"kv_transfer_params": {"do_remote_decode": True}, "return_token_ids": True}
BODIES = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 9, "min_tokens": 4, "stop": "zz"},
    "/v1/chat/completions": {"messages": HELLO, "max_completion_tokens": 9, "regex": r"\d{5}"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 9},
    "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 9, "min_new_tokens": 4}},
}


def packed(*ids):
    return base64.b64encode(np.array(ids, "<i4").tobytes()).decode()


@pytest.fixture(scope="module")
def prepare():
    inputs = input_processor()
    return lambda body, path="/v1/completions": prepare_body(inputs, path, body)


@pytest.mark.parametrize("path", BODIES)
def test_a_prefill_request_resumes_nothing(prepare, path):
    prepared = prepare({**BODIES[path], **PREFILL, "resume_token_ids": [[40, 41]]}, path)
    assert prepared.batch[0].request.resume is None


@pytest.mark.parametrize("path", BODIES)
def test_a_prefill_request_makes_one_token_whatever_its_limits(prepare, path):
    params = prepare({**BODIES[path], **PREFILL, "max_tokens": 1}, path).batch[0].request.params
    assert (params.max_tokens, params.stop) == (1, ()) and params.min_tokens <= 1


@pytest.mark.parametrize("switch", ["0", "1"])
def test_only_a_prefill_request_gets_packed_ids(prepare, monkeypatch, switch):
    monkeypatch.setenv("ATOMLIKE_PD_PROMPT_IDS_B64", switch)
    prefill, direct = (
        prepare({"prompt": [7, 300], **PREFILL}),
        prepare({"prompt": [7, 300], "return_token_ids": True}),
    )
    assert (direct.prompt_ids_json, direct.prompt_ids_b64) == ([b"[7,300]"], None)
    expected = (None, packed(7, 300)) if switch == "1" else ([b"[7,300]"], None)
    assert (prefill.prompt_ids_json, prefill.prompt_ids_b64) == expected


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("ids", [{"prompt_token_ids": [7, 300]}, {"prompt_token_ids_b64": packed(7, 300)}])
def test_decode_takes_either_form_in_place_of_the_text(prepare, path, ids):
    request = prepare({**BODIES[path], "kv_transfer_params": {"ticket": 1, **ids}}, path).batch[0].request
    assert (request.prompt, request.kv_transfer_params) == (base64.b64decode(packed(7, 300)), {"ticket": 1})


@pytest.mark.parametrize(
    ("top", "transfer", "field", "reason"),
    [
        *(
            ({}, {"prompt_token_ids_b64": bad}, B64, "base64")
            for bad in ("not base64!", "AAAAAA", "é", 5, [1])
        ),
        ({}, {"prompt_token_ids_b64": "AAAA"}, B64, "3 bytes"),
        ({}, {"prompt_token_ids_b64": ""}, B64, "no tokens"),
        ({}, {"prompt_token_ids_b64": packed(-1)}, B64, "from 0"),
        ({"prompt_token_ids": [1]}, {"prompt_token_ids_b64": packed(VOCAB_SIZE)}, B64, "from 0"),
        (
            {"prompt_token_ids": [VOCAB_SIZE]},
            {"prompt_token_ids_b64": packed(1)},
            "prompt_token_ids",
            "from 0",
        ),
        ({}, {"prompt_token_ids": "1", "prompt_token_ids_b64": packed(1)}, B64.removesuffix("_b64"), "list"),
        ({}, {"prompt_token_ids": [2], "prompt_token_ids_b64": packed(1)}, B64, "disagrees"),
        ({"prompt": [2]}, {"prompt_token_ids_b64": packed(1)}, B64, "disagrees with prompt"),
        ({"prompt": ["a", "b"]}, {"prompt_token_ids_b64": packed(1)}, B64, "one prompt"),
    ],
)
def test_bad_ids_blame_the_copy_at_fault(prepare, top, transfer, field, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        prepare({"prompt": "x", **top, "kv_transfer_params": transfer})
    assert (refusal.value.field, refusal.value.status) == (field, 400)


@pytest.mark.slow
def test_every_route_hands_over_from_prefill_to_decode():
    def start(role):
        flags = "--threads", 1, "--num-kv-blocks", 256, "--max-model-len", 512
        transfer = json.dumps({"kv_role": role})
        return Service(
            "serve",
            long_model(),
            *flags,
            "--kv-transfer-config",
            transfer,
            env={"ATOMLIKE_PD_PROMPT_IDS_B64": "1"},
        )

    def ids(reply):
        return reply.get("output_ids") or reply.get("token_ids") or reply["choices"][0]["token_ids"]

    with start("kv_producer") as prefill, start("kv_consumer") as decode:
        assert prefill.json("/kv_transfer_info")["kv_role"] == "kv_producer"
        for path, body in BODIES.items():
            body = {**body, "seed": 1, "return_token_ids": True}
            first = prefill.json(path, {**body, **PREFILL, "max_tokens": 1})
            ticket = first["kv_transfer_params"]
            assert "prompt_token_ids" not in first and ticket["do_remote_prefill"] is True
            reply = decode.json(path, {**body, "kv_transfer_params": ticket})
            assert packed(*reply["prompt_token_ids"]) == ticket["prompt_token_ids_b64"]
            assert ids(reply) == ids(prefill.json(path, body))
        assert decode.metric("prefill_tokens_computed_total") == 0
