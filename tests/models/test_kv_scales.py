"""A checkpoint's KV scales bring its keys and values into FP8's range, and change nothing else."""

import math

import pytest
import torch

from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.models.loader.kv_scales import KVScales
from atomlike.models.loader.weight_transforms import scale_by
from tests.models import harness
from tests.models.harness import assert_close, edited, load, logprobs, make_config
from tests.support import op_cases
from tests.support.checkpoints import tiny

MODULE = "model.layers.0.self_attn"


def with_scales(family, target, scales, change=lambda tensors: None):
    """`scales` has the values by the ends of their names. Every layer with softmax attention gets them."""

    def edit(tensors):
        change(tensors)
        for name in list(tensors):
            if name.endswith((".self_attn.v_proj.weight", ".self_attn.kv_b_proj.weight")):
                module = name.rsplit(".", 2)[0]
                tensors |= {f"{module}.{end}": torch.as_tensor(value) for end, value in scales.items()}

    return edited(tiny(family), target, edit)


def checkpoint_of(folder, kv_cache_dtype="fp8", **settings):
    return open_checkpoint(make_config(model=folder, kv_cache_dtype=kv_cache_dtype, **settings))


@pytest.mark.parametrize(
    ("scales", "expected"),
    [
        ({"k_scale": 0.03, "v_scale": 0.25}, KVScales(2**-4, 2**-1)),
        ({"k_proj.k_scale": [3.0], "v_proj.v_scale": [0.01]}, KVScales(2**3, 2**-5)),
        (
            {"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0, "q_proj.output_scale": 9.0},
            KVScales(1, 4),
        ),
        ({"kv_scale": torch.tensor(0.03, dtype=torch.bfloat16)}, KVScales(2**-4, 2**-4)),
        ({"attn.k_scale": torch.tensor([0.001, 0.1], dtype=torch.float16)}, KVScales(2**-2, 1)),
        ({"mla_attn.mla_attn.k_scale": 1e-30}, KVScales(2**-12, 1)),
        ({"k_scale": 1.0, "v_scale": -1.0, "q_scale": 0.1, "k_proj.input_scale": 0.1}, None),
    ],
)
def test_published_names_are_read_and_rounded_up_with_room_for_fnuz(tmp_path, scales, expected):
    folder = with_scales("llama", tmp_path / "m", scales)
    assert checkpoint_of(folder, dtype="float32").kv_scales.get(MODULE) == expected


@pytest.mark.parametrize(
    ("value", "cause"), [(math.nan, "not finite"), (3, "should hold a KV cache's scale")]
)
def test_a_damaged_scale_is_named_only_if_it_would_be_used(tmp_path, value, cause):
    folder = with_scales("llama", tmp_path / "m", {"k_scale": value})
    with pytest.raises(ConfigError, match=rf"{MODULE}\.k_scale .*{cause}"):
        load(folder, kv_cache_dtype="fp8")
    assert checkpoint_of(folder, "auto").kv_scales == {}


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "gpt_oss", "qwen3_next", "deepseek_v3", "minimax_m2", "llama4_text"]
)
def test_folding_changes_no_result(tmp_path, family):
    """The harness's caches are float32, whatever the setting. These models have biases, norms and sinks."""
    folder = with_scales(family, tmp_path / "m", {"k_scale": 0.01, "v_scale": 5.0})
    assert checkpoint_of(folder).kv_scales
    assert_close(logprobs(folder, tp=2, kv_cache_dtype="fp8"), logprobs(tiny(family)))


@pytest.mark.parametrize("format", op_cases.FORMATS)
@pytest.mark.parametrize("factor", [2.0**-4, 2.0**4])
def test_every_format_is_scaled_exactly(format, factor):
    weight = op_cases.Maker().weight(format, 16, 96)
    subnormals = 2**-25 if format == "float16" else 0
    torch.testing.assert_close(
        scale_by(weight, factor).dense(), weight.dense() * factor, rtol=0, atol=subnormals
    )


def _use_fp8_caches(monkeypatch):
    make_caches = harness.make_caches
    monkeypatch.setattr(
        harness,
        "make_caches",
        lambda *args: {key: x.to(op_cases.FP8) for key, x in make_caches(*args).items()},
    )


def _out_of_range(tensors):
    """The same model, with keys or latents that FP8 would clamp, and values that it would round to zero."""
    factors = {"k_proj": 2**12, "q_proj": 2**-12, "v_proj": 2**-12, "o_proj": 2**12}
    if any("kv_b_proj" in name for name in tensors):
        factors = {"kv_a_layernorm": 2**11, "kv_b_proj": 2**-11}
    for name in tensors:
        tensors[name] = tensors[name] * factors.get(name.split(".")[-2], 1)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("family", "scales"), [("llama", {"k_scale": 40.0, "v_scale": 1e-5}), ("deepseek_v3", {"kv_scale": 16.0})]
)
def test_an_fp8_cache_holds_what_it_could_not_without_them(tmp_path, monkeypatch, backend, family, scales):
    exact = logprobs(tiny(family))
    _use_fp8_caches(monkeypatch)

    def error(folder):
        return (logprobs(folder, backend=backend, kv_cache_dtype="fp8") - exact).abs().mean()

    usual = error(tiny(family))
    assert error(with_scales(family, tmp_path / "with", scales, _out_of_range)) < 1.5 * usual
    assert error(with_scales(family, tmp_path / "without", {}, _out_of_range)) > 4 * usual


def test_a_scale_that_was_measured_before_the_keys_norm_is_not_applied(tmp_path, monkeypatch):
    """The norm makes the keys large again, however small the projection's outputs are."""
    _use_fp8_caches(monkeypatch)
    folder = with_scales("qwen3", tmp_path / "m", {"k_proj.output_scale": 2e-4})
    assert_close(logprobs(folder, kv_cache_dtype="fp8"), logprobs(tiny("qwen3"), kv_cache_dtype="fp8"))
    both = with_scales("qwen3", tmp_path / "both", {"k_proj.output_scale": 2e-4, "v_proj.output_scale": 2.0})
    assert checkpoint_of(both).kv_scales[MODULE] == KVScales(1, 4)


def test_the_fingerprint_has_the_scales_that_are_applied(tmp_path, monkeypatch):
    monkeypatch.setattr("atomlike.models.loader.fingerprint._SAMPLED_TENSORS", 1)  # as if of a large model
    one, other = (with_scales("llama", tmp_path / str(scale), {"v_scale": scale}) for scale in (0.1, 0.01))
    assert checkpoint_of(one, "auto").fingerprint == checkpoint_of(other, "auto").fingerprint
    assert (
        len(
            {checkpoint_of(each).fingerprint for each in (one, other)}
            - {checkpoint_of(one, "auto").fingerprint}
        )
        == 2
    )
