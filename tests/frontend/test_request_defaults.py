"""What an engine's settings give to its requests: seeds, sampling defaults and template variables."""

import json
import shutil

import pytest

from atomlike import ConfigError, SamplingParams
from atomlike.config import make_config
from atomlike.frontend import seeds
from atomlike.frontend.input_processor import InputProcessor
from atomlike.frontend.tokenizer_bundle import load_bundle
from atomlike.protocol.engine_messages import EngineCoreRequest
from atomlike.protocol.token_ids import unpack_ids
from tests.server.tools import CONTEXT, HELLO, TEMPLATE, long_model, prepare_body, worker_info


def inputs_for(model=None, **settings):
    return InputProcessor(load_bundle(make_config(model=model or long_model(), **settings)), worker_info())


def params_of(inputs, path="/v1/completions", **body):
    return prepare_body(inputs, path, {"prompt": "Hi"} | body).batch[0].request.params


def seeds_of(engine_seed, prompts, **params):
    source = seeds.RequestSeeds(engine_seed)
    requests = (EngineCoreRequest(prompt=prompt, params=SamplingParams(**params)) for prompt in prompts)
    return [source.seeded(request).params.seed for request in requests]


def test_a_seed_depends_on_the_engines_and_on_the_prompt_but_not_on_the_order_of_other_prompts():
    first, other, second = seeds_of(0, [b"aaaa", b"bbbb", b"aaaa"])
    assert seeds_of(0, [b"bbbb", b"aaaa", b"cccc", b"aaaa"])[1::2] == [first, second]
    assert len({first, other, second, *seeds_of(1, [b"aaaa"])}) == 4
    assert seeds_of(0, [b"aaaa"], seed=7) == [7]


def test_no_seed_is_given_twice_when_old_prompts_are_forgotten(monkeypatch):
    monkeypatch.setattr(seeds, "REMEMBERED_PROMPTS", 2)
    assert len(set(seeds_of(0, [b"aaaa", b"bbbb", b"cccc"] * 5))) == 15


def test_a_generation_config_applies_only_if_asked_for_and_loses_to_the_request(tmp_path):
    model = shutil.copytree(long_model(), tmp_path / "model")
    stated = {"temperature": 0.6, "top_k": 20, "top_p": None, "do_sample": True}
    (model / "generation_config.json").write_text(json.dumps(stated))
    assert params_of(inputs_for(model)).temperature == 1
    for inputs in inputs_for(model, generation_config="auto"), inputs_for(generation_config=model):
        for params in (
            params_of(inputs),
            params_of(inputs, "/v1/chat/completions", messages=HELLO),
            params_of(inputs, "/v1/messages", messages=HELLO, max_tokens=5),
            params_of(inputs, "/v1/responses", input="Hi", prompt=None),
            params_of(inputs, "/generate", text="Hi"),
            inputs.process_prompt("Hi", None, {}).request.params,
        ):
            assert (params.temperature, params.top_k, params.top_p) == (0.6, 20, 1)
        assert params_of(inputs, temperature=1).temperature == 1
    params = params_of(inputs_for(generation_config=model, override_generation_config='{"top_k": 3}'))
    assert (params.temperature, params.top_k) == (0.6, 3)


def test_max_new_tokens_limits_every_request_and_never_passes_the_context():
    inputs = inputs_for(override_generation_config={"max_new_tokens": 9})
    assert [params_of(inputs, max_tokens=asked).max_tokens for asked in (None, 4, 99)] == [9, 4, 9]
    assert params_of(inputs, min_tokens=50).min_tokens == 9
    assert inputs.process_prompt([5] * (CONTEXT - 3), None, {}).request.params.max_tokens is None


def test_default_template_variables_lose_to_the_requests():
    defaults = {"enable_thinking": False, "thinking_effort": "high"}
    inputs = inputs_for(
        chat_template="{{ thinking_effort }}" + TEMPLATE, default_chat_template_kwargs=defaults
    )

    def prompt(**body):
        request = prepare_body(inputs, "/v1/chat/completions", {"messages": HELLO} | body).batch[0].request
        return b"".join(map(inputs.tokenizer.token_bytes, unpack_ids(request.prompt).tolist()))

    assert prompt().endswith(b"<think></think>") and prompt(chat_template_kwargs={"other": 1}) == prompt()
    assert prompt(chat_template_kwargs={"enable_thinking": True}).endswith(b"<think>\n")
    assert prompt().startswith(b"high") and prompt(reasoning_effort="low").startswith(b"low")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"override_generation_config": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"override_generation_config": {"top_p": 7}}, "top_p must be from 0 to 1"),
        ({"override_generation_config": {"max_new_tokens": "many"}}, "max_new_tokens must be a whole number"),
        ({"generation_config": "/no/such/folder"}, "cannot read /no/such/folder/generation_config.json"),
        ({"default_chat_template_kwargs": {"messages": []}}, "--default-chat-template-kwargs: 'messages'"),
    ],
    ids=str,
)
def test_a_default_that_would_fail_every_request_stops_start_up(settings, message):
    with pytest.raises(ConfigError, match=message):
        inputs_for(**settings)
