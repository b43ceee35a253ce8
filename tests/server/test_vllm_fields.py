"""The request fields that vLLM adds to OpenAI's have its meaning, and its shapes in the reply."""

import itertools
import json

import pytest

from atomlike.errors import RequestError
from atomlike.protocol.token_ids import count_ids
from tests.e2e.test_pd_faults import cutter
from tests.server.tools import CONTEXT, HELLO, SPEECH, input_processor, joined, prepare_body, refusal
from tests.support import pd
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.processes import Service

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SAMPLED = {"seed": 5, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}
PROMPT = [11, 12, 13, 14, 15]


def choices(server, **body):
    return server.json(COMPLETIONS, {"prompt": PROMPT, **SAMPLED, **body})["choices"]


def tokens(server, text):
    return server.json("/tokenize", {"prompt": text})["tokens"]


@pytest.fixture(scope="module")
def inputs():
    return input_processor()


def test_prompt_logprobs_have_the_token_its_rank_and_the_alternatives(server):
    """The rank is checked by asking for each token of the vocabulary after the same three tokens."""
    every = choices(
        server, prompt=[[*PROMPT[:3], t] for t in range(VOCAB_SIZE)], prompt_logprobs=0, max_tokens=0
    )
    last = [choice["prompt_logprobs"][3][str(token)] for token, choice in enumerate(every)]
    assert all(len(choice["prompt_logprobs"][3]) == 1 for choice in every)
    assert [entry["rank"] for entry in last] == [
        sum(other["logprob"] >= entry["logprob"] for other in last) for entry in last
    ]
    one, two = choices(server, prompt_logprobs=3, n=2)
    scores = one["prompt_logprobs"]
    assert scores == two["prompt_logprobs"] and scores[0] is None and len(scores) == len(PROMPT)
    likeliest = sorted(range(VOCAB_SIZE), key=lambda token: last[token]["rank"])[:3]
    assert list(scores[3].items()) == [(str(token), last[token]) for token in (14, *likeliest)]
    assert last[14]["decoded_token"] == server.json("/detokenize", {"tokens": [14]})["prompt"]
    assert one["logprobs"] is None and one["token_ids"] == choices(server)[0]["token_ids"]


@pytest.mark.parametrize(("for_echo", "for_prompt"), [(1, 4), (4, 1)])
def test_an_echo_and_prompt_logprobs_each_keep_their_own_number_of_alternatives(server, for_echo, for_prompt):
    echo = {"echo": True, "logprobs": for_echo}
    [both] = choices(server, **echo, prompt_logprobs=for_prompt)
    assert both["logprobs"] == choices(server, **echo)[0]["logprobs"]
    assert both["prompt_logprobs"] == choices(server, prompt_logprobs=for_prompt)[0]["prompt_logprobs"]


def test_a_chat_has_its_prompts_logprobs_and_text_beside_the_choices(server):
    body = {"messages": HELLO, **SAMPLED, "prompt_logprobs": 1, "n": 2, "return_prompt_text": True}
    reply, (first, *rest) = server.json(CHAT, body), server.stream(CHAT, body)
    [same] = choices(server, prompt=reply["prompt_token_ids"], prompt_logprobs=1)
    assert reply["prompt_logprobs"] == first["prompt_logprobs"] == same["prompt_logprobs"]
    assert tokens(server, reply["prompt_text"]) == reply["prompt_token_ids"]
    assert not any(event.keys() & {"prompt_logprobs", "prompt_text"} for event in rest)


def test_each_choice_has_its_own_prompts_ids_once(server):
    body = {"prompt": [PROMPT, [7]], **SAMPLED, "n": 2}
    reply, events = server.json(COMPLETIONS, body), server.stream(COMPLETIONS, body)
    assert [choice["prompt_token_ids"] for choice in reply["choices"]] == [PROMPT, PROMPT, [7], [7]]
    assert reply["prompt_token_ids"] == [PROMPT, [7]]
    assert [joined(events, index) for index in range(4)] == reply["choices"]
    assert sum("prompt_token_ids" in event["choices"][0] for event in events) == 4
    assert "prompt_token_ids" not in choices(server, return_prompt_token_ids=False)[0]
    [alone] = choices(server, return_token_ids=False, return_prompt_token_ids=True)
    assert alone["prompt_token_ids"] == PROMPT and "token_ids" not in alone


def test_only_allowed_tokens_are_sampled_on_every_route(server):
    allowed = {"allowed_token_ids": [40, 41, VOCAB_SIZE - 1], **SAMPLED}
    found = [
        *(choice["token_ids"] for choice in choices(server, **allowed, n=2)),
        server.json(CHAT, {"messages": HELLO, **allowed})["choices"][0]["token_ids"],
        server.json("/v1/messages", {"messages": HELLO, **allowed})["token_ids"],
        server.json("/generate", {"text": "x", "sampling_params": allowed})["output_ids"],
    ]
    assert all(len(ids) == 24 for ids in found)
    assert set(itertools.chain(*found)) == set(allowed["allowed_token_ids"])


