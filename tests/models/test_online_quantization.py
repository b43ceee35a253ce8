"""--quantization's grouped formats, and --online-quant-config."""

import pytest
import torch

from atomlike.compat.online_quant import read_online_quant
from atomlike.config import make_config
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import open_checkpoint, read_config
from atomlike.models.loader.footprint import footprint
from atomlike.models.loader.online_formats import ONLINE_FORMATS
from atomlike.models.loader.stored_matrix import StoredMatrix
from atomlike.models.shard import Shard
from atomlike.ops.formats import BFLOAT16, FP8, INT4, INT4_COMPACT, INT8, MXFP4
from atomlike.ops.weights import Weight
from tests.models.harness import ThreadGroup, assert_close, edited, load, logprobs
from tests.models.test_four_bit_models import ACT_ORDER, matrices, small
from tests.models.test_quantized import BLOCKS, PACKED, fp8
from tests.support.four_bit import AWQ, E2M1, quantized
from tests.worker.test_control import Rank

ALL = slice(None)


def rounded(name, values, rows=ALL, columns=None):
    columns = columns or slice(0, values.shape[1])
    return ONLINE_FORMATS[name].read(StoredMatrix(Weight.plain(values)), rows, columns, torch.float32)


def random_matrix(n, k):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(n, k, generator=generator) * torch.rand(n, 1, generator=generator)).bfloat16()


@pytest.mark.parametrize("name", ONLINE_FORMATS)
def test_a_part_is_rounded_as_it_is_in_the_whole(name):
    values = random_matrix(300, 352)
    whole = rounded(name, values).dense()
    assert (whole - values).norm() < 0.13 * values.norm()
    for rows in (slice(130, 200), torch.tensor([299, 5])):
        for columns in (slice(0, 96), slice(160, 352), slice(41, 83)):
            assert torch.equal(rounded(name, values, rows, columns).dense(), whole[rows, columns])


def test_per_block_fp8_has_a_scale_for_each_block():
    values = random_matrix(300, 352)
    assert torch.equal(rounded("per_block_fp8", values).dense(), fp8(values, 128, 128)[2])


def test_mxfp4_finds_each_groups_best_exponent_and_codes():
    values = random_matrix(40, 128)
    values[0] = 0
    groups = values.float().view(-1, 32)
    candidates = torch.exp2(torch.arange(-16.0, 2))[:, None, None, None] * E2M1
    least = (groups[..., None] - candidates).square().amin(-1).sum(-1).amin(0)
    error = (rounded("mxfp4", values).dense().view(-1, 32) - groups).square().sum(-1)
    torch.testing.assert_close(error, least, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("method", "format"), [("w8a8", INT8), ("int4", INT4_COMPACT), ("mxfp4", MXFP4)])
def test_a_method_rounds_the_same_in_every_layout_and_cuts_between_groups(method, format):
    folder = small("qwen3_moe")
    assert_close(logprobs(folder, quantization=method, tp=2, pp=2), logprobs(folder, quantization=method))
    decoder = load(folder, quantization=method)
    assert [each.format is format for each in matrices(decoder)] == [
        True,
        True,
        True,
        True,
        False,
    ]  # a router
    assert decoder.lm_head.format is format and decoder.lm_head.int8_inputs == (method != "mxfp4")

    wide = {"intermediate_size": 5 * 64}
    ranks = [
        load(small("qwen2"), Shard(group), quantization=method, load_dummy=True, hf_overrides=wide)
        for group in ThreadGroup.of(2)
    ]
    downs = [(each.k, each.group) for rank in ranks for each in matrices(rank)[-1:]]
    assert downs == ([(160, 32)] * 2 if method != "w8a8" else [(128, 64), (192, 64)])


@pytest.mark.parametrize("config", [AWQ, ACT_ORDER])
def test_int4_keeps_the_values_of_a_4_bit_checkpoint(tmp_path, config):
    packed, _ = quantized(small("qwen2"), tmp_path, config)
    for stored, given in zip(
        matrices(load(packed)), matrices(load(packed, quantization="int4")), strict=True
    ):
        assert torch.equal(stored.dense(), given.dense())
        assert (stored.int8_inputs, given.int8_inputs) == (False, config is AWQ)


