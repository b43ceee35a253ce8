"""The router reads `n` and the token limit from a body as a real server does."""

import itertools
import json

import pytest

from atomlike.server.raw_json import split_fields
from atomlike.server.router.body import count_choices, wants_no_tokens
from tests.support.checkpoints import tiny
from tests.support.processes import Service

PROMPTS = {"/v1/completions": {"prompt": [5, 6], "echo": True}, "/generate": {"input_ids": [5, 6]}}
SCORED = {"return_logprob": True, "logprob_start_len": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def server():
    with Service("serve", tiny("llama")) as service:
        yield service


@pytest.mark.parametrize("path", PROMPTS)
def test_the_number_of_choices(server, path):
    for top, nested in itertools.product((None, 2), (None, 3)):
        body = PROMPTS[path] | {"max_tokens": 1, "n": top, "sampling_params": {"n": nested}}
        reply = server.json(path, body)
        choices = reply if isinstance(reply, list) else reply.get("choices", [reply])
        assert count_choices(path, split_fields(json.dumps(body).encode())) == len(choices), body


@pytest.mark.parametrize("path", PROMPTS)
def test_whether_any_token_is_generated(server, path):
    for top, completion, nested, new in itertools.product((0, 1), *[(None, 0, 1)] * 3):
        limits = {"max_tokens": top, "max_completion_tokens": completion}
        body = (
            PROMPTS[path]
            | SCORED
            | limits
            | {"sampling_params": {"max_tokens": nested, "max_new_tokens": new}}
        )
        reply = server.json(path, body)
        generated = (reply.get("usage") or reply["meta_info"])["completion_tokens"]
        assert wants_no_tokens(path, split_fields(json.dumps(body).encode())) == (generated == 0), body
