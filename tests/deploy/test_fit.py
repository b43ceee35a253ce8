import json
import re

import pytest
from msgspec import structs

from atomlike.cli import main
from atomlike.deploy.fit import RoleFit
from atomlike.deploy.recipe import load_recipe
from tests.deploy.recipes import AGENTIC, ALL, MONO, R1, SINGLE, edited
from tests.support.tiers import EXHAUSTIVE


@pytest.mark.slow
@pytest.mark.parametrize("path", ALL, ids=lambda path: path.stem)
def test_every_shipped_recipe_fits(path, capsys):
    assert main(["plan", str(path)]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("weights", "longest context", "decode ceiling", "mono:"))
    assert path != MONO or re.search(r"with ReplaySSM; .* without it, 5\.96 times as much", printed)
    assert "drafter is not" not in printed


def test_graphs_for_prompts_count_as_working_space():
    fit = RoleFit(load_recipe(R1), "unified")
    with_graphs, fit.config = fit.working_bytes, structs.replace(fit.config, enforce_eager=True)
    assert with_graphs - fit.working_bytes == 4096 * 7168 * 64


def test_kimi_k3_has_its_published_sizes():
    fit = RoleFit(load_recipe(AGENTIC), "decode").with_replayssm(False)
    per_token, state, conv_state = (24 + 5) * 576, 414 * 2**20, 69 * 3 * 3 * 96 * 128 * 4
    assert fit.transfer_bytes(2048) - fit.transfer_bytes(1024) == 1024 * per_token
    assert state <= fit.transfer_bytes(0) <= state + conv_state
    assert fit.ranks[0].footprint.weight_bytes == pytest.approx(1560e9 / 8, rel=0.05)
    cache = sum(fit.pool_bytes(fit.ranks[0], recurrent=recurrent) for recurrent in (False, True))
    states = fit.pool_bytes(fit.ranks[0], recurrent=True) / fit.sizes.max_num_seqs
    assert fit.concurrency(2**20) == cache // (2**20 * per_token // 8 + states)
    assert "DCP" in fit.mono_refusal


def test_the_ceiling_is_bandwidth_over_bytes_read(tmp_path):
    path = edited(SINGLE, tmp_path, ("device: cpu", "device: cpu\n  bandwidth_gb_s: 100"))
    fit = RoleFit(load_recipe(path), "unified")
    weights, cache = 134.5e6 * 2, 1000 * 30 * 2 * 3 * 64 * 2
    assert fit.decode_ceiling(1, 1000) == pytest.approx(100e9 / (weights + cache), rel=0.01)
    assert fit.decode_ceiling(8, 1000) == pytest.approx(8 * 100e9 / (weights + 8 * cache), rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "fixed", "per_token"),
    [
        # The windows, the selected entries and one token's tails; then index keys and entries at ratio 128.
        (
            "deepseek-v4-pro-tp8",
            61 * 128 * 512 + 30 * 1024 * 512 + (30 * 2560 + 31 * 1024) * 2,
            30 * 128 // 4 + 31 * 512 // 128,
        ),
        pytest.param("minimax-m3-tp4", 57 * 2048 * 256, 57 * 128 + 3 * 256, marks=EXHAUSTIVE),
    ],
)
def test_the_ceiling_counts_only_what_sparse_layers_read(recipe, fixed, per_token):
    fit = RoleFit(load_recipe(R1.with_stem(recipe)), "unified")
    read = fit.ranks[0].footprint.decode_bytes() + fixed + 2**17 * per_token
    assert fit.decode_ceiling(1, 2**17) == pytest.approx(fit.bandwidth / read)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "old", "new", "cause"),
    [
        (R1, "tensor-parallel-size: 8", "tensor-parallel-size: 2", "GB of its 288.0 GB"),
        (R1, "max-num-seqs: 256", "max-model-len: 200000", "more than the model's 163840"),
        (MONO, "utilization: 0.93", "utilization: 0.75", "1048576 tokens does not fit"),
        (MONO, "<<: *both", "<<: *both\n      dcp: 8", "MONO_ENABLE=require, but decode context"),
        (SINGLE, "device: cpu", "device: cpu\n  memory_gb: 0.5", "weights take 0.3 GB"),
    ],
)
def test_a_recipe_that_cannot_fit_fails_with_the_cause(tmp_path, capsys, recipe, old, new, cause):
    assert main(["plan", str(edited(recipe, tmp_path, (old, new)))]) == 1
    assert cause in capsys.readouterr().err


MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": MXFP4},
    "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}},
}
COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "config_groups": {
        "rest": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}},
        "attention": {"targets": ["re:.*self_attn"], "weights": {"num_bits": 8, "strategy": "channel"}},
    },
}


@pytest.mark.parametrize("scheme", [QUARK, COMPRESSED_TENSORS], ids=lambda scheme: scheme["quant_method"])
def test_each_layer_is_sized_at_its_own_format(tmp_path, scheme):
    def weight_bytes(extra):
        recipe = load_recipe(edited(SINGLE, tmp_path, ("hidden_act: silu", f"hidden_act: silu\n    {extra}")))
        return RoleFit(recipe, "unified").ranks[0].footprint.weight_bytes

    attention_rows = 576 + 192 + 192 + 576
    attention, mlp = attention_rows * 576, 3 * 576 * 1536
    fp8, mxfp4 = attention + 4 * attention_rows, mlp // 2 + mlp // 32
    saved = 30 * (2 * (attention + mlp) - fp8 - mxfp4)
    assert weight_bytes("") - weight_bytes(f"quantization_config: {json.dumps(scheme)}") == saved
