"""Each test writes a quantized checkpoint, and gives the oracle the same values unquantized."""

import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from atomlike.errors import ConfigError
from atomlike.models.registry import read_spec
from atomlike.ops import formats
from atomlike.ops.ops import Ops
from atomlike.ops.weights import quantize
from tests.models.harness import TOKENS, assert_close, config_of, edited, load, logprobs
from tests.support.checkpoints import oracle_logprobs, tiny

FP8 = torch.float8_e4m3fn
WIDE = {"hidden_size": 160, "intermediate_size": 288}  # more than one block, and a ragged last one
CHANGES = {"phi3": {"rope_parameters": {"rope_type": "default"}}}  # LongRoPE's lists fit one head size
MX_SIZES = {"hidden_size": 96, "intermediate_size": 96, "moe_intermediate_size": 96}
PROJECTION = r".*(_proj|_mqa|_qkvz|\.w[123])\.weight"


def compressed_tensors(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def quark(**weight):
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


BLOCKS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
CHANNELS = compressed_tensors("float-quantized", strategy="channel")
PACKED = compressed_tensors("mxfp4-pack-quantized", num_bits=4, group_size=32, strategy="group")
QUARK_MX = quark(dtype="fp4", qscheme="per_group", group_size=32, scale_format="e8m0")


def fp8(values, rows, columns):
    """Returns FP8 codes, their scales and the dequantized values."""
    n, k = values.shape
    rows, columns = rows or n, columns or k
    scale = F.max_pool2d(values.float().abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    spread = torch.kron(scale, torch.ones(rows, columns))[:n, :k]
    codes = (values / spread).to(FP8)
    return codes, scale, codes.float() * spread


def mxfp4(shape):
    """Returns random codes and scales, and their values as `transformers` dequantizes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    *stack, n, k = shape
    blocks = torch.randint(256, (*(stack or [1]), n, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    dequantized = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    return blocks.view(*shape[:-1], -1), scales.view(*shape[:-1], -1), dequantized.reshape(shape)


def check(tmp_path, folder, scheme, pattern, encode, layouts=({}, {"tp": 2}, {"tp": 4})):
    """`encode(name, values)` returns the tensors to store, and their dequantized values."""
    torch.manual_seed(0)
    dequantized = {}

    def store(tensors):
        for name in [name for name in tensors if re.fullmatch(pattern, name)]:
            stored, dequantized[name] = encode(name, tensors.pop(name))
            tensors.update(stored)

    quantized = edited(folder, tmp_path / "quantized", store, quantization_config=scheme)
    assert dequantized
    expected = oracle_logprobs(
        edited(folder, tmp_path / "plain", lambda tensors: tensors.update(dequantized)), TOKENS
    )
    for layout in layouts:
        assert_close(logprobs(quantized, **layout), expected)
    assert_close(logprobs(quantized, backend="cpu"), expected)
    assert (
        load(quantized, ops=Ops(torch.device("meta"), torch.float32, {})).weight_bytes
        == load(quantized).weight_bytes
    )
    assert load(quantized).weight_bytes < load(folder).weight_bytes - 0.7 * sum(
        map(torch.numel, dequantized.values())
    )
    return quantized


@pytest.mark.parametrize(
    ("family", "scheme", "rows", "columns", "suffix", "shape"),
    [
        ("qwen2", {"quant_method": "fp8"}, 0, 0, "_scale", ()),
        ("qwen2", compressed_tensors("float-quantized", strategy="tensor"), 0, 0, "_scale", (1,)),
        ("qwen2", CHANNELS, 1, 0, "_scale", None),
        ("qwen2", {"quant_method": "fbgemm_fp8"}, 1, 0, "_scale", None),
        ("qwen2", quark(dtype="fp8_e4m3", qscheme="per_channel"), 1, 0, "_scale", (-1,)),
        ("qwen2", BLOCKS, 128, 128, "_scale_inv", None),
        (
            "qwen2",
            compressed_tensors("float-quantized", strategy="block", block_structure=[32, 64]),
            32,
            64,
            "_scale",
            None,
        ),
        ("mixtral", {"quant_method": "fp8"}, 0, 0, "_scale", ()),
        ("mixtral", BLOCKS, 128, 128, "_scale_inv", None),
        ("phi3", BLOCKS, 128, 128, "_scale_inv", None),  # q, k and v part within a block
        ("deepseek_v3", BLOCKS, 128, 128, "_scale_inv", None),
        ("deepseek_v3", CHANNELS, 1, 0, "_scale", None),
        ("qwen3_next", BLOCKS, 128, 128, "_scale_inv", None),  # in_proj_ba stays in 16 bits
    ],
)
def test_fp8_checkpoints(tmp_path, family, scheme, rows, columns, suffix, shape):
    def encode(name, values):
        codes, scale, dequantized = fp8(values, rows, columns)
        return {name: codes, name + suffix: scale if shape is None else scale.view(shape)}, dequantized

    check(tmp_path, tiny(family, **WIDE | CHANGES.get(family, {})), scheme, PROJECTION, encode)


def test_minimaxs_mxfp8_checkpoint(tmp_path):
    def encode(name, values):
        scale = fp8(values, 1, 32)[1].log2().ceil()
        spread = scale.exp2().repeat_interleave(32, dim=1)
        codes = (values / spread).to(FP8)
        return {name: codes, f"{name}_scale_inv": (scale + 127).to(torch.uint8)}, codes.float() * spread

    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "dense_intermediate_size"), 96)
    folder = tiny("minimax_m3_vl", **sizes, shared_intermediate_size=64)
    scheme = {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]}
    check(tmp_path, folder, scheme, f"language_model{PROJECTION}", encode, layouts=({"tp": 2},))


def test_fp8_blocks_that_span_a_heads_keys_and_values(tmp_path):
    """Xiaomi quantized the fused projections of each of four ranks, which hold one head of a full layer."""
    folder, parts = tiny("mimo_v2_flash"), {}
    names = [f"model.layers.0.self_attn.{each}_proj.weight" for each in "kv"]
    stored = load_file(folder / "model.safetensors")
    heads = torch.cat([stored[name].unflatten(0, (2, -1)) for name in names], dim=1)  # [2, 24 + 16, 72]
    codes, scales, values = map(torch.stack, zip(*(fp8(head, 16, 32) for head in heads), strict=True))
    for name, rows, blocks in zip(names, (slice(24), slice(24, 40)), (slice(2), slice(2, 3)), strict=True):
        tensors = {name: codes[:, rows].flatten(0, 1), f"{name}_scale_inv": scales[:, blocks].flatten(0, 1)}
        parts[name] = tensors, values[:, rows].flatten(0, 1)
    scheme = BLOCKS | {"weight_block_size": [16, 32]}
    check(tmp_path, folder, scheme, "|".join(names), lambda name, _: parts[name])


@pytest.mark.parametrize("per_channel", [False, True])
def test_fp8_stacks_of_experts(tmp_path, per_channel):
    def encode(name, values):
        codes, scale, dequantized = fp8(values.flatten(0, 1), int(per_channel), 0)
        scale = scale.view(*values.shape[:2], 1) if per_channel else scale
        return {name: codes.view(values.shape), f"{name}_scale": scale}, dequantized.view(values.shape)

    check(tmp_path, tiny("granitemoe", **WIDE), CHANNELS, r".*put_linear\.weight", encode)


@pytest.mark.parametrize(
    ("family", "scheme", "suffix", "pattern"),
    [
        ("kimi_k3", PACKED, "_packed", r".*\.w[123]\.weight"),
        ("qwen3_moe", PACKED, "_packed", PROJECTION),
        ("qwen3_moe", QUARK_MX, "", PROJECTION),
    ],
)
def test_mxfp4_checkpoints(tmp_path, family, scheme, suffix, pattern):
    def encode(name, values):
        codes, scales, dequantized = mxfp4(values.shape)
        return {name + suffix: codes, name + "_scale": scales}, dequantized

    folder = tiny(family, **MX_SIZES, routed_expert_hidden_size=64)
    check(tmp_path, folder, scheme, pattern, encode, ({}, {"tp": 2}, {"tp": 4}, {"tp": 2, "ep": True}))


@pytest.mark.parametrize("layout", ["openai", "quark", "quark by expert"])
def test_gpt_oss_mxfp4(tmp_path, layout):
    def encode(name, values):
        if name.endswith("_bias"):
            each = {f".{e}.".join(name[:-5].rsplit(".", 1)) + ".bias": bias for e, bias in enumerate(values)}
            return {"openai": {name: values}, "quark": {f"{name[:-5]}.bias": values}}.get(
                layout, each
            ), values
        codes, scales, dequantized = mxfp4(values.mT.shape)
        if layout == "openai":
            return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}, dequantized.mT
        if layout == "quark":
            return {f"{name}.weight": codes, f"{name}.weight_scale": scales}, dequantized.mT
        names = [f".{expert}.".join(name.rsplit(".", 1)) for expert in range(len(codes))]
        stored = {f"{each}.weight": part for each, part in zip(names, codes, strict=True)}
        return stored | {
            f"{each}.weight_scale": part for each, part in zip(names, scales, strict=True)
        }, dequantized.mT

    scheme = {"quant_method": "mxfp4"} if layout == "openai" else QUARK_MX
    check(tmp_path, tiny("gpt_oss", **MX_SIZES), scheme, r".*experts\..*", encode)


@pytest.mark.parametrize(
    ("scale", "message"), [(None, r"no .*q_proj\.weight_scale"), (torch.ones(3, 5), r"has shape \[3, 5\]")]
)
def test_a_missing_or_misshapen_scale_is_named(tmp_path, scale, message):
    def store(tensors):
        name = "model.layers.1.self_attn.q_proj.weight"
        tensors[name] = tensors[name].to(FP8)
        if scale is not None:
            tensors[f"{name}_scale_inv"] = scale

    with pytest.raises(ConfigError, match=message):
        load(edited(tiny("llama"), tmp_path / "m", store, quantization_config=BLOCKS))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "hqq", "bits": 4}, 'quant_method is "hqq"; supported: "fp8".*"quark"'),
        ({"bits": 4}, "quant_method is missing"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt is "e5m2"'),
        (compressed_tensors("marlin-24", type="int", num_bits=4), 'format is "marlin-24"'),
        (compressed_tensors("nvfp4-pack-quantized", num_bits=4, group_size=32), "group_size is 32"),
        (compressed_tensors("naive-quantized", type="int"), 'weights.type is "int"'),
        (quark(dtype="int4"), 'weight.dtype is "int4"'),
        (quark(dtype="fp4", group_size=16), "group_size is 16"),
    ],
)
def test_an_unknown_quantization_is_refused_by_name(scheme, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(config_of("llama", quantization_config=scheme))


@pytest.mark.parametrize(("method", "format"), [("int8", formats.INT8), ("fp8", formats.FP8)])
@pytest.mark.parametrize("family", ["llama", "granitemoe", "kimi_k3"])
def test_quantizing_at_load_rounds_the_same_in_every_layout(tmp_path, family, method, format):
    spared = "router|gate\\.|kv_b_proj|conv1d|_res_|vision" + ("|embed" if family == "kimi_k3" else "")

    def round_matrices(tensors):
        for name, values in tensors.items():
            if values.dim() > 1 and not re.search(spared, name):
                tensors[name] = quantize(values, format, values.shape[-1]).dense()

    folder = tiny(family, **WIDE)
    alone = logprobs(folder, quantization=method)
    assert_close(alone, oracle_logprobs(edited(folder, tmp_path / "rounded", round_matrices), TOKENS))
    assert_close(logprobs(folder, quantization=method, tp=4), alone)
    assert torch.equal(logprobs(folder, quantization=method, pp=2), alone)
    decoder = load(folder, quantization=method)
    assert decoder.lm_head.format is format
    assert decoder.weight_bytes < 0.7 * load(folder).weight_bytes