def test_a_bad_word_is_never_completed_though_its_first_tokens_may_appear(server):
    body = {"allowed_token_ids": tokens(server, "XYZQ"), "max_tokens": 200, "temperature": 50, "n": 2}
    words = ["XYZ", "ZZ", "Q"]
    assert all(word in choices(server, **body)[0]["text"] for word in words)
    for choice in choices(server, **body, bad_words=words):
        assert not any(word in choice["text"] for word in words)
        assert "XY" in choice["text"] and "YZ" in choice["text"]


def test_a_bad_word_is_banned_after_a_space_too(server):
    [spaced] = tokens(server, " e")
    wants_it = {"logit_bias": {spaced: 100}}
    assert spaced in choices(server, **wants_it)[0]["token_ids"]
    assert spaced not in choices(server, **wants_it, bad_words=["e"])[0]["token_ids"]


def test_a_bad_word_may_begin_in_resumed_tokens_but_not_in_the_prompt(server):
    [x, y] = tokens(server, "XY")
    body = {"prompt": [x], "logit_bias": {y: 100}, "bad_words": ["XY"], "max_tokens": 2}
    assert choices(server, **body)[0]["token_ids"] == [y, y]
    assert choices(server, **body, resume_token_ids=[[x]])[0]["token_ids"] != [y]


def test_masks_that_leave_no_token_are_the_requests_fault(server):
    """The status must not be 500, which clients and routers would retry."""
    only_x = {"prompt": "x", "allowed_token_ids": tokens(server, "X")}
    for other in ({"bad_words": ["X"]}, {"bad_words": ["XXX"]}, {"regex": "XY"}):
        assert refusal(server, COMPLETIONS, only_x | other) == (400, "allowed_token_ids")
    must_stop = {"prompt": "x", "allowed_token_ids": [EOS], "min_tokens": 1}
    assert refusal(server, COMPLETIONS, must_stop) == (400, "allowed_token_ids")
    assert refusal(server, COMPLETIONS, {"prompt": "x", "choice": ["XY"], "bad_words": ["XY"]}) == (
        400,
        "bad_words",
    )


def test_a_truncated_prompt_is_answered_as_its_end_is(server):
    same = {"echo": True, "logprobs": 1}
    assert choices(server, truncate_prompt_tokens=2, **same) == choices(server, prompt=PROMPT[-2:], **same)
    assert choices(server, truncate_prompt_tokens=2, truncation_side="right") == choices(
        server, prompt=PROMPT[:2]
    )
    assert choices(server, truncate_prompt_tokens=6) == choices(server)
    assert choices(server, prompt="ABCDE", truncate_prompt_tokens=2, **same) == choices(
        server, prompt="DE", **same
    )


def test_a_text_far_beyond_the_context_is_cut_to_fit_with_its_answer(inputs):
    body = {"prompt": "#" * (CONTEXT + 9) + " s" * 470_000, "truncate_prompt_tokens": -1, "max_tokens": 50}
    request = prepare_body(inputs, COMPLETIONS, body).batch[0].request
    assert (count_ids(request.prompt), request.params.max_tokens) == (CONTEXT - 1, None)


@pytest.mark.parametrize("name", ["include_stop_str_in_output", "no_stop_trim"])
def test_the_stop_can_be_kept_and_is_named(server, name):
    body = {"prompt": "x", "choice": ["AB!seCD"], "stop": "!s", name: True}
    [whole] = server.json(COMPLETIONS, body)["choices"]
    assert (whole["text"], whole["stop_reason"]) == ("AB!s", "!s")
    assert joined(server.stream(COMPLETIONS, body)) == whole
    assert server.json("/generate", {"text": "x", "sampling_params": body})["text"] == "AB!s"
    [x] = tokens(server, "X")
    [stopped] = choices(server, logit_bias={x: 100}, stop_token_ids=[x], **{name: True})
    assert (stopped["text"], stopped["stop_reason"]) == ("X", x)
    at_eos = {"logit_bias": {EOS: 100}, "ignore_eos": False, name: True}
    assert [choices(server, **at_eos)[0][key] for key in ("text", "stop_reason")] == ["", None]
    assert choices(server, **at_eos, skip_special_tokens=False)[0]["text"] == "<|im_end|>"


