"""Whole models in 4 bits. The oracle is the same model with those values in float32."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.frontend.staged_tensors import stage_tensors
from atomlike.models.loader.checkpoint import open_checkpoint, read_config
from atomlike.models.loader.footprint import footprint
from atomlike.models.shard import Shard
from atomlike.ops.formats import FP8, INT4, NVFP4
from atomlike.ops.weights import Weight
from tests.models.harness import ThreadGroup, assert_close, edited, load, logprobs
from tests.support.checkpoints import tiny
from tests.support.four_bit import AWQ, MODELOPT, SCHEMES, quantized
from tests.worker.test_control import Rank

SIZES = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 96}
MLA = {"q_lora_rank": 48, "kv_lora_rank": 64, "v_head_dim": 16, "n_routed_experts": 6, "topk_group": 3}
ACT_ORDER = SCHEMES["gptq_v2 act-order"]


def small(family):
    return tiny(family, **SIZES, **(MLA if family == "deepseek_v3" else {}))


def matrices(decoder, part="model.layers.1"):
    return [each for each in decoder.weights[part] if isinstance(each, Weight)]


@pytest.mark.parametrize(
    ("family", "name", "layout"),
    [
        ("qwen2", "awq", {"tp": 4}),
        ("qwen3_next", "awq", {"tp": 2, "ep": True}),
        ("qwen2", "gptq", {"tp": 2, "pp": 2}),
        ("qwen2", "gptq asymmetric", {"tp": 2}),
        ("deepseek_v3", "gptq_v2 act-order", {"tp": 2}),
        ("deepseek_v3", "compressed", {"tp": 2, "ep": True}),
        ("qwen3_moe", "compressed act-order", {"tp": 2}),
        ("qwen3_moe", "compressed nvfp4", {"tp": 4}),
        ("deepseek_v3", "modelopt", {"tp": 2}),
    ],
)
def test_a_checkpoint_stays_in_4_bits_and_gives_its_values_logprobs(tmp_path, family, name, layout):
    packed, plain = quantized(small(family), tmp_path, SCHEMES[name])
    expected = logprobs(plain, backend="cpu")
    assert_close(logprobs(packed, backend="cpu"), expected)
    assert_close(logprobs(packed, backend="cpu", **layout), expected)
    unquantized = [each for each in matrices(load(packed)) if each.format not in (INT4, NVFP4)]
    # What is left is the router, and the key half of kv_b_proj or the shared expert's gate.
    assert len(unquantized) == {"qwen2": 0, "qwen3_moe": 1}.get(family, 2)


@pytest.mark.parametrize("name", SCHEMES)
def test_dummy_weights_and_the_footprint_have_the_checkpoints_formats(tmp_path, name):
    packed, _ = quantized(small("qwen3_moe"), tmp_path, SCHEMES[name])
    shard, config = Shard(ThreadGroup.of(2)[1]), make_config(model=packed, tensor_parallel_size=2)
    real, dummy = load(packed, shard), load(packed, shard, load_dummy=True)
    assert dummy.weight_formats == real.weight_formats
    # The footprint holds routers in the model's type, and this float32 back end widens them.
    routers = 2 * 6 * SIZES["hidden_size"] * 2
    assert (
        footprint(read_config(config), config, "bfloat16", tp_rank=1).weight_bytes
        == real.weight_bytes - routers
    )
    assert all(0.5 < each.dense().std() * each.k**0.5 < 2 for each in matrices(dummy))


def test_projections_whose_orders_differ_are_not_merged(tmp_path, caplog):
    def order_seed(name):
        return int("v_proj" in name or "layers.1.mlp.experts.4.up_proj" in name)

    packed, plain = quantized(small("qwen3_moe"), tmp_path, ACT_ORDER, order_seed=order_seed)
    assert_close(logprobs(packed, backend="cpu"), logprobs(plain, backend="cpu"))
    assert "dequantizing gate and up in model.layers.1.mlp.experts" in caplog.text
    first, second = load(packed).layers
    assert [sizes for _, sizes in first.mixer.qkv_proj.matmuls] == [(96, 48), (48,)]
    assert first.feed_forward.gate_up_proj.weight.format is INT4
    assert second.feed_forward.down_proj.weight.format is INT4


def test_modelopts_own_file_names_the_format_and_leaves_the_fingerprint_alone(tmp_path):
    packed, _ = quantized(small("qwen2"), tmp_path, MODELOPT)
    folder = edited(packed, tmp_path / "own file", quantization_config=...)
    before = open_checkpoint(make_config(model=folder)).fingerprint

    def formats(**settings):
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
        return [each.format for each in matrices(load(folder, load_dummy=True)) if each.scale is not None]

    assert formats(quant_algo="NVFP4", exclude_modules=["model.layers.1.self_attn*"]) == [NVFP4] * 2
    assert formats(quant_algo="FP8") == [FP8] * 4
    assert formats(quant_algo=None, kv_cache_quant_algo="FP8") == []
    layers = {"self_attn.o_proj": {"quant_algo": "FP8"}, "mlp.down_proj": {"quant_algo": "NVFP4"}}
    layers = {f"model.layers.1.{name}": scheme for name, scheme in layers.items()}
    assert formats(quant_algo="MIXED_PRECISION", quantized_layers=layers) == [FP8, NVFP4]
    assert open_checkpoint(make_config(model=folder)).fingerprint == before
    with pytest.raises(ConfigError, match=r'hf_quant_config.json: quantization.quant_algo is "W4A8_AWQ"'):
        formats(quant_algo="W4A8_AWQ")


@pytest.mark.parametrize("name", ["awq", "gptq_v2 act-order", "compressed nvfp4"])
def test_an_update_gives_a_fresh_runners_bits(tmp_path, name):
    old, _ = quantized(small("qwen3_moe"), tmp_path / "old", SCHEMES[name])
    new, _ = quantized(small("qwen3_moe"), tmp_path / "new", SCHEMES[name], seed=1, order_seed=lambda _: 1)
    rank, expected = Rank(old), Rank(new).outputs()
    before = rank.outputs()
    assert rank.load(new).error is None and rank.outputs() == expected != before
    tensors = load_file(old / "model.safetensors").items()
    assert rank.run(stage_tensors(tensors, tmp_path / "staged")).error is None and rank.outputs() == before


def test_a_damaged_update_is_refused_before_anything_is_written(tmp_path):
    folder, _ = quantized(small("qwen2"), tmp_path, AWQ)
    rank, name = Rank(folder), "model.layers.1.mlp.down_proj.scales"
    before, tensors = rank.outputs(), load_file(folder / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    shutil.rmtree(folder)  # So the old weights cannot be read again.
    for scales, cause in (
        (tensors[name] * torch.inf, f"{name} gives a scale that is not finite"),
        (
            tensors[name].float(),
            "the update has a [96, 160] matrix of int4 in groups of 32, with float32 scales",
        ),
    ):
        state = rank.run(stage_tensors((tensors | {name: scales}).items(), tmp_path / "staged"))
        assert cause in state.error and state.lost_weights is None
    assert rank.outputs() == before


def test_ranks_get_equal_shares_of_large_groups():
    overrides = {"intermediate_size": 768, "quantization_config": AWQ | {"group_size": 128}}
    folder, settings = small("qwen2"), {"load_dummy": True, "hf_overrides": overrides}
    downs = [matrices(load(folder, Shard(group), **settings))[-1] for group in ThreadGroup.of(4)]
    assert [(each.format, each.k) for each in downs] == [(INT4, 192)] * 4
    assert_close(logprobs(folder, backend="cpu", tp=4, **settings), logprobs(folder, **settings))
