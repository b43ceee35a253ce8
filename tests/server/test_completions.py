"""Generating text through /v1/completions and /generate."""

import json

import pytest

from tests.server.tools import KEYS, joined, refusal
from tests.support.checkpoints import EOS

PATH = "/v1/completions"
SAMPLED = {"prompt": "Once", "seed": 5, "max_tokens": 40, "ignore_eos": True, "return_token_ids": True}


def first(server, **body):
    return server.json(PATH, {"prompt": "Once", "return_token_ids": True, **body})["choices"][0]


def test_streamed_deltas_join_into_the_whole_answer(server):
    body = {**SAMPLED, "prompt": ["Once", "Twice"], "n": 2, "logprobs": 2, "echo": True}
    whole, events = server.json(PATH, body), server.stream(PATH, body)
    assert [joined(events, index) for index in range(4)] == whole["choices"]
    assert len({tuple(choice["token_ids"]) for choice in whole["choices"]}) == 4
    assert [event.get("prompt_token_ids") for event in events[:2]] == [whole["prompt_token_ids"], None]
    assert whole["usage"]["completion_tokens"] == 160
    assert whole["usage"]["prompt_tokens"] == sum(map(len, whole["prompt_token_ids"]))


def test_usage_is_a_last_chunk_and_only_when_asked_for(server):
    status, raw = server.request(PATH, {**SAMPLED, "stream": True, "stream_options": {"include_usage": True}})
    *_, last, done = raw.decode().strip().split("\n\n")
    assert (status, done) == (200, "data: [DONE]")
    assert json.loads(last[6:])["choices"] == []
    assert json.loads(last[6:])["usage"]["completion_tokens"] == 40
    assert not any("usage" in event for event in server.stream(PATH, {**SAMPLED, "stream_options": {}}))


def test_one_token_is_delivered_with_its_finish_reason(server):
    [event] = server.stream(PATH, {**SAMPLED, "max_tokens": 1})
    assert (len(event["choices"][0]["token_ids"]), event["choices"][0]["finish_reason"]) == (1, "length")


def test_a_choice_that_ends_first_gets_no_more_chunks(server):
    body = {**SAMPLED, "n": 3, "max_tokens": 60}
    choices = [choice["token_ids"] for choice in server.json(PATH, body)["choices"]]
    stop = next(token for token in choices[0] if token not in choices[1] + choices[2])
    events = server.stream(PATH, {**body, "stop_token_ids": [stop]})
    ended = [joined(events, index) for index in range(3)]
    assert [choice["token_ids"] for choice in ended] == [
        choices[0][: choices[0].index(stop) + 1],
        *choices[1:],
    ]
    assert [choice["finish_reason"] for choice in ended] == ["stop", "length", "length"]


def test_a_stop_string_cuts_text_ids_and_logprobs_together(server):
    body = {"prompt": "x", "choice": ["the brown fox jumps" * 9], "max_tokens": 300, "temperature": 0}
    body |= {"stop": "own fox", "logprobs": 0, "return_token_ids": True}
    reply = server.json(PATH, body)
    [choice] = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("the br", "stop")
    assert "".join(choice["logprobs"]["tokens"]) == "the brown fox"
    assert (
        len(choice["token_ids"]) == len(choice["logprobs"]["tokens"]) == reply["usage"]["completion_tokens"]
    )
    assert joined(server.stream(PATH, body)) == choice


def test_a_held_stop_prefix_is_released_at_the_end(server):
    assert first(server, choice=["brown f"], stop=["own fox"])["text"] == "brown f"


def test_stop_strings_wait_for_min_tokens(server):
    assert first(server, choice=["1.2.3.4"], stop=["."], min_tokens=3)["text"] == "1.2"


def test_no_chunk_holds_half_a_character(server):
    events = server.stream(PATH, {"prompt": "x", "choice": ["🙂é"]})
    assert joined(events)["text"] == "🙂é"
    assert first(server, choice=["é🙂"], max_tokens=4)["text"] == "é"


def test_a_stop_token_stays_in_the_ids_but_not_in_the_text(server):
    [letter] = server.json("/tokenize", {"prompt": "Z"})["tokens"]
    choice = first(server, logit_bias={letter: 100}, stop_token_ids=[letter], logprobs=0)
    assert (choice["text"], choice["token_ids"], choice["logprobs"]["tokens"]) == ("", [letter], ["Z"])


def test_a_choice_may_have_thousands_of_strings(server):
    labels = [f"#{i}" for i in range(3000)]
    assert first(server, choice=labels, max_tokens=9)["text"] in labels


def test_the_eos_that_ends_a_grammar_is_not_text(server):
    choice = first(server, choice=["a"], ignore_eos=True, skip_special_tokens=False)
    assert (choice["text"], len(choice["token_ids"]), choice["finish_reason"]) == ("a", 2, "stop")


