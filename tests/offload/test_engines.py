"""Offload in real engines. The same engine's cold answer is the oracle, bit for bit."""

import json
import signal
import subprocess
import sys
from array import array

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file

from atomlike import LLM, SamplingParams
from atomlike.engine.kv_cache.tokens import SequenceTokens
from tests.e2e.test_parallel import ASK, two_hosts  # noqa: F401
from tests.support import pd
from tests.support.checkpoints import FAMILIES, tiny
from tests.support.drafters import tiny_drafter, tiny_mtp
from tests.support.processes import command, environment, gone, wait_until
from tests.support.tiers import tiered

pytestmark = pytest.mark.slow

# DeepSeek-V4's hits end at multiples of 256 tokens, and those of the other models at divisors of that.
PROMPT, HIT = pd.ids(262), 256
SAMPLING = {"max_tokens": 12, "seed": 3, "logprobs": 3, "ignore_eos": True}
BODY = {"prompt": PROMPT, **SAMPLING}
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
DCP = TP | {"decode_context_parallel_size": 2}


def offload(**tiers):
    return {"kv_connector": "offload", "min_load_tokens": 0, **json.loads(json.dumps(tiers, default=str))}


def engine(model, tiers, **settings):
    return LLM(model, threads=1, num_kv_blocks=256, kv_transfer_config=tiers, **settings)


def ask(llm, prompt=PROMPT, salt=None, **sampling):
    """The answer, and the tokens that were not computed."""
    prompt = {"prompt_token_ids": prompt, "cache_salt": salt}
    [output] = llm.generate(prompt, SamplingParams(**SAMPLING | sampling))
    return (output.token_ids, output.logprobs), output.cached_tokens


def empty_the_pool(llm):
    wait_until(llm.reset_prefix_cache, "the saves to end")


def file_of(folder, length, salt):
    """Wait for the file of the prompt's block that ends at `length`."""
    name = SequenceTokens(array("i", PROMPT).tobytes(), salt, 16).block_hash(length).hex()
    return wait_until(lambda: next(folder.rglob(f"{name}-*"), None), "the write")


def metric(llm, name, tier):
    samples = (s for family in text_string_to_metric_families(llm._llm.metrics()) for s in family.samples)
    return sum(s.value for s in samples if s.name == f"atomlike:{name}" and s.labels["tier"] == tier)


def assert_comes_back(model, folder, **settings):
    """From host memory, and then from disk in a new engine."""
    with engine(model, offload(host_gib=0.1, disk_path=folder), **settings) as llm:
        wanted, cached = ask(llm)
        assert cached == 0
        empty_the_pool(llm)
        ask(llm, pd.ids(300, seed=1))  # This overwrites the pool's old copy.
        assert ask(llm) == (wanted, HIT)
        assert metric(llm, "kv_tier_loaded_bytes_total", "host") > 0
        assert metric(llm, "kv_tier_loaded_bytes_total", "disk") == 0
    with engine(model, offload(disk_path=folder), **settings) as llm:
        assert ask(llm) == (wanted, HIT)


@pytest.mark.parametrize("family", tiered(FAMILIES, ["gpt_oss", "deepseek_v4"]))
def test_every_family_comes_back_from_host_memory_and_after_a_restart(family, tmp_path):
    assert_comes_back(tiny(family), tmp_path)


LAYOUTS = {
    "llama-tp": TP,
    "llama-pp": PP,
    "llama-fp8": {"kv_cache_dtype": "fp8"},
    "llama-ngram": {"method": "ngram"},
    "gpt_oss-tp": TP,
    "gpt_oss-pp": PP,
    "deepseek_v3-tp": TP,
    "deepseek_v3-pp": PP,
    "deepseek_v3-ep": TP | {"enable_expert_parallel": True},
    "glm_moe_dsa-dcp": DCP,
    "deepseek_v4-tp": TP,
    "deepseek_v4-pp": PP,
    "qwen3_5-tp": TP,
    "kimi_k3-tp": TP,
    "kimi_k3-pp": PP,
    "kimi_k3-dcp": DCP,
    "kimi_k3-tp-pp": TP | PP,
}


