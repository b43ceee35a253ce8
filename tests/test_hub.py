"""Models that are named by a hub id. The client reads its settings at import, so it runs in a child."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load, save

from atomlike import LLM
from atomlike.errors import ConfigError
from tests.support.checkpoints import oracle_logprobs, tiny
from tests.support.hub import MockHub
from tests.support.processes import Service, environment, free_port, run, wait_until

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
USUAL = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
FILES = dict.fromkeys([*USUAL, "chat_template.jinja", TOOL_TEMPLATE, "model.safetensors"], b"{}")


@pytest.fixture
def hub():
    with MockHub() as started:
        yield started


@pytest.fixture
def python(hub, tmp_path):
    """Runs lines of code, and returns what they print, or else their error."""

    def run_code(*lines, **env):
        code = "\n".join(["from atomlike.hub import *", *lines])
        env = environment(hub.env(tmp_path) | env)
        ran = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        return ran.stderr.splitlines()[-1] if ran.returncode else ran.stdout.strip()

    return run_code


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def files_of(folder):
    return {name: (folder / name).read_bytes() for name in names_in(folder)}


def test_a_partial_cache_is_completed_and_a_whole_one_needs_no_hub(hub, python):
    hub.commit("main", FILES | {"onnx/config.json": b"{}", "pytorch_model.bin": b"unused"})
    python(
        "from huggingface_hub import snapshot_download",
        f"snapshot_download('a/b', allow_patterns={[*USUAL, 'model.safetensors']})",
    )
    locate = "print(locate('a/b', weights=True))"
    folder = python(locate)
    assert names_in(folder) == FILES.keys()
    assert python(locate, HF_HUB_OFFLINE="1") == folder
    hub.__exit__()
    assert python(locate) == folder
    (Path(folder) / "chat_template.jinja").unlink()
    assert "only partly cached" in (refusal := python(locate)) and "chat_template.jinja" in refusal


@pytest.mark.slow
def test_a_branch_is_followed_and_a_commit_is_kept_without_asking(hub, python):
    old = hub.commit("main", FILES)
    assert python("print(locate('a/b', weights=True).name)") == old
    new = hub.commit("main", FILES | {"config.json": b'{"new": 1}'})
    assert python("print(resolve('a/b'), cached('a/b').name)") == f"{new} {new}"
    hub.requests.clear()
    assert python(f"print(locate('a/b', {old!r}, weights=True).name)") == old
    assert hub.requests == []


@pytest.mark.slow
def test_a_hub_that_answers_but_refuses_downloads_leaves_a_cached_copy_usable(hub, python):
    old = hub.commit("main", FILES)
    locate = "print(locate('a/b', weights=True))"
    folder = python(locate)
    hub.refuses_downloads = True
    hub.commit("main", FILES | {"README.md": b"new"})
    assert python(locate) == folder
    assert python(locate, HF_HUB_OFFLINE="1") == folder
    hub.refs["main"] = old
    (Path(folder) / "chat_template.jinja").unlink()
    assert "is gated" in python(locate)


def test_a_refusal_names_its_cause(hub, python):
    hub.commit("main", FILES)
    assert "is gated" in (refusal := python("locate('gated/b')")) and "HF_TOKEN" in refusal
    assert "has no revision 'v9'" in python("resolve('a/b', 'v9')")
    with pytest.raises(ConfigError, match=r"a revision needs a hub id, but .* is a folder"):
        LLM(tiny("llama"), revision="v1")


@pytest.mark.slow
def test_every_process_of_a_server_on_two_hosts_loads_one_commit(hub, tmp_path):
    files = files_of(tiny("llama"))
    negated = {name: -tensor for name, tensor in load(files["model.safetensors"]).items()}
    other_files = files | {"model.safetensors": save(negated)}
    wanted, other = hub.commit("v1", files), hub.commit("main", other_files)
    hub.refs_after_a_download = {"v1": other}
    flags = ["a/b", "--revision", "v1", "-pp", 2, "--threads", 1, "--method", "draft", "--draft-model", "a/b"]
    ranks = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first = Service("serve", *flags, env=hub.env(tmp_path / "0") | ranks | {"RANK": "0"})
    wait_until(lambda: hub.refs["v1"] == other or first.process.poll(), "the tag to move")
    second = Service("serve", *flags, env=hub.env(tmp_path / "1") | ranks | {"RANK": "1"})
    try:
        with first:
            asked = len(hub.requests)
            body = {"prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "return_token_ids": True}
            answer = first.json("/v1/completions", body | {"ignore_eos": True})["choices"][0]["token_ids"]
            # The engine loads a tokenizer for a grammar, and a helper process does for a large body.
            first.json("/v1/completions", body | {"structured_outputs": {"choice": ["a"]}})
            first.json("/v1/completions", json.dumps(body).encode() + b" " * 2**20)
            assert len(hub.requests) == asked
    finally:
        second.kill()
    assert [path.name for path in (tmp_path / "0").glob("hub/*/snapshots/*")] == [wanted]
    assert answer == oracle_greedy([5, 6, 7], 8)


def oracle_greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(oracle_logprobs(tiny("llama"), tokens)[-1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.slow
def test_up_gives_its_servers_the_commit_that_the_recipe_names(hub, tmp_path):
    commit = hub.commit("v1", files_of(tiny("llama")))
    recipe = {
        "version": 1,
        "model": {"name": "a/b", "revision": "v1"},
        "hardware": {"device": "cpu"},
        "roles": {
            "unified": {
                "flags": {"threads": 1, "method": "draft", "draft_model": "a/draft", "draft_revision": "v1"}
            }
        },
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with Service("up", tmp_path / "recipe.yaml", env=hub.env(tmp_path)) as up:
        words = " ".join(up.family()[1].cmdline())
        assert f"--revision {commit}" in words and f"--draft-revision {commit}" in words


@pytest.mark.slow
def test_a_gpu_recipe_reads_config_json_from_a_cached_checkpoint(hub, python, tmp_path):
    hub.commit("v1", files_of(tiny("llama")))
    python("resolve('a/b', 'v1')")
    hub.requests.clear()
    recipe = (
        "{version: 1, model: {name: a/b, revision: v1}, hardware: {device: mi355x}, roles: {unified: %s}}"
    )
    path = tmp_path / "recipe.yaml"
    path.write_text(recipe % "{}")
    planned = run("plan", path, env=hub.env(tmp_path))
    assert "The recipe fits" in planned.stdout, planned.stderr
    path.write_text(recipe % "{flags: {tp: 7}}")
    assert "does not divide" in run("render", path, env=hub.env(tmp_path)).stderr
    assert "--revision v1" in run("render", path, env=hub.env(tmp_path / "empty")).stdout
    assert hub.requests == []


def test_a_repository_of_another_format_is_refused_before_its_files_are_fetched(hub, python):
    def refusals(*names):
        lines = [
            f"for name in {names}:",
            "    try: resolve(*name, 'weights')",
            "    except ValueError as error: print(error)",
        ]
        return python(*lines, "resolve('a/b', 'lora', 'tokenizer')" * ("lora" in str(names))).splitlines()

    hub.commit("main", {"config.json": b"{}", "Q4_K_M/m.gguf": b"large"})
    hub.commit("bin", {"config.json": b"{}", "pytorch_model.bin": b"large"})
    hub.card = {"base_model": ["the/base"]}
    *in_gguf, in_bin = refusals(("a/b", None), ("a/b:Q4_K_M", None), ("a/b/m.gguf", None), ("a/b", "bin"))
    assert ["GGUF" in message and "the/base" in message for message in in_gguf] == [True] * 3
    assert ".bin files" in in_bin and not any("/resolve/" in path for path in hub.requests)
    hub.card = None
    hub.commit(
        "lora", {"adapter_config.json": b'{"base_model_name_or_path": "c/d"}', "tokenizer.json": b"{}"}
    )
    [message] = refusals(("a/b", "lora"))  # Its tokenizer may still be used.
    assert "Merge it into its base model, c/d," in message


def test_a_tokenizer_has_its_own_revision_and_needs_no_config(hub, python):
    model, tokenizer = hub.commit("main", FILES), hub.commit("v2", {"tokenizer.json": b"{}"})
    found = python(
        "from atomlike.config import *",
        "for own in {}, {'tokenizer': 'a/b'}, {'tokenizer': 'c/d', 'tokenizer_revision': 'v2'}:",
        "    print(locate_tokenizer(*pin_revisions(make_config(model='a/b', **own)).tokenizer_source).name)",
    )
    assert found.split() == [model, model, tokenizer]


def test_the_pooling_settings_and_the_encoder_are_fetched_but_no_other_subfolder(hub, python):
    wanted = FILES | dict.fromkeys(
        ["modules.json", "1_Pooling/config.json", "encoding/encoding_dsv4.py"], b"{}"
    )
    hub.commit(
        "main",
        wanted
        | dict.fromkeys(["onnx/config.json", "4bit/config.json", "1/a.json", "inference/model.py"], b"{}"),
    )
    assert names_in(python("print(locate('a/b', weights=True))")) == wanted.keys()
