import json

import pytest
import torch

from atomlike.config import make_config
from atomlike.deploy.shrink import shrink
from atomlike.errors import ConfigError
from atomlike.models.loader.footprint import footprint
from atomlike.models.registry import read_spec
from atomlike.models.shard import Shard, check_layout, stage_layers
from tests.models.harness import ThreadGroup, assert_close, config_of, load, logprobs, make_ops
from tests.models.real_configs import DEEPSEEK_V3, KIMI_K3
from tests.support.checkpoints import FAMILIES, tiny
from tests.support.tiers import ZOO

MOE = ("granitemoe", "gpt_oss", "deepseek_v3", "qwen3_next", "kimi_k3", "llama4_text")


def layout(tp=1, pp=1, dcp=1, ep=False):
    return make_config(
        model="m",
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        decode_context_parallel_size=dcp,
        enable_expert_parallel=ep,
    )


@pytest.mark.parametrize("family", ZOO)
def test_tensor_and_pipeline_parallel_match_one_rank(family):
    alone = logprobs(tiny(family))
    assert_close(logprobs(tiny(family), tp=2), alone)
    assert_close(logprobs(tiny(family), tp=4), alone)  # more ranks than KV heads
    assert torch.equal(logprobs(tiny(family), pp=2), alone)


@pytest.mark.parametrize(("family", "tp"), [("llama", 2), ("gpt_oss", 2), ("llama", 3), ("minimax_m2", 2)])
def test_kv_heads_need_not_divide_among_the_ranks(family, tp):
    folder = tiny(family, num_attention_heads=10, num_key_value_heads=5, head_dim=16, hidden_size=160)
    assert_close(logprobs(folder, tp=tp, backend="cpu"), logprobs(folder))


@pytest.mark.parametrize(("total", "tp"), [(5, 2), (8, 3), (8, 5), (8, 4)])
def test_ranks_take_turns_to_hold_the_spare_kv_heads(total, tp):
    held = [[Shard(member).kv_heads(total, layer) for member in ThreadGroup.of(tp)] for layer in range(tp)]
    for layer in held:
        assert [first + head for first, count, _ in layer for head in range(count)] == list(range(total))
    assert [sum(count for _, count, _ in rank) for rank in zip(*held, strict=True)] == [total] * tp


@pytest.mark.parametrize("stages", [3, 4])
def test_attention_residuals_cross_every_boundary(stages):
    assert torch.equal(logprobs(tiny("kimi_k3"), pp=stages), logprobs(tiny("kimi_k3")))


@pytest.mark.parametrize("family", MOE)
def test_expert_parallel_matches_one_rank(family):
    assert_close(logprobs(tiny(family), tp=4, ep=True), logprobs(tiny(family)))


@pytest.mark.parametrize(
    ("family", "tp", "dcp"), [("deepseek_v3", 4, 2), ("deepseek_v3", 4, 4), ("kimi_k3", 2, 2)]
)
def test_context_parallel_matches_one_rank(family, tp, dcp):
    assert_close(logprobs(tiny(family), tp=tp, dcp=dcp), logprobs(tiny(family)))


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "kimi_k3"])
def test_ranks_declare_every_head_of_the_same_parts(family):
    def heads(decoder):
        return {
            (part.layer, part.name, part.rows, part.width, part.total_heads, part.first_head + head)
            for part in decoder.cache_parts(16, "bfloat16")
            for head in range(part.heads)
        }

    ranks = [heads(load(tiny(family), Shard(member))) for member in ThreadGroup.of(4)]
    assert set().union(*ranks) == heads(load(tiny(family)))
    assert all(len(rank) < len(set().union(*ranks)) for rank in ranks)