@pytest.mark.parametrize("name", tiered(LAYOUTS, ["deepseek_v3-tp", "kimi_k3-pp", "kimi_k3-dcp"]))
def test_every_layout_comes_back(name, tmp_path):
    assert_comes_back(tiny(name.partition("-")[0]), tmp_path, **LAYOUTS[name])


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("method", tiered(["mtp", "eagle3", "dspark_sglang", "draft"], ["mtp"]))
def test_a_drafters_blocks_come_back(method, tmp_path):
    model, settings = tiny("llama"), {}
    if method == "mtp":
        model = tiny_mtp("deepseek_v3")
    else:
        settings["draft_model"] = str(tiny("qwen2") if method == "draft" else tiny_drafter(method, model))
    assert_comes_back(model, tmp_path, method=method.partition("_")[0], num_speculative_tokens=2, **settings)


@pytest.mark.exhaustive
def test_the_gpus_model_runner_gets_its_blocks_back(monkeypatch):
    for name, value in {"ATOMLIKE_BACKEND": "triton", "TRITON_INTERPRET": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ATOMLIKE_MONO_ENABLE", "0")
    with engine(tiny("llama"), offload(host_gib=0.1), dtype="float32") as llm:
        ask(llm, PROMPT[:36], max_tokens=2)
        wanted = ask(llm, PROMPT[:36], max_tokens=2)  # A GPU's sums depend on how a prompt is cut.
        llm.sleep()
        llm.wake_up()
        assert ask(llm, PROMPT[:36], max_tokens=2) == wanted and wanted[1] == 32
        assert metric(llm, "kv_tier_loaded_bytes_total", "host") > 0


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kv")


@pytest.fixture(scope="module")
def llm(folder):
    """Each test has a salt of its own."""
    with engine(tiny("llama"), offload(disk_path=folder)) as llm:
        yield llm


def test_the_next_turn_finds_what_was_generated(llm):
    (tokens, _), _ = ask(llm, salt="turns", max_tokens=40)
    empty_the_pool(llm)
    prompt = PROMPT + list(tokens) + pd.ids(9)
    wanted, cached = ask(llm, prompt, salt="another caller")
    assert cached == 0 and ask(llm, prompt, salt="turns") == (wanted, 288)


@pytest.mark.parametrize("level", [1, 2])
def test_the_tiers_outlive_sleep(llm, level):
    wanted, _ = ask(llm, salt=f"sleep {level}")
    llm.sleep(level)
    llm.wake_up()
    assert ask(llm, salt=f"sleep {level}") == (wanted, HIT)


@pytest.mark.parametrize("change", ["a checkpoint", "one value"])
def test_other_weights_never_hit_and_the_first_ones_hit_again(llm, change):
    name = "model.layers.0.self_attn.k_proj.weight"
    weight = load_file(tiny("llama") / "model.safetensors")[name].clone()
    weight[0, 0] += 1
    old, _ = ask(llm, salt=change)
    llm.update_weights(tiny("llama", seed=1) if change == "a checkpoint" else [(name, weight)])
    try:
        new, cached = ask(llm, salt=change)
        assert cached == 0 and new != old
        empty_the_pool(llm)
        assert ask(llm, salt=change) == (new, HIT)
    finally:
        llm.update_weights(tiny("llama"))
    assert ask(llm, salt=change) == (old, HIT)


def test_a_damaged_file_costs_only_the_tokens_from_its_block_on(llm, folder):
    wanted, _ = ask(llm, salt="damage")
    empty_the_pool(llm)
    fifth = file_of(folder, 80, "damage")
    ask(llm, salt="later")
    file_of(folder, 16, "later")  # Writes are in order, so the fifth block is no longer in the backlog.
    fifth.write_bytes(fifth.read_bytes()[:-4] + b"oops")
    assert ask(llm, salt="damage") == (wanted, 64)
    assert metric(llm, "kv_tier_errors_total", "disk") == 1
    empty_the_pool(llm)
    assert ask(llm, salt="damage") == (wanted, HIT)


def serve(*connectors, flags=()):
    transfer = connectors[0] if len(connectors) == 1 else {"kv_connector": "multi", "connectors": connectors}
    return pd.server(tiny("kimi_k3"), "--kv-transfer-config", json.dumps(transfer), *flags)


def complete(server, body=BODY):
    reply = server.json("/v1/completions", body)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_prefill_and_decode_save_for_running_servers_and_prefill_loads(tmp_path):
    tiers, admin = offload(disk_path=tmp_path), ["--enable-admin-routes"]
    prefill = serve({"kv_connector": "shm", "kv_role": "kv_producer"}, tiers, flags=admin)
    decode = serve({"kv_connector": "shm", "kv_role": "kv_consumer"}, tiers, flags=admin)
    with pd.running(prefill, decode, other := serve(tiers)), pd.router([prefill], [decode]) as front:
        body = BODY | {"max_tokens": 40, "return_token_ids": True}
        wanted, _ = complete(front, body)
        for server in (prefill, decode):
            pd.wait_for_idle(server)
            wait_until(lambda: server.request("/reset_prefix_cache", {})[0] == 200, "the reset")  # noqa: B023
        computed = prefill.metric("prefill_tokens_computed_total")
        assert complete(front, body)[0] == wanted
        assert prefill.metric("prefill_tokens_computed_total") - computed == len(PROMPT) - HIT
        assert prefill.metric("kv_tier_loaded_tokens_total") == HIT
        assert decode.metric("prefill_tokens_computed_total") == 0

        for server in (prefill, decode):  # A clean stop finishes the writes.
            family = server.family()
            server.process.send_signal(signal.SIGTERM)
            gone(family)
        next_turn = BODY | {"prompt": PROMPT + wanted[0]["token_ids"] + pd.ids(9)}
        cold, _ = complete(other, next_turn | {"cache_salt": "cold"})
        assert complete(other, next_turn) == (cold, 288)


@pytest.mark.exhaustive
def test_another_kv_dtype_never_hits(llm, folder):
    ask(llm, salt="dtypes")
    file_of(folder, HIT, "dtypes")
    with engine(tiny("llama"), offload(disk_path=folder), kv_cache_dtype="float32") as other:
        assert ask(other, salt="dtypes")[1] == 0


@pytest.mark.exhaustive
def test_replicas_share_the_sizes(tmp_path):
    with engine(tiny("llama"), offload(host_gib=1, disk_path=tmp_path), data_parallel_size=2) as llm:
        wanted, _ = ask(llm)
        empty_the_pool(llm)
        assert ask(llm) == (wanted, HIT)
        assert [metric(llm, "kv_tier_limit_bytes", tier) for tier in ("host", "disk")] == [1 << 30, 64 << 30]


def test_a_rank_on_another_host_needs_no_setting(two_hosts, tmp_path):  # noqa: F811
    tiers = json.dumps(offload(host_gib=0.1))
    words = command("serve", tiny("llama"), "-tp", 2, "--threads", 1, "--kv-transfer-config", tiers)
    words += ["--num-kv-blocks", "24"]  # So the second prompt evicts the first.
    rendezvous, log = {"WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}, tmp_path / "log"
    with log.open("ab") as output:
        hosts = [
            subprocess.Popen([*at, *words], env=environment(rendezvous | {"RANK": str(rank)}), stderr=output)
            for rank, at in enumerate(two_hosts)
        ]

    def complete_there(body):
        assert [host.poll() for host in hosts] == [None, None], log.read_text()
        asker = [*two_hosts[0], sys.executable, "-c", ASK, json.dumps(body)]
        return json.loads(subprocess.run(asker, capture_output=True).stdout or "{}")

    try:
        first = wait_until(lambda: complete_there(BODY), "an answer", 300)
        complete_there(BODY | {"prompt": pd.ids(360, seed=1)})
        again = complete_there(BODY)
        assert again["choices"] == first["choices"]
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == HIT
        hosts[0].terminate()
        assert [host.wait(60) for host in hosts] == [0, 0], log.read_text()
    finally:
        for host in hosts:
            host.kill()