@pytest.mark.parametrize(
    ("pattern", "module", "chooses", "excludes"),
    [
        ("*expert*", "model.layers.3.mlp.shared_experts.up_proj", True, True),
        ("model.layers.[0-9].mlp.*expert*", "model.layers.10.mlp.experts", False, False),
        ("*.mlp.gate", "model.layers.3.mlp.gate_proj", False, False),
        ("*.gate.*", "model.layers.3.mlp.gate", True, True),
        ("*block_sparse_moe", "model.layers.3.block_sparse_moe.experts", False, True),
        ("model.layers.3", "model.layers.3.mlp.experts", False, True),
        ("model.layers.3", "model.layers.30.mlp.experts", False, False),
        ("*.fused_qkv_a_proj", "model.layers.3.self_attn.kv_a_proj_with_mqa", True, True),
        ("*.qkv_proj", "model.layers.3.self_attn.o_proj", False, False),
        ("language_model.lm_head", "lm_head", True, True),
        (r"re:\.[qk]_proj$", "model.layers.3.self_attn.k_proj", True, True),
    ],
)
def test_what_a_pattern_matches(pattern, module, chooses, excludes):
    config = read_online_quant({"layer_quant_config": {pattern: "int8"}, "exclude_layer": pattern})
    assert (config.format_of(module) == "int8", config.excludes(module)) == (chooses, excludes)


def test_exclusions_come_first_then_the_first_pattern_then_the_default(caplog):
    online = {
        "layer_quant_config": {"*.experts": "mxfp4", "*.0.mlp.*": "int8", "*.mlp.*": "per_block128_fp8"},
        "exclude_layer": ["lm_head", "*.gate.*", "*.1.self_attn.o_proj", "*.typo"],
    }
    folder, settings = (
        small("deepseek_v3"),
        {"online_quant_config": online | {"global_quant_config": "PTPC_FP8"}},
    )
    decoder = load(folder, **settings)
    dense, sparse = decoder.layers
    assert (dense.mixer.o_proj.weight.format, sparse.mixer.o_proj.weight.format) == (FP8, BFLOAT16)
    assert dense.feed_forward.down_proj.weight.format is INT8
    assert sparse.feed_forward.down_proj.weight.format is MXFP4
    assert sparse.feed_forward.shared_experts.down_proj.weight.group == 128
    assert sparse.feed_forward.router.weight.scale is None and decoder.lm_head.format is BFLOAT16
    assert caplog.messages == ["--online-quant-config: no matrix of the model matches *.typo"]
    load(folder, Shard(pp_size=2), **settings)  # What only a later stage has still counts as a match.
    assert caplog.messages[1:] == caplog.messages[:1]
    assert (
        load(folder, online_quant_config=online, quantization="fp8").weight_formats == decoder.weight_formats
    )

    config = make_config(model=folder, **settings, dtype="float32")
    assert footprint(read_config(config), config, "float32").weight_bytes == (
        load(folder, **settings, dtype="float32").weight_bytes
    )


@pytest.mark.parametrize(("excluded", "format"), [("", FP8), ("lm_head", BFLOAT16), ("*embed*", BFLOAT16)])
def test_a_tied_embedding_goes_by_both_of_its_names(excluded, format):
    online = {"global_quant_config": "fp8", "exclude_layer": excluded}
    first, last = (
        load(small("llama"), Shard(None, stage, 2), online_quant_config=online) for stage in (0, 1)
    )
    assert first.embed_tokens.format is last.lm_head.format is format


def test_only_fp8_is_rounded_again_and_only_to_another_format():
    def down(scheme, **settings):
        overrides = {"quantization_config": scheme}
        return matrices(load(small("qwen2"), load_dummy=True, hf_overrides=overrides, **settings))[-1]

    def to(name):
        return {"online_quant_config": {"global_quant_config": name}}

    stored = down(BLOCKS).dense()
    assert torch.equal(down(BLOCKS, **to("per_block_fp8")).dense(), stored)
    assert torch.equal(down(BLOCKS, quantization="mxfp4").dense(), stored)
    for name in ("fp8", "mxfp4"):
        assert torch.equal(down(BLOCKS, **to(name)).dense(), rounded(name, stored).dense())
    assert (down(PACKED, **to("fp8")).format, down(AWQ, **to("mxfp4")).format) == (MXFP4, INT4)


