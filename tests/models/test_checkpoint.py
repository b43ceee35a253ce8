import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.hub import INDEX
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.models.registry import read_spec
from atomlike.mono.admission import mono_refusals
from atomlike.ops.ops import Ops
from tests.models.harness import TOKENS, assert_close, config_of, edited, load, logprobs
from tests.support.checkpoints import oracle_logprobs, tiny
from tests.support.tiers import ZOO

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def opened(folder, **settings):
    return open_checkpoint(make_config(model=folder, **settings))


@pytest.fixture
def sharded(tmp_path):
    folder = edited(tiny("qwen2"), tmp_path / "sharded")
    tensors = load_file(tiny("qwen2") / "model.safetensors")
    assigned = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(assigned.values()):  # each file also has a wrong copy of the other's tensors
        save_file(
            {n: each if assigned[n] == file else each * 0 for n, each in tensors.items()}, folder / file
        )
    (folder / INDEX).write_text(json.dumps({"weight_map": assigned}))
    (folder / "model.safetensors").write_bytes(b"left over")
    return folder


def test_only_what_the_index_assigns_is_loaded(sharded):
    assert torch.equal(logprobs(sharded), logprobs(tiny("qwen2")))


def test_a_missing_shard_is_named(sharded):
    (sharded / "part-1.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"part-1\.safetensors is missing"):
        opened(sharded)


def test_a_tensor_that_its_shard_lacks_is_named(sharded):
    save_file({}, sharded / "part-1.safetensors")
    with pytest.raises(ConfigError, match=r"assigns model\..* to part-1\.safetensors"):
        opened(sharded)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-1],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: data.replace(b'{"', b"[[", 1),
        lambda data: data.replace(b"model.", b"\xffodel.", 1),
        lambda data: data.replace(b"[331,72]", b"[332,72]", 1),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    file = edited(tiny("llama"), tmp_path / "m") / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        opened(file.parent)


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt_oss"])
def test_every_missing_tensor_is_named(tmp_path, family):
    config = make_config(model=tiny(family))
    for index, name in enumerate(opened(config.model).tensors):
        if "layers.1" not in name:
            folder = edited(tiny(family), tmp_path / str(index), lambda tensors, name=name: tensors.pop(name))
            for ops in (None, Ops(torch.device("meta"), torch.float32, {})):
                with pytest.raises(ConfigError, match=name.removesuffix("_bias") + ".* is missing"):
                    load(folder, ops=ops)


def test_a_shape_that_the_config_does_not_imply_is_refused():
    with pytest.raises(ConfigError, match=r"down_proj.weight has shape \[72, 104\].*implies \[72, 96\]"):
        load(tiny("llama"), hf_overrides={"intermediate_size": 96})


def test_a_tensor_of_integers_is_refused(tmp_path):
    folder = edited(
        tiny("llama"), tmp_path / "m", lambda tensors: tensors.update({NORM: tensors[NORM].int()})
    )
    with pytest.raises(ConfigError, match=f"{NORM} is I32"):
        load(folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: None,
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING]}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    ],
)
def test_a_tied_head_is_held_once(tmp_path, caplog, change):
    decoder = load(edited(tiny("llama"), tmp_path / "m", change))
    assert decoder.lm_head is decoder.embed_tokens
    assert "lm_head" not in caplog.text


def test_a_tied_head_that_differs_is_used_with_a_warning(tmp_path, caplog):
    def differ(tensors):
        tensors[HEAD] = tensors[EMBEDDING].clone()
        tensors[HEAD][-1] += 1

    expected = oracle_logprobs(
        edited(tiny("llama"), tmp_path / "u", differ, tie_word_embeddings=False), TOKENS
    )
    folder = edited(tiny("llama"), tmp_path / "m", differ)
    assert_close(logprobs(folder), expected)
    assert "lm_head differs from the embedding" in caplog.text
    assert_close(logprobs(folder, tp=2, pp=2), expected)


@pytest.mark.parametrize("family", ZOO)
def test_no_file_stays_mapped(tmp_path, family):
    decoder = load(edited(tiny(family), tmp_path / "m"))
    assert decoder.layers
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_eos_ids_come_from_both_configs(tmp_path):
    folder = edited(tiny("llama"), tmp_path / "m")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 2, 9, 100000]}))
    assert opened(folder).eos_token_ids == (2, 7, 9)
    assert opened(tiny("kimi_k3")).eos_token_ids == (2,)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(ConfigError, match="eos_token_id"):
        opened(folder)


@pytest.mark.parametrize("named", ["<|im_end|>", {"__type": "AddedToken", "content": "<|im_end|>"}])
def test_the_tokenizer_gives_the_eos_id_that_the_configs_lack(tmp_path, named):
    folder = edited(tiny("llama"), tmp_path / "m", eos_token_id=...)
    (folder / "generation_config.json").unlink(missing_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
    assert opened(folder).eos_token_ids == (2,)
    (folder / "tokenizer.json").unlink()
    assert opened(folder).eos_token_ids == ()


def test_weights_have_the_checkpoints_type_unless_told(tmp_path):
    assert load(tiny("llama")).lm_head.data.dtype == torch.bfloat16
    assert load(tiny("llama"), dtype="float16").lm_head.data.dtype == torch.float16
    assert opened(edited(tiny("llama", dtype="float32"), tmp_path / "m", dtype=...)).dtype == "float32"


def test_the_fingerprint_does_not_depend_on_files_or_on_the_parallel_layout(sharded):
    assert opened(sharded, tensor_parallel_size=2).fingerprint == opened(tiny("qwen2")).fingerprint


@pytest.mark.parametrize("family", ZOO)
def test_dummy_weights_need_no_files_and_are_well_scaled(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family)))
    alone = logprobs(tmp_path, load_dummy=True)
    assert 0.5 < alone.std(-1).mean() < 2
    assert len(set(alone.argmax(-1).tolist())) > 10
    assert_close(logprobs(tmp_path, load_dummy=True, tp=2, pp=2), alone)


@pytest.mark.parametrize(
    ("device", "role", "connector", "dcp", "reason"),
    [
        ("cpu", "kv_producer", "shm", 1, None),
        ("cuda", "kv_consumer", "mooncake", 1, None),
        ("cuda", "kv_producer", "mooncake", 1, "not mooncake kv_producer"),
        ("cuda", "kv_consumer", "shm", 1, "not shm kv_consumer"),
        ("cpu", "kv_consumer", "mooncake", 2, "DCP"),
    ],
)
def test_mono_admits_connectors_by_device(device, role, connector, dcp, reason):
    transfer = {"kv_role": role, "kv_connector": connector}
    config = make_config(
        model="m", kv_transfer_config=transfer, tensor_parallel_size=2, decode_context_parallel_size=dcp
    )
    mono = read_spec(config_of("kimi_k3")).mono
    reasons = [why for refused, why in mono_refusals(mono, config, device, "bfloat16") if refused]
    assert [reason in why for why in reasons] == ([True] if reason else [])