def test_tokens_can_be_named_by_their_ids(server):
    [choice] = choices(server, logprobs=2, echo=True, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in PROMPT + choice["token_ids"]]
    assert all(name.startswith("token_id:") for top in choice["logprobs"]["top_logprobs"][1:] for name in top)
    body = {"messages": HELLO, **SAMPLED, "logprobs": True, "return_tokens_as_token_ids": True}
    [choice] = server.json(CHAT, body)["choices"]
    names = [entry["token"] for entry in choice["logprobs"]["content"]]
    assert names == [f"token_id:{token}" for token in choice["token_ids"]]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_continuous_usage_counts_each_choice_with_what_it_resumed(server, path):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "x", "messages": HELLO, **SAMPLED, "n": 2, "stream_options": options}
    *events, last = server.stream(path, body | {"resume_token_ids": [[], [70, 71]]})
    counts, prompt_tokens = [0, 2], last["usage"]["prompt_tokens"]
    for event in events:
        [choice], usage = event["choices"], event["usage"]
        counts[choice["index"]] += len(choice["token_ids"])
        assert usage["completion_tokens"] == counts[choice["index"]] == usage["total_tokens"] - prompt_tokens
    assert counts == [24, 24] and last["usage"]["completion_tokens"] == 48


def test_a_chat_can_echo_the_message_that_it_continues(server):
    begun = {"messages": [*HELLO, {"role": "assistant", "content": "Good"}], "continue_final_message": True}
    body = {"choice": [" day"], "echo": True, "allowed_token_ids": [EOS, *tokens(server, " day")]}
    assert server.json(CHAT, begun | body)["choices"][0]["message"]["content"] == "Good day"
    deltas = [event["choices"][0]["delta"] for event in server.stream(CHAT, begun | body)]
    assert "".join(delta["content"] for delta in deltas) == "Good day"
    assert server.json(CHAT, {"messages": HELLO} | body)["choices"][0]["message"]["content"].strip() == "day"


def test_reasoning_can_be_left_out_or_left_in_the_content(server):
    def message(**fields):
        body = {"messages": HELLO, "choice": [SPEECH.partition("\n")[0]], "seed": 4, **fields}
        return server.json(CHAT, body)["choices"][0]["message"]

    assert message()["reasoning_content"] == "Hm 🙂."
    assert message(include_reasoning=False) == {"role": "assistant", "content": "Let me see."}
    assert message(separate_reasoning=False)["content"] == "<think>Hm 🙂.</think>Let me see."


def test_tokenize_can_spell_its_tokens(server):
    assert server.json("/tokenize", {"prompt": "X e", "return_token_strs": True})["token_strs"] == ["X", "Ġe"]


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": []},
        {"allowed_token_ids": [VOCAB_SIZE]},
        {"allowed_token_ids": [-1]},
        {"bad_words": [""]},
        {"bad_words": ["x"] * 1025},
        {"bad_words": ["#" * 65]},
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 20, "n": 128, "prompt": [5] * 2000},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": CONTEXT + 1},
        {"truncation_side": "middle"},
        {"priority": 0.5},
    ],
    ids=lambda fields: json.dumps(fields)[:40],
)
def test_a_value_past_its_limit_is_refused_by_name(inputs, fields):
    with pytest.raises(RequestError) as refused:
        prepare_body(inputs, COMPLETIONS, {"prompt": "x", **fields})
    assert refused.value.field == next(iter(fields))


def test_long_lists_reach_the_engine_only_as_masks(inputs):
    body = {"prompt": "x", "allowed_token_ids": list(range(VOCAB_SIZE)) * 100, "bad_words": ["XY"] * 1000}
    request = prepare_body(inputs, COMPLETIONS, body).batch[0].request
    assert (request.params.allowed_token_ids, request.params.bad_words) == (None, ())
    assert (len(request.token_masks.allowed), len(request.token_masks.banned_after)) == (42, 2)


@pytest.mark.slow
def test_the_fields_hold_when_the_router_moves_a_stream(server):
    masked = {"allowed_token_ids": tokens(server, "XYZ"), "bad_words": ["XX", "YY", "ZZ", "XYZ"]}
    shared = masked | {"seed": 1, "max_tokens": 12, "n": 2, "prompt_logprobs": 1, "truncate_prompt_tokens": 4}
    shared |= {"return_prompt_token_ids": True, "stop": "YXZY", "include_stop_str_in_output": True}
    shared |= {"stream_options": {"continuous_usage_stats": True}}

    def folded(events):
        """Usage is left out of the fold, because its sum depends on where the chunks were cut."""
        last_usage = {event["choices"][0]["index"]: pd.lasting(event.pop("usage")) for event in events}
        return pd.fold(events), last_usage

    with cutter(server) as cut, Service("route", "--worker", cut.url) as front:
        for path, body in ((COMPLETIONS, {"prompt": PROMPT}), (CHAT, {"messages": HELLO})):
            expected, before = folded(server.stream(path, body | shared)), cut.cuts
            for cut.events in (0, 1, 2, 3, 6):
                assert folded(front.stream(path, body | shared)) == expected
            assert cut.cuts > before + 1