def test_special_tokens_show_only_when_asked_for(server):
    body = {"logit_bias": {1: 100}, "max_tokens": 1}
    assert (first(server, **body)["text"], first(server, **body, skip_special_tokens=False)["text"]) == (
        "",
        "<|im_start|>",
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_even_from_the_cache(server, max_tokens):
    text = "The rain in Spain stays mainly in the plain. " * 14
    ids = server.json("/tokenize", {"prompt": text})["tokens"]
    asked = {"prompt": ids, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    choice = first(server, **asked)
    scores = choice["logprobs"]
    assert choice["text"].startswith(text) and first(server, **asked) == choice
    assert {len(column) for column in scores.values()} == {len(ids) + max_tokens}
    assert scores["token_logprobs"][0] is None and scores["top_logprobs"][0] is None
    for token, offset in zip(scores["tokens"][: len(ids)], scores["text_offset"], strict=False):
        assert text[offset : offset + len(token)] == token
    # The same token, scored as an output, has the same logprob.
    output = first(server, prompt=ids[:40], logit_bias={ids[40]: 100}, logprobs=0, max_tokens=1)
    assert output["logprobs"]["token_logprobs"] == [scores["token_logprobs"][40]]


def test_echo_without_logprobs(server):
    choice = first(server, echo=True, max_tokens=0)
    assert (choice["text"], choice["logprobs"]) == ("Once", None)


def test_tokenize_and_detokenize(server):
    answer = server.json("/tokenize", {"prompt": "é<|im_end|>"})
    assert answer["count"] == 3 and answer["tokens"][-1] == EOS
    assert server.json("/detokenize", {"tokens": answer["tokens"]}) == {"prompt": "é<|im_end|>"}


def ids_in_ids_out(keyed, key=KEYS[0], **body):
    status, reply = keyed.request(PATH, {"prompt": [5, 6, 7], **body}, {"Authorization": f"Bearer {key}"})
    assert status == 200, reply
    return json.loads(reply)


@pytest.mark.parametrize(
    ("limits", "floor"),
    [({"min_tokens": 5, "max_tokens": 9}, 5), ({"min_tokens": 20}, 20), ({"min_tokens": 0}, 0)],
)
@pytest.mark.parametrize("stop", [EOS, 77])
def test_min_tokens_works_with_no_tokenizer(keyed, limits, floor, stop):
    reply = ids_in_ids_out(keyed, **limits, logit_bias={stop: 100}, stop_token_ids=[77], logprobs=0)
    [choice] = reply["choices"]
    assert (choice["token_ids"][floor:], choice["finish_reason"]) == ([stop], "stop")
    assert not {EOS, 77} & set(choice["token_ids"][:floor])
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


@pytest.mark.parametrize("body", [{"stop": ["."]}, {"prompt": "text"}, {"regex": "a"}])
def test_what_needs_a_tokenizer_is_refused_without_one(keyed, body):
    assert refusal(keyed, PATH, {"prompt": [5], **body}, {"x-api-key": KEYS[0]}) == (400, *body)


def test_callers_do_not_share_cached_blocks(keyed):
    def cached(key, **extra):
        reply = ids_in_ids_out(keyed, key, prompt=list(range(100, 165)), max_tokens=1, **extra)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(KEYS[0]), cached(KEYS[0]), cached(KEYS[1]), cached(KEYS[0], cache_salt="x")] == [
        0,
        64,
        0,
        0,
    ]


def test_generate_is_cumulative_and_agrees_with_completions(server):
    expected = first(server, **SAMPLED, logprobs=2)
    params = {"max_new_tokens": 40, "sampling_seed": 5, "ignore_eos": True}
    body = {
        "text": "Once",
        "sampling_params": params,
        "return_logprob": True,
        "top_logprobs_num": 2,
        "rid": "r1",
    }
    whole, events = server.json("/generate", body), server.stream("/generate", body)
    for answer in (whole, events[-1]):
        meta = answer["meta_info"]
        assert (answer["text"], answer["output_ids"]) == (expected["text"], expected["token_ids"])
        assert (meta["id"], meta["finish_reason"]) == ("r1", {"type": "length", "length": 40})
        assert [entry[0] for entry in meta["output_token_logprobs"]] == expected["logprobs"]["token_logprobs"]
        assert [len(top) for top in meta["output_top_logprobs"]] == [2] * 40
    for event in events[:-1]:
        assert event["meta_info"]["finish_reason"] is None
        assert event["output_ids"] == whole["output_ids"][: event["meta_info"]["completion_tokens"]]


def test_generate_takes_ids_batches_and_stops(server):
    params = {"regex": "ab!c", "stop": "!"}
    body = {
        "input_ids": [[5, 6], [7, 8, 9]],
        "sampling_params": params,
        "return_logprob": True,
        "logprob_start_len": 0,
    }
    answers = server.json("/generate", body)
    assert [(a["text"], a["meta_info"]["prompt_tokens"]) for a in answers] == [("ab", 2), ("ab", 3)]
    assert answers[0]["meta_info"]["finish_reason"] == {"type": "stop", "matched": "!"}
    scored = answers[1]["meta_info"]["input_token_logprobs"]
    assert [(entry[0] is None, entry[1]) for entry in scored] == [(True, 7), (False, 8), (False, 9)]