@pytest.mark.parametrize(
    ("config", "sizes", "message"),
    [
        (("llama", {}), {"tp": 3}, r"4 attention heads.*\[1, 2, 4\]"),
        (
            ("qwen3", {"num_attention_heads": 12, "num_key_value_heads": 3}),
            {"tp": 4},
            r"3 KV.*\[1, 2, 3, 6, 12\]",
        ),
        (("qwen3_5", {"linear_num_value_heads": 2}), {"tp": 4}, r"\[1, 2\]"),
        (("mixtral", {"num_local_experts": 3}), {"tp": 4, "ep": True}, r"3 experts.*\[1, 2\]"),
        (("llama", {}), {"pp": 3}, "2 layers.*1 to 2"),
        (("llama", {}), {"tp": 2, "ep": True}, "needs a model with experts"),
        (("mixtral", {}), {"tp": 2, "dcp": 2}, "needs an MLA cache"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_those_that_would(config, sizes, message):
    with pytest.raises(ConfigError, match=message):
        check_layout(read_spec(config_of(config[0], **config[1])), layout(**sizes))


@pytest.mark.parametrize("stages", [1, 2, 7, 8, 60, 61])
def test_stages_cover_the_layers_in_order(stages):
    layer_ranges = stage_layers(read_spec(DEEPSEEK_V3), stages)
    assert len(layer_ranges) == stages and all(layer_ranges)
    assert [layer for span in layer_ranges for layer in span] == list(range(61))


@pytest.mark.parametrize("config", [DEEPSEEK_V3, KIMI_K3])
def test_a_rank_holds_its_share_at_real_sizes(config):
    share = footprint(config, layout(), "bfloat16").weight_bytes / 8
    ranks = [footprint(config, layout(tp=8, ep=ep), "bfloat16", tp_rank=7) for ep in (False, True)]
    ranks += [footprint(config, layout(pp=8), "bfloat16", stage) for stage in range(8)]
    assert all(abs(rank.weight_bytes / share - 1) < 0.15 for rank in ranks)


def test_kimi_k3_has_its_published_sizes():
    whole = footprint(KIMI_K3, layout(), "bfloat16")
    assert whole.weight_bytes == pytest.approx(1.56e12, rel=0.01)
    assert sum(part.width for part in whole.cache_parts if part.name == "latent") == 24 * 576
    assert sum(part.nbytes for part in whole.cache_parts if part.name == "state") == 414 * 2**20
    assert whole.decode_bytes() == pytest.approx(whole.dense_bytes + whole.expert_bytes * 16 / 896)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_footprint_is_what_a_load_takes(family):
    ops = make_ops()
    ops.dtype = torch.bfloat16
    decoder = load(tiny(family), Shard(ThreadGroup.of(2)[1], 1, 2), ops, load_dummy=True)
    expected = footprint(config_of(family), layout(tp=2, pp=2), "bfloat16", stage=1, tp_rank=1)
    assert expected.weight_bytes == decoder.weight_bytes
    assert expected.cache_parts == decoder.cache_parts(16, "bfloat16")


@pytest.mark.parametrize("config", [DEEPSEEK_V3, KIMI_K3, *FAMILIES], ids=lambda config: str(config)[:24])
def test_a_shrunk_model_keeps_its_kinds_of_layer_and_shards(tmp_path, config):
    def kinds(spec):
        return {type(part) for layer in spec.layers for part in (layer.mixer, layer.feed_forward)}

    config = config_of(config) if isinstance(config, str) else config
    large, small = read_spec(config), read_spec(shrink(config))
    assert (small.architecture, small.quantization) == (large.architecture, large.quantization)
    assert kinds(small) == kinds(large)
    (tmp_path / "config.json").write_text(json.dumps(shrink(config)))
    assert load(tmp_path, load_dummy=True).weight_bytes < 2**21
    dcp = 2 if "kv_lora_rank" in shrink(config) else 1
    assert_close(
        logprobs(tmp_path, load_dummy=True, tp=2, pp=2, dcp=dcp), logprobs(tmp_path, load_dummy=True)
    )