def test_an_update_is_rounded_as_the_first_weights_were(tmp_path):
    def shrink(tensors):
        tensors["model.layers.1.mlp.experts.2.up_proj.weight"] *= 0.3

    old, new = small("qwen3_moe"), edited(small("qwen3_moe"), tmp_path / "new", shrink)
    online = {"global_quant_config": "w8a8", "layer_quant_config": {"*.experts": "int4"}}
    rank = Rank(old, online_quant_config=online)
    before = rank.outputs()
    assert rank.load(new).error is None
    assert rank.outputs() == Rank(new, online_quant_config=online).outputs() != before


def test_the_fingerprint_has_what_changes_the_math_and_not_how_it_is_spelled():
    def fingerprint(activation_dtype=None, **online):
        config = make_config(
            model=small("qwen2"), online_quant_config=online, activation_dtype=activation_dtype
        )
        return open_checkpoint(config).fingerprint

    different = [
        fingerprint(),
        fingerprint("bfloat16"),
        fingerprint(global_quant_config="fp8"),
        fingerprint(global_quant_config="fp8", exclude_layer=["a", "b"]),
        fingerprint(layer_quant_config={"*a*": "fp8", "*b*": "int8"}),
        fingerprint(layer_quant_config={"*b*": "int8", "*a*": "fp8"}),
    ]
    assert len(set(different)) == len(different)
    assert fingerprint("float32", global_quant_config="") == different[0]
    assert fingerprint(global_quant_config="ptpc_fp8", exclude_layer=["b", "a"]) == different[3]


@pytest.mark.parametrize(
    ("online", "message"),
    [
        ({"global_quant_config": "mxfp8"}, "global_quant_config: atomlike lacks the format 'mxfp8'"),
        ({"layer_quant_config": {"*": 4}}, "layer_quant_config: atomlike lacks the format 4"),
        ({"layer_quant_config": ["fp8"]}, "must map patterns to formats"),
        ({"exclude_layers": []}, "unknown setting 'online_quant_config.exclude_layers'.*exclude_layer"),
        ({"exclude_layer": 3}, "must be a pattern, or a list"),
        ({"exclude_layer": [None]}, "the pattern None is not text"),
        ({"exclude_layer": "re:("}, r"'re:\(' is not valid"),
        ("[]", "must be a JSON object"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_by_name(online, message):
    with pytest.raises(ConfigError, match=message):
        make_config(model="m", online_quant_config=online)


def test_mxfp4_only_names_the_format_of_a_checkpoint_that_has_it(caplog):
    folder = small("qwen3_moe")
    settings = {"load_dummy": True, "hf_overrides": {"quantization_config": {"quant_method": "mxfp4"}}}
    named = settings | {"quantization": "mxfp4"}
    assert load(folder, **named).weight_formats == load(folder, **settings).weight_formats
    assert caplog.messages == ["--quantization mxfp4 has no effect: the checkpoint is already MXFP4"]
    configs = [make_config(model=folder, **each) for each in (settings, named)]
    assert len({open_checkpoint(config).fingerprint for config in configs}) == 1
    assert len({footprint(read_config(config), config, "float32").weight_bytes for config in configs}) == 1


def test_a_format_for_matrices_that_are_never_rounded_gets_a_warning(caplog):
    idle = ["*embed_tokens", "*.kv_b_proj", "*.mlp.gate"]
    layers = dict.fromkeys([*idle, "*_b_proj", "lm_head"], "int8")
    load(small("deepseek_v3"), online_quant_config={"layer_quant_config": layers})
    assert caplog.messages == [
        f"--online-quant-config: only matrices that are never rounded match {', '.join(idle)}"
    ]
