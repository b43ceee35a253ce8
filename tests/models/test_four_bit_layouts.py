"""One matrix in each 4-bit layout, held to what the layout's own library makes of the same tensors."""

import importlib.util
import json
import os

import pytest
import torch
from safetensors.torch import save_file

from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields
from atomlike.models.loader.safetensors_index import list_tensors
from atomlike.models.loader.weight_sources import SafetensorsWeights
from atomlike.models.quantization import read_quantization
from tests.support.four_bit import AWQ, GPTQ, MODELOPT, SCHEMES, compressed, encode

N, K = 16, 32


def opened(folder, config, tensors, n=N, k=K, meta=False):
    save_file({f"m.{end}": each.contiguous() for end, each in tensors.items()}, folder / "model.safetensors")
    quantization = read_quantization(ConfigFields({"quantization_config": config}))
    return SafetensorsWeights(list_tensors(folder), quantization, meta).matrix("m", (n, k))


def whole(matrix):
    return matrix.read(slice(None), slice(0, matrix.weight.k), torch.float32)


def noise(*shape):
    """int32 words that depend on no random number generator."""
    count = torch.Size(shape).numel()
    return ((torch.arange(count) + 3) ** 2 * 2654435761).int().view(shape)


SCALES = (noise(2, N) % 3 + 1).half()
G_IDX = (torch.arange(K) * 7 % K // 16).int()
GPTQ_TENSORS = {"qweight": noise(K // 8, N), "qzeros": noise(2, N // 8), "scales": SCALES, "g_idx": G_IDX}
ACT_ORDER = GPTQ | {"group_size": 16, "sym": False, "desc_act": True}
PINNED_INPUTS = {
    "AutoAWQ": (AWQ | {"group_size": 16}, {"qweight": noise(K, 2), "qzeros": noise(2, 2), "scales": SCALES}),
    "AutoGPTQ": (GPTQ | {"group_size": 16, "sym": False}, GPTQ_TENSORS | {"g_idx": G_IDX.sort().values}),
    "GPTQModel": (ACT_ORDER | {"meta": {"quantizer": ["gptqmodel:7.3.4"]}}, GPTQ_TENSORS),
    "GPTQModel v2": (ACT_ORDER | {"checkpoint_format": "gptq_v2"}, GPTQ_TENSORS),
    "compressed-tensors": (
        compressed(group_size=16, symmetric=False, actorder="group"),
        {
            "weight_packed": noise(N, K // 8),
            "weight_zero_point": noise(N // 8, 2),
            "weight_scale": SCALES.T,
            "weight_g_idx": G_IDX,
            "weight_shape": torch.tensor([N, K]),
        },
    ),
    "ModelOpt": (
        MODELOPT,
        {
            "weight": noise(N, K // 8).view(torch.uint8),
            "weight_scale": SCALES.T.to(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(2.0),
        },
    ),
}
# Each matrix times the squares of 1 to K, as the library gave it. docs/quantization.md has the versions.
PINNED = {
    "AutoAWQ": [
        -49984, -15692, 36280, -8751, 89152, 77418, -167626, 8078,
        -50784, -161106, -65576, -37501, -128777, -139816, 126657, 53158,
    ],
    "AutoGPTQ": [
        -39185, 25428, 36993, -248085, -70564, 1980, 141973, -18088,
        121682, -213423, -65736, 199304, -155613, -150730, 187017, 18622,
    ],
    "GPTQModel": [
        -39185, 29236, 13942, -133845, -17252, 32265, 150761, -36630,
        137361, -76530, -99698, 83040, -134223, -117187, 141321, -77426,
    ],
    "GPTQModel v2": [
        -27745, 40676, 30686, -99525, 5628, -35023, 20657, 1330,
        166377, -47514, -77650, 106752, -106039, -89003, -118887, -42274,
    ],
    "compressed-tensors": [
        47683, 73195, -23713, -45246, 11424, -37788, -18795, -74493,
        30999, -130325, 41543, 17972, -135789, -15173, -12330, 36092,
    ],
    "ModelOpt": [
        -10290, -22181, 15061, 38349, -11350, 60052, 38812, -3403,
        50437, 83322, -8785, 60239, 2924, -50759, -49215, 36186,
    ],
}  # fmt: skip


@pytest.mark.parametrize("library", PINNED_INPUTS)
def test_the_values_are_those_that_the_library_gave(tmp_path, library):
    values = whole(opened(tmp_path, *PINNED_INPUTS[library])).dense()
    assert (values @ torch.arange(1.0, K + 1) ** 2).tolist() == PINNED[library]


@pytest.mark.parametrize(
    "config",
    [
        compressed(),
        compressed(symmetric=False),
        compressed(symmetric=False, strategy="channel", group_size=None),
        SCHEMES["compressed nvfp4"],
    ],
)
def test_what_compressed_tensors_packs_has_the_values_that_it_unpacks(tmp_path, config):
    if importlib.util.find_spec("compressed_tensors") is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "compressed-tensors is not installed"
        )
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    torch.manual_seed(0)
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    n, k = 20, 96
    shape = (n, k // (scheme.weights.group_size or k))
    # These scales are short, so that the library's products in bfloat16 are exact.
    state = {"weight": torch.randn(n, k), "weight_scale": torch.randint(1, 4, shape) / 8}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
    if scheme.weights.type == "float":
        state["weight_global_scale"] = torch.tensor([0.5])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    stored = compressor.compress(state, scheme)
    expected = compressor.decompress(stored, scheme)["weight"].float()
    assert torch.equal(whole(opened(tmp_path, config, stored, n, k)).dense(), expected)


@pytest.mark.parametrize("name", SCHEMES)
def test_any_part_has_the_values_of_the_whole(tmp_path, name):
    torch.manual_seed(0)
    stored, values = encode(SCHEMES[name], 44, 112)
    matrix = opened(tmp_path, SCHEMES[name], stored, 44, 112)
    torch.testing.assert_close(everything := whole(matrix).dense(), values, rtol=1e-6, atol=0)
    for rows in (slice(3, 29), slice(1, None, 2), torch.tensor([43, 2, 3, 17])):
        for start, stop in ((0, 32), (48, 112), (8, 30), (18, 66), (5, 37)):
            part = matrix.read(rows, slice(start, stop), torch.float32)
            assert torch.equal(part.dense(), everything[rows, start:stop])
            assert part.format.bits == 4 or start % 16


def test_what_says_nothing_is_dropped_unless_the_config_lets_it_differ_between_modules(tmp_path):
    stored, _ = encode(GPTQ, N, 64)
    kept = {
        tuple(whole(opened(tmp_path, GPTQ | change, stored, k=64)).named_tensors): change
        for change in ({}, {"sym": False}, {"desc_act": True}, {"desc_act": True, "static_groups": True})
    }
    assert kept == {
        ("data", "scale"): {"desc_act": True, "static_groups": True},
        ("data", "scale", "zeros"): {"sym": False},
        ("data", "scale", "g_idx"): {"desc_act": True},
    }


def test_gptq_takes_overrides_for_some_modules(tmp_path):
    stored, values = encode(GPTQ | {"group_size": 16}, N, K)
    config = GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:(m|other)$": {"group_size": 16}}}
    assert torch.equal(whole(opened(tmp_path, config, stored)).dense(), values)


def spoiled(value):
    def change(tensor):
        changed = tensor.double().contiguous()
        changed.view(-1)[-1] = value
        return changed.to(tensor.dtype)

    return change


@pytest.mark.parametrize("name", SCHEMES)
def test_each_tensor_that_is_missing_or_damaged_is_named(tmp_path, name):
    config = SCHEMES[name]
    stored, _ = encode(config, N, 64)
    optional = {"weight_shape"} | (set() if "act-order" in name else {"g_idx"})
    for end, tensor in stored.items():
        if end.startswith("input_"):
            continue
        other_type = tensor.float().int() if tensor.is_floating_point() else tensor.half()
        damaged = [torch.cat((tensor.flatten(), tensor.flatten())), other_type]
        damaged += [tensor.T] if tensor.dim() == 2 and len({1, *tensor.shape}) == 3 else []
        damaged += [spoiled(torch.nan)(tensor)] if tensor.is_floating_point() else []
        damaged += [spoiled(-1)(tensor), spoiled(2)(tensor)] if "g_idx" in end or "shape" in end else []
        damaged += [spoiled(0)(tensor)] if "global" in end else []
        cases = [stored | {end: each} for each in damaged]
        cases += [] if end in optional else [{key: stored[key] for key in stored.keys() - {end}}]
        for tensors in cases:
            for meta in (False, True):
                with pytest.raises(ConfigError, match=rf"m\.{end}\b"):
                    whole(opened(tmp_path, config, tensors, k=64, meta=meta))


@pytest.mark.parametrize(
    ("written", "stated", "extra", "message"),
    [
        (AWQ, GPTQ, {}, r"m\.qweight has shape"),
        (AWQ, None, {}, r"m\.qweight holds packed integers, but config.json names no .*--hf-overrides"),
        (AWQ, AWQ | {"group_size": 16}, {}, r"m\.qzeros has shape"),
        (compressed(), AWQ, {}, r"has m\.weight_packed, but config.json implies m\.qweight"),
        (GPTQ, GPTQ, {"B": torch.ones(1)}, r"m\.B has Marlin's layout"),
        (MODELOPT, MODELOPT, {"pre_quant_scale": torch.ones(K)}, r"m\.pre_quant_scale has a scale for each"),
        (
            compressed(),
            compressed(),
            {"weight_chan_scale": torch.ones(N)},
            r"m\.weight_chan_scale is not supp",
        ),
        (GPTQ, GPTQ, {"bias": torch.eye(N)[-1]}, r"m\.bias is not supported"),
        (MODELOPT, MODELOPT, {"lora_A.weight": torch.zeros(K)}, r"m\.lora_A\.weight is not supported"),
    ],
)
def test_tensors_of_another_layout_are_refused(tmp_path, written, stated, extra, message):
    with pytest.raises(ConfigError, match=message):
        opened(tmp_path, stated, encode(written, N, K)[0] | extra)


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (AWQ, "version", "gemv"),
        (AWQ, "version", "marlin"),
        (AWQ, "bits", 3),
        (AWQ, "zero_point", False),
        (AWQ, "backend", "llm-awq"),
        (GPTQ, "bits", 8),
        (GPTQ, "group_size", 0),
        (GPTQ, "checkpoint_format", "marlin"),
        (GPTQ, "is_marlin_format", True),
        (GPTQ, "pack_dtype", "int16"),
        (GPTQ, "dynamic", {"+:(": {}}),
        (MODELOPT, "quant_algo", "W4A8_AWQ"),
        (MODELOPT, "group_size", 32),
        (None, "num_bits", 8),
        (None, "strategy", "block"),
        (None, "actorder", "other"),
    ],
)
def test_a_setting_that_is_not_supported_is_named(config, key, value):
    config = config | {key: value} if config else compressed(**{key: value})
    with pytest.raises(ConfigError) as refusal:
        read_quantization(ConfigFields({"quantization_config": config}))
    assert f".{key} is {json.dumps(value)}; supported: " in str(refusal.value)


@pytest.mark.parametrize("config", [GPTQ, MODELOPT])
def test_tensors_that_change_no_result_are_passed_over(tmp_path, config):
    stored, values = encode(config, N, K)
    extra = {end: torch.ones(()) for end in ("input_scale", "output_scale", "k_scale", "v_scale")}
    matrix = opened(tmp_path, config, stored | extra | {"bias": torch.zeros(N)})
    torch.testing.assert_close(whole(matrix).dense(), values, rtol=1e-6, atol=0)


def test_beside_fp8_only_a_zero_point_that_is_not_zero_is_refused(tmp_path):
    config = {"quant_method": "fp8"}
    stored = {"weight": torch.ones(N, K).to(torch.float8_e4m3fn), "weight_scale": torch.ones(())}
    stored |= {"weight_zero_point": torch.zeros((), dtype=torch.int8), "unknown": torch.ones(1)}
    assert torch.equal(whole(opened(tmp_path, config, stored)).dense(), torch.ones(N, K))
    with pytest.raises(ConfigError, match=r"m\.weight_zero_point is not supported"):
        opened(tmp_path, config, stored | {"weight_zero_point": torch.ones((), dtype=torch.int8)})


@pytest.mark.parametrize(
    ("pattern", "matched"),
    [
        (r"re:.*mlp\.experts.*", [False, True, True]),
        (r"re:.*experts\.\d+\.(gate|up)_proj$", [False, True, False]),
        (r"re:.*experts\.\d+\.w2$", [False, False, True]),
        ("model.layers.3.self_attn.", [True, False, False]),
        (r"re:language_model\.model\.layers\.3\.self_attn", [True, False, False]),
        (r"re:model\.language_model\.layers\.3\.mlp", [False, True, True]),
    ],
)
def test_which_dummy_weights_a_checkpoints_pattern_covers(pattern, matched):
    def quantized(config):
        quantization = read_quantization(ConfigFields({"quantization_config": config}))
        modules = ("self_attn.q_proj", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")
        return [quantization.scheme_of(f"model.layers.3.{module}") is not None for module in modules]

    listed = compressed()
    listed["config_groups"]["group_0"]["targets"] = [pattern]
    assert quantized(listed) == matched
    assert quantized(AWQ | {"modules_to_not_convert": [pattern]}) == [not each for each in matched]
