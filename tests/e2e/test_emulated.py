"""Servers, `LLM` and `doctor` with ATOMLIKE_EMULATE set."""

import json
import re
import subprocess
import sys

import pytest
import torch

from atomlike import hub
from atomlike.errors import ConfigError
from atomlike.frontend.metrics import StatsCollector
from atomlike.ops.select import make_ops
from atomlike.protocol.metrics import SharedStats
from tests.models import harness
from tests.support.checkpoints import oracle_logprobs, tiny
from tests.support.four_bit import AWQ, quantized
from tests.support.processes import SMOL, Service, environment, run

GFX950 = {"ATOMLIKE_EMULATE": "gfx950"}


def assert_near_transformers(model, prompt, tokens, logprobs):
    oracle = oracle_logprobs(model, prompt + tokens)[len(prompt) - 1 : -1]
    assert (torch.tensor(logprobs) - oracle[range(len(tokens)), tokens]).abs().mean() < 0.05


@pytest.mark.slow
@pytest.mark.exhaustive
def test_real_weights_answer_a_chat_request_on_mono():
    # A high temperature draws unlikely tokens, whose logprobs show an error more than those near zero do.
    request = {
        "messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 6, "temperature": 1.5,
        "seed": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True,
    }  # fmt: skip
    with Service("serve", SMOL, env=GFX950) as server:
        reply, info = server.json("/v1/chat/completions", request), server.json("/server_info")
        assert (info["device"], info["dtype"], info["mono"]["segments"]) == ("emulated gfx950", "bfloat16", 1)
        assert set(info["ops"].values()) == {"triton"}
        assert server.metric("decode_steps_total", path="mono") == 5
        assert server.metric("decode_steps_total", path="standard") == 0
        assert server.metric("emulated_instructions_total") > 5 * 256 * 8 * 30
        assert "emulating gfx950 on the CPU: this is very slow" in server.log
        assert re.findall(r"resident grid of (\d+) workgroups", server.log) == ["256"]
    [choice] = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert_near_transformers(hub.locate(SMOL), reply["prompt_token_ids"], choice["token_ids"], logprobs)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("path", ["mono", "standard"])
def test_a_4_bit_checkpoint_answers_as_its_values_do_in_float32(tmp_path, path):
    packed, plain = quantized(tiny("qwen3_moe", hidden_size=96, moe_intermediate_size=96), tmp_path, AWQ)
    env = GFX950 | {"ATOMLIKE_MONO_ENABLE": "require" if path == "mono" else "0"}
    prompt = harness.TOKENS[:15]
    request = {"prompt": prompt, "max_tokens": 4, "seed": 0, "ignore_eos": True, "logprobs": 0}
    with Service("serve", packed, "--num-kv-blocks", 64, env=env) as server:
        [choice] = server.json("/v1/completions", request | {"return_token_ids": True})["choices"]
        assert set(server.json("/server_info")["ops"].values()) == {"triton"}
        assert server.metric("decode_steps_total", path=path) == 3
    assert_near_transformers(plain, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [("-pp", 2), ("-tp", 2, "-dcp", 2)], ids=["pp", "dcp"])
def test_mla_prefill_in_the_expanded_form(layout):
    """The prompt takes two chunks that are expanded, and one that stays absorbed."""
    model, prompt = tiny("deepseek_v3"), [3 + index * 7 % 290 for index in range(300)]
    words = *layout, "--max-num-batched-tokens", 140, "--num-kv-blocks", 64
    request = {"prompt": prompt, "max_tokens": 4, "seed": 0, "ignore_eos": True, "logprobs": 0}
    with Service("serve", model, *words, env=GFX950 | {"ATOMLIKE_MONO_ENABLE": "0"}) as server:
        [choice] = server.json("/v1/completions", request | {"return_token_ids": True})["choices"]
        assert "attend_expanded runs on triton" in server.log
    assert_near_transformers(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


_GENERATE = """
import json, sys
from atomlike import LLM, SamplingParams
with LLM(sys.argv[1], device="cuda", tensor_parallel_size=2, num_kv_blocks=64) as llm:
    [out] = llm.generate([json.loads(sys.argv[2])], SamplingParams(max_tokens=3, ignore_eos=True, logprobs=0))
print(json.dumps([out.token_ids, [each.logprob for each in out.logprobs]]))
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_llm_on_two_emulated_mi300x():
    model, prompt = tiny("llama"), harness.TOKENS[:15]
    env = environment({"ATOM_EMULATE": "gfx942", "ATOMLIKE_MONO_ENABLE": "require"})
    words = [sys.executable, "-c", _GENERATE, model, json.dumps(prompt)]
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert "emulating gfx942" in done.stderr
    assert_near_transformers(model, prompt, *json.loads(done.stdout))


@pytest.mark.slow
def test_doctor_checks_every_kernel_and_mono_and_times_nothing():
    done = run("doctor", env=GFX950, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "gfx950, emulated on the CPU" in done.stdout
    assert "agrees with the standard path" in done.stdout
    assert "triton (error" in done.stdout
    assert "reference" not in done.stdout and "GB/s" not in done.stdout


@pytest.mark.parametrize("emulating", [False, True])
def test_the_count_of_instructions_is_a_metric_only_when_emulating(monkeypatch, emulating):
    monkeypatch.setenv("ATOMLIKE_EMULATE", "gfx950" if emulating else "")
    names = {
        sample.name for family in StatsCollector([SharedStats()], [0]).collect() for sample in family.samples
    }
    assert ("atomlike:emulated_instructions_total" in names) == emulating


@pytest.mark.parametrize(
    ("backend", "variables", "cause"),
    [
        ("cpu", GFX950, "unset ATOMLIKE_BACKEND=cpu"),
        ("aiter", GFX950, "unset ATOMLIKE_BACKEND=aiter"),
        ("auto", GFX950 | {"TRITON_INTERPRET": "1"}, "unset TRITON_INTERPRET"),
        ("auto", {"ATOMLIKE_EMULATE": "gfx1201"}, "one of 0, gfx950, gfx942"),
    ],
)
def test_what_cannot_be_emulated_is_refused(monkeypatch, backend, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=cause):
        make_ops(torch.device("cpu"), torch.bfloat16, 1, backend)
