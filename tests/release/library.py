"""Facts about `atomlike.__all__`, and the tokens that a seed gives."""

import inspect
import json
import typing

import msgspec

import atomlike
from tests.release.facts import shape
from tests.release.web import ask

_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__")

# What `tool_call_parser` and `reasoning_parser` might be, with other engines' names for the same formats.
_PARSERS = """
auto none hermes qwen3_coder llama3_json granite deepseek_v3 glm45 gpt_oss kimi_k2 kimi_k3 mistral think
qwen qwen25 qwen3 qwen3_xml llama llama3 deepseek deepseek_r1 deepseek_v31 deepseekv3 kimi openai
openai_gptoss harmony GPT-OSS
"""

_PROMPT = "The lighthouse keeper climbed the stairs."
# One for each way of choosing a token. `record` refuses a case in which any token is a near tie.
_SAMPLING = {
    "greedy": {"temperature": 0},
    "seed 0": {"seed": 0},
    "seed 1": {"seed": 1},
    "negative seed": {"seed": -5},
    "largest seed": {"seed": 2**64 - 1},
    "three choices": {"seed": 2, "n": 3},
    "temperature": {"seed": 3, "temperature": 0.6},
    "top_k": {"seed": 4, "top_k": 5},
    "top_p": {"seed": 5, "top_p": 0.7},
    "min_p": {"seed": 6, "min_p": 0.2},
    "all filters": {"seed": 7, "temperature": 1.3, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    "penalties": {"seed": 18, "repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.7},
    "logit_bias": {"seed": 9, "logit_bias": {"70": 4, "71": 5}},
    "min_tokens": {"seed": 10, "min_tokens": 6, "logit_bias": {"2": 20}, "ignore_eos": False},
    "with logprobs": {"seed": 11, "logprobs": 2},
    "regex": {"seed": 12, "regex": "[a-z]{12}"},
}
_USUAL = {"max_tokens": 16, "ignore_eos": True}


def python(subject, files):
    facts = {"atomlike.__all__": set(atomlike.__all__)}
    for name in atomlike.__all__:
        facts |= _public(name, getattr(atomlike, name))

    # The settings are keywords that no signature lists. Making an AsyncLLM checks them, and starts nothing.
    settings = subject.servers.plain.json("/server_info")["config"]
    facts["AsyncLLM keywords"] = {key for key, value in settings.items() if _is_setting(key, value)}
    for key in "tool_call_parser", "reasoning_parser":
        facts[f"{key} choices"] = {name for name in _PARSERS.split() if _is_setting(key, name)}

    params = atomlike.SamplingParams(max_tokens=2, temperature=0, logprobs=1, prompt_logprobs=1)
    [output] = subject.llm.chat([{"role": "user", "content": "Hello"}], params)
    facts |= shape("LLM.chat gives", _attributes(output))
    try:
        subject.llm.generate("a" * 2000)
    except atomlike.RequestError as error:
        facts |= shape("a RequestError has", vars(error), exact=("field", "status"))
    return facts


def _is_setting(key, value):
    try:
        atomlike.AsyncLLM(**{"model": "any", key: value})
    except (atomlike.ConfigError, TypeError):
        return False
    return True


def _attributes(value):
    if isinstance(value, msgspec.Struct):
        return {name: _attributes(part) for name, part in msgspec.structs.asdict(value).items()}
    return list(map(_attributes, value)) if isinstance(value, list) else value


def _public(name, value):
    if not inspect.isclass(value):
        return _signature(name, value) if callable(value) else {}
    facts = {}
    if issubclass(value, Exception):
        facts[f"{name} is a"] = {base.__name__ for base in value.__mro__[1:-1]}
        if not inspect.isfunction(value.__init__):
            return facts
    facts |= _signature(name, value)
    for method, function in inspect.getmembers(value, inspect.isfunction):
        if method in _PROTOCOLS or not method.startswith("_"):
            facts[f"{name}.{method} is awaited"] = inspect.iscoroutinefunction(function)
            facts |= {} if method in _PROTOCOLS else _signature(f"{name}.{method}", function)
    return facts


def _signature(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    facts = {f"{name}() needs": [each.name for each in named if each.default is each.empty]}
    keywords = {each.name for each in named if each.kind != each.POSITIONAL_ONLY}
    for position, each in enumerate(parameters):
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            facts[f"{name}() argument {position + 1}"] = each.name
        if each.default is not each.empty:
            facts[f"{name}() default of {each.name}"] = repr(each.default)
        if each.kind == each.VAR_KEYWORD:  # `**options: Unpack[SomeTypedDict]` names its keywords.
            unpacked = typing.get_args(each.annotation)
            keywords |= set(unpacked[0].__annotations__) if unpacked else {"**"}
    return facts | ({f"{name}() keywords": keywords} if keywords else {})


def tokens(subject, files):
    facts = library_tokens(subject.llm)
    for way in "plain", "router":
        for case, settings in _SAMPLING.items():
            body = {"prompt": _PROMPT, "return_token_ids": True, **_USUAL, **settings}
            reply = json.loads(ask(getattr(subject.servers, way), "POST", "/v1/completions", body).body)
            choices = [choice["token_ids"] for choice in reply.get("choices", ())]
            facts[f"{case}, from the {'server' if way == 'plain' else 'P/D router'}"] = choices or reply
    return facts


def library_tokens(llm):
    facts = {}
    for case, settings in _SAMPLING.items():
        sampling = _USUAL | settings
        regex = sampling.pop("regex", None)
        outputs = llm.generate(_PROMPT, atomlike.SamplingParams(**sampling), regex=regex)
        facts[f"{case}, from LLM"] = [output.token_ids for output in outputs]
    [output] = llm.chat([{"role": "user", "content": _PROMPT}], atomlike.SamplingParams(seed=13, **_USUAL))
    return facts | {"chat, from LLM": [output.prompt_token_ids, output.token_ids, output.text]}
