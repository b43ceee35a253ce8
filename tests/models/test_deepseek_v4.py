"""What the zoo's DeepSeek-V4 does not show: the real ratios, the published formats, and what is refused."""

import json

import pytest
import torch

from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.models.registry import read_spec
from atomlike.models.shard import check_layout
from tests.models.harness import (
    BLOCK,
    TOKENS,
    assert_close,
    config_of,
    edited,
    ints,
    load,
    logprobs,
    make_batch,
    make_caches,
    make_ops,
    run,
)
from tests.support.checkpoints import CONFIGS, oracle_logprobs, tiny

V4 = "deepseek_v4"
FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 16]}
IN_BLOCKS = {
    "hidden_size": 64,
    "head_dim": 32,
    "q_lora_rank": 32,
    "o_lora_rank": 16,
    "intermediate_size": 64,
}


def test_deepseeks_keys_and_ratios_match_the_oracle_over_several_groups(tmp_path):
    of_transformers = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters")
    published = {key: CONFIGS[V4][key] for key in ("rope_scaling", "num_hash_layers")}
    published |= {"compress_ratios": [0, 4, 128, 0], "sliding_window": 128, "index_topk": 20}
    published |= dict.fromkeys((*of_transformers, "partial_rotary_factor"), ...)
    folder = edited(tiny(V4, compress_rate_hca=128), tmp_path / "m", **published)
    tokens, ops = (
        torch.randint(300, (386,), generator=torch.Generator().manual_seed(0)).tolist(),
        make_ops("cpu"),
    )
    ours = run(ops, [load(folder, ops=ops)], tokens, (127, 1, 2, 252, 1, 1, 2))
    assert_close(ours, oracle_logprobs(folder, tokens))


def quantize(tensors, experts, unquantized):
    """Replaces matrices as DeepSeek's files have them. Returns the values that `transformers` reads."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    generator, values = torch.Generator().manual_seed(0), {}
    for name, weight in list(tensors.items()):
        if (
            weight.dim() != 2
            or ".w" not in name.removesuffix(".weight")
            or any(x in name for x in unquantized)
        ):
            continue
        n, k = weight.shape
        if ".experts." in name and experts == "fp4":
            codes = torch.randint(-128, 128, (n, k // 2), generator=generator, dtype=torch.int8)
            scale = torch.randint(121, 124, (n, k // 32), generator=generator, dtype=torch.uint8)
        else:
            codes = (weight.float() * 64).to(torch.float8_e4m3fn)
            scale = torch.randint(120, 123, (n // 16, k // 16), generator=generator, dtype=torch.uint8)
        tensors[name], tensors[name.replace(".weight", ".scale")] = codes, scale.view(torch.float8_e8m0fnu)
        values[name] = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    return values


@pytest.mark.parametrize("experts", ["fp4", "fp8"])
def test_quantized_files_match_the_oracle_on_their_values(tmp_path, experts):
    """The copy with FP8 experts is like SGLang's, whose index lists a scale for a wo_a that has none."""
    plain, values = tiny(V4, **IN_BLOCKS), {}
    unquantized = ["compressor", "weights_proj", *(["wo_a"] if experts == "fp8" else [])]
    stated = {"quantization_config": FP8_BLOCKS, "expert_dtype": "fp4" if experts == "fp4" else ...}
    names = {"layers.0.attn.wo_a.scale"}

    def edit(tensors):
        values.update(quantize(tensors, experts, unquantized))
        names.update(tensors)

    folder = edited(plain, tmp_path / "quantized", edit, **stated)
    index = {"weight_map": dict.fromkeys(names, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    expected = oracle_logprobs(edited(plain, tmp_path / "plain", lambda each: each.update(values)), TOKENS)
    assert_close(logprobs(folder), expected)
    assert_close(logprobs(folder, backend="cpu", tp=4, ep=True), expected)
    for decoder in load(folder), load(folder, load_dummy=True):
        moe = decoder.layers[0].feed_forward
        assert moe.down_proj.weight.format.name == {"fp4": "mxfp4", "fp8": "fp8"}[experts]
        assert moe.shared_experts.down_proj.weight.format.name == "fp8"


def test_the_files_that_transformers_saves_give_the_same_bits(tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny(V4))
    model.save_pretrained(tmp_path / "original")
    model.save_pretrained(tmp_path / "own", save_original_format=False)
    for name in "original", "own":
        assert torch.equal(logprobs(tmp_path / name), logprobs(tiny(V4)))


def test_a_last_layer_that_routes_by_token_id_gives_the_wanted_rows():
    folder, ops = tiny(V4, num_hash_layers=3), make_ops()
    decoder = load(folder)
    parts = decoder.cache_parts(BLOCK, "float32")
    batch = make_batch(parts, TOKENS, 0, 9, 0, logits_indices=ints([2, 8]))
    logits = decoder.logits(ops, *decoder.forward(ops, batch, make_caches(parts, TOKENS)))
    assert_close(logits.log_softmax(-1), oracle_logprobs(folder, TOKENS[:9])[[2, 8]])


def test_an_expert_that_a_table_repeats_counts_each_time_and_runs_once(tmp_path):
    def prune(tensors):
        generator = torch.Generator().manual_seed(0)
        tensors["layers.0.ffn.gate.tid2eid"].random_(3, generator=generator).mul_(2).add_(1)

    folder = edited(tiny(V4, num_experts_per_tok=5), tmp_path / "m", prune)
    assert_close(logprobs(folder, backend="cpu"), oracle_logprobs(folder, TOKENS))
    experts, _ = load(folder).layers[0].feed_forward.expert_table.chunk(2, 1)
    assert experts.sort().values.diff().all()


@pytest.mark.parametrize("row", [[0, 6], [-1, 2]])
def test_a_table_with_an_unknown_expert_is_refused(tmp_path, row):
    def damage(tensors):
        tensors["layers.0.ffn.gate.tid2eid"][77] = torch.tensor(row)

    with pytest.raises(ConfigError, match="tid2eid must hold numbers from 0 to 5"):
        load(edited(tiny(V4), tmp_path / "m", damage))


@pytest.mark.parametrize(("hidden_size", "scale"), [(4096, 1.5), (7168, 2.5)])
def test_a_copy_without_routed_scaling_factor_takes_that_of_flash_or_pro(hidden_size, scale):
    spec = read_spec(config_of(V4, hidden_size=hidden_size, routed_scaling_factor=None))
    assert spec.layers[0].feed_forward.routed_scaling_factor == scale


@pytest.mark.parametrize(
    "changes",
    [
        {"compress_ratios": [0, 4, 16], "layer_types": None},
        {"compress_ratios": [0, 4], "layer_types": None},
        {"o_groups": 3},
        {"scoring_func": "softmax"},  # `transformers` would renormalize it, and DeepSeek's code would not
        {"index_head_dim": 4},
        {"use_index_cache": True},
        {"n_shared_experts": 2},
        {"expert_dtype": "int4", "quantization_config": FP8_BLOCKS},
    ],
)
def test_a_key_that_asks_for_other_math_is_refused_by_name(changes):
    with pytest.raises(ConfigError, match=f"{next(iter(changes))} is"):
        read_spec(config_of(V4, **changes))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tensor_parallel_size": 6}, r"4 groups of heads; sizes that would work: \[1, 2, 4, 12\]"),
        ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "needs an MLA cache"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(layout, message):
    spec = read_spec(config_of(V4, num_attention_heads=12, o_groups=4))
    with pytest.raises(ConfigError, match=message):
        check_layout(spec, make_config(model=tiny(V4), **layout))
