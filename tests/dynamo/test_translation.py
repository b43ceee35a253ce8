"""Requests, chunks and parser names. None of this needs Dynamo."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from atomlike import Logprobs, Output, RequestError, SamplingParams
from atomlike.dynamo import parsers
from atomlike.dynamo.chunks import ChunkWriter
from atomlike.dynamo.requests import generate_options, read_request, sampling_params
from atomlike.text.formats import REASONING_SIGNATURES, TOOL_FORMATS
from tests.dynamo.fleet import need_dynamo


def params_of(body, defaults=None, has_tokenizer=True, is_prefill=False):
    request = read_request({"token_ids": [1, 2], **body})
    return sampling_params(request, defaults or {}, has_tokenizer=has_tokenizer, is_prefill=is_prefill)


def test_unset_values_take_the_engines_defaults():
    body = {
        "sampling_options": {"n": None, "temperature": None, "top_k": 5, "use_beam_search": False},
        "stop_conditions": {"max_tokens": None, "min_tokens": None, "stop": None},
        "output_options": {"logprobs": None},
        "routing": None,
        "multi_modal_data": None,
        "a_later_field": 1,
    }
    defaults = {"temperature": 0.6, "top_k": 20, "skip_special_tokens": False}
    assert params_of(body, defaults) == SamplingParams(temperature=0.6, top_k=5, detokenize=False)


def test_every_setting_arrives_as_the_client_wrote_it():
    sampling = {"temperature": 0.9, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}
    sampling |= {"presence_penalty": -0.3, "frequency_penalty": 0.7}
    exact = {"n": 3, "top_k": -1, "seed": -(2**63)}
    limits = {"max_tokens": 9, "ignore_eos": True}
    output = {"logprobs": 0, "prompt_logprobs": 2, "skip_special_tokens": False}
    body = {
        "sampling_options": {name: float(np.float32(value)) for name, value in sampling.items()} | exact,
        "stop_conditions": limits | {"stop": ["\n"], "stop_token_ids": [7], "stop_token_ids_hidden": [2, 7]},
        "output_options": output,
        "routing": {"priority": 3},
        "extra_args": {"sampling_options": {"allowed_token_ids": [4, 5]}},
    }
    others = {"stop": ["\n"], "stop_token_ids": [2, 7], "priority": -3, "allowed_token_ids": [4, 5]}
    assert params_of(body) == SamplingParams(**sampling, **exact, **limits, **output, **others)


def test_stop_strings_are_left_to_the_frontend_without_a_tokenizer_or_under_min_tokens():
    for limits, has_tokenizer in (({}, False), ({"min_tokens": 4}, True)):
        body = {"stop_conditions": {"stop": ["x"], **limits}}
        params = params_of(body, has_tokenizer=has_tokenizer)
        assert (params.stop, params.min_tokens) == ((), limits.get("min_tokens", 0))
        with pytest.raises(RequestError, match="prompt_logprobs"):
            params_of(body | {"output_options": {"prompt_logprobs": 0}}, has_tokenizer=has_tokenizer)


def test_a_requests_own_eos_ids_obey_ignore_eos():
    assert [*params_of({"eos_token_ids": [7]}).stop_token_ids] == [7]
    assert not params_of({"eos_token_ids": [7], "stop_conditions": {"ignore_eos": True}}).stop_token_ids


def test_prefill_takes_a_min_tokens_above_its_one_token():
    body = {"stop_conditions": {"max_tokens": 1, "min_tokens": 8}}
    assert params_of(body, is_prefill=True).min_tokens == 1
    with pytest.raises(RequestError, match="min_tokens"):
        params_of(body)


def test_packed_ids_routing_and_guided_decoding():
    request = read_request(
        {
            "token_ids": array("i", [5, 70000]).tobytes(),
            "routing": {"dp_rank": 0, "cache_salt": "tenant"},
            "sampling_options": {"guided_decoding": {"json": {}, "regex": None, "backend": "any"}},
            "require_reasoning": True,
        }
    )
    assert request.prompt == [5, 70000]
    assert generate_options(request) == {
        "cache_salt": "tenant",
        "data_parallel_rank": 0,
        "json_schema": {},
        "allow_reasoning": True,
    }


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"multi_modal_data": {"image_url": [{"Url": "data:,"}]}}, "multi_modal_data"),
        ({"stop_conditions": {"max_thinking_tokens": 0}}, "max_thinking_tokens"),
        ({"sampling_options": {"guided_decoding": {"structural_tag": {"type": "x"}}}}, "structural_tag"),
        ({"token_ids": b"abc"}, "token_ids"),
        ({"sampling_options": {"n": "3"}}, "sampling_options.n"),
        ({"output_options": {"logprobs": 2**32 - 1}}, "logprobs"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, field):
    with pytest.raises(RequestError) as refusal:
        params_of(body)
    assert refusal.value.field == field


def scored(token_ids, finish_reason=None, **fields):
    scores = [Logprobs(-float(token), [9], [-0.5]) for token in token_ids]
    return Output(
        index=1, text="", token_ids=token_ids, finish_reason=finish_reason, logprobs=scores, **fields
    )


def test_a_chunk_keeps_ids_with_their_logprobs_and_the_first_and_last_have_the_usage():
    writer = ChunkWriter([1, 2], frontend_stops=False)
    outputs = scored([6], prompt_token_ids=[1, 2], cached_tokens=1), scored([3, 4]), scored([5], "stop")
    [first], [middle], [last] = map(writer.chunks, outputs)
    top = [{"rank": 1, "token_id": 9, "token": None, "logprob": -0.5}]
    assert first["completion_usage"]["prompt_tokens_details"] == {"cached_tokens": 1}
    assert middle == {"index": 1, "token_ids": [3, 4], "log_probs": [-3, -4], "top_logprobs": [top, top]}
    assert (last["log_probs"], last["finish_reason"]) == ([-5], "stop")
    assert last["completion_usage"]["total_tokens"] == 6


def test_a_frontend_that_finds_stop_strings_gets_a_stop_token_before_the_finish_reason():
    tokens, ending = ChunkWriter([1], frontend_stops=True).chunks(scored([4, 5], "stop"))
    assert (tokens["token_ids"], tokens["log_probs"], tokens.get("finish_reason")) == ([4, 5], [-4, -5], None)
    assert (ending["index"], ending["token_ids"], ending["finish_reason"]) == (1, [], "stop")


def test_an_aborted_choice_ends_with_an_empty_chunk():
    output = Output(index=2, text="", token_ids=[], finish_reason="abort")
    [chunk] = ChunkWriter([1], frontend_stops=True).chunks(output)
    assert (chunk["index"], chunk["token_ids"], chunk["finish_reason"]) == (2, [], "cancelled")


@pytest.mark.parametrize(
    ("ours", "template", "theirs"),
    [
        ("deepseek_v3", "<｜tool▁sep｜>{{ name }}\n```json", "deepseek_v3"),
        ("deepseek_v3", "{{ name }}<｜tool▁sep｜>", "deepseek_v3_1"),
        ("deepseek_v32", "<｜DSML｜function_calls>", "deepseek_v3_2"),
        ("deepseek_v32", "<｜DSML｜tool_calls>", "deepseek_v4"),
        ("glm45", "</arg_key><arg_value>", "glm47"),
        ("glm45", "</arg_key>\n<arg_value>", None),
        ("mistral", "[TOOL_CALLS]{{ name }}[ARGS]", None),
        ("hermes", "```json [ARGS]", "hermes"),
        (None, None, None),
    ],
)
def test_the_template_picks_among_dynamos_tool_parsers(ours, template, theirs):
    assert parsers.tool_parser(SimpleNamespace(tool_call_parser=ours, chat_template=template)) == theirs


def test_each_format_has_a_parser_that_dynamo_knows():
    assert TOOL_FORMATS.keys() - parsers.TOOL_PARSERS.keys() == {"granite"}
    assert REASONING_SIGNATURES.keys() == parsers.REASONING_PARSERS.keys()
    need_dynamo()
    from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

    assert {*parsers.TOOL_PARSERS.values()} <= {*get_tool_parser_names()}
    assert {*parsers.REASONING_PARSERS.values()} <= {*get_reasoning_parser_names()}
