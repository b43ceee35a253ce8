"""The requests that SGLang's `RuntimeEndpoint` makes, and the parts of the replies that it reads."""

import re

import pytest

TEXT = "The keeper climbed the stairs, lit the lamp, and looked out at the"
# `gen` sends all of these, whatever its arguments are.
GEN = {
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "max_new_tokens": 12,
    "min_new_tokens": 0,
    "n": 1,
    "stop": [],
    "stop_token_ids": [],
    "stop_regex": [],
    "temperature": 0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": False,
    "regex": None,
    "json_schema": None,
}
NO_OUTPUT = {"sampling_params": {"max_new_tokens": 0}}


def test_it_finds_the_model(server):
    assert server.json("/get_model_info")["model_path"]


def test_a_request_for_no_tokens_fills_the_prefix_cache_and_uses_it(server):
    body = {"text": TEXT, "cache_salt": "front end", **NO_OUTPUT}
    first, again = server.json("/generate", body), server.json("/generate", body)
    assert (first["text"], first["output_ids"], first["meta_info"]["completion_tokens"]) == ("", [], 0)
    assert first["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    assert first["meta_info"]["cached_tokens"] == 0
    assert again["meta_info"]["cached_tokens"] == (first["meta_info"]["prompt_tokens"] - 1) // 16 * 16 > 0


@pytest.mark.parametrize("regex", [None, r"(True|False)", r"\"[\w\d\s]{3}\""])
def test_gen_streams_what_it_returns(server, regex):
    body = {"text": TEXT, "sampling_params": GEN | {"regex": regex, "max_new_tokens": 20}}
    text = server.json("/generate", body)["text"]
    assert text and re.fullmatch(regex or ".*", text, re.DOTALL)
    assert server.stream("/generate", body)[-1]["text"] == text


def test_select_scores_each_choice_with_and_without_its_context(server):
    start = server.json("/generate", {"text": TEXT, **NO_OUTPUT})["meta_info"]["prompt_tokens"] - 2
    scoring = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": start}
    replies = server.json("/generate", {"text": [TEXT + " SEA", TEXT + " ROCKS"], **NO_OUTPUT, **scoring})
    scores = [reply["meta_info"]["input_token_logprobs"] for reply in replies]
    assert ["".join(text for _, _, text in each).split()[-1] for each in scores] == ["SEA", "ROCKS"]
    assert all(logprob < 0 for each in scores for logprob, _, _ in each)
    assert [reply["meta_info"]["output_token_logprobs"] for reply in replies] == [[], []]
    ids = [[token for _, token, _ in each] for each in scores]
    alone = server.json("/generate", {"input_ids": ids, **NO_OUTPUT, "return_logprob": True})
    assert [[entry[1] for entry in reply["meta_info"]["input_token_logprobs"]] for reply in alone] == ids
