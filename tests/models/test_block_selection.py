"""MiniMax-M3, beyond the zoo-wide tests: its two spellings, other sizes, and shared selections."""

import pytest
import torch

from atomlike.config import make_config
from atomlike.deploy.shrink import shrink
from atomlike.errors import ConfigError
from atomlike.models.registry import read_spec, text_config
from atomlike.models.shard import check_layout
from tests.models.harness import TOKENS, assert_close, config_of, load, logprobs, make_ops, run
from tests.support.checkpoints import CONFIGS, VOCAB_SIZE, oracle_logprobs, tiny

FAMILY = "minimax_m3_vl"
SPARSE = CONFIGS[FAMILY]["sparse_attention_config"]
FOUR_SPARSE_LAYERS = {
    "num_hidden_layers": 5,
    "moe_layer_freq": [0, 1, 1, 1, 1],
    "sparse_attention_config": {**SPARSE, "sparse_attention_freq": [0, 1, 1, 1, 1]},
}


def published(sparse=None, **changes):
    """The tiny model's config.json, with the keys that MiniMax writes."""
    saved = text_config(config_of(FAMILY))
    kept = {key: value for key, value in saved.items() if "index_" not in key and "layer_types" not in key}
    config = kept | CONFIGS[FAMILY] | changes
    return config | {"sparse_attention_config": config["sparse_attention_config"] | (sparse or {})}


def test_minimaxs_config_means_what_the_one_of_transformers_does():
    assert read_spec(published()) == read_spec(config_of(FAMILY))
    earlier = text_config(config_of(FAMILY), {"layer_types": ["full_attention", "minimax_m3_sparse"]})
    assert read_spec(earlier) == read_spec(published())
    assert [bool(layer.mixer.block_selection) for layer in read_spec(published()).layers] == [False, True]


def test_the_selection_changes_the_result_only_past_its_runs():
    dense = logprobs(tiny(FAMILY), hf_overrides={"index_topk_blocks": len(TOKENS)})
    errors = (logprobs(tiny(FAMILY)) - dense).abs().amax(-1)
    kept = SPARSE["sparse_topk_blocks"] * SPARSE["sparse_block_size"]
    assert errors[:kept].max() < 1e-5
    assert errors[kept:].min() > 1e-3


@pytest.mark.parametrize(
    ("span", "top_k", "num_local", "length"), [(128, 2, 1, 420), (5, 4, 2, 50), (3, 2, 0, 50)]
)
def test_other_runs_match_the_oracle(span, top_k, num_local, length):
    sizes = {"sparse_block_size": span, "sparse_topk_blocks": top_k, "sparse_local_block": num_local}
    folder = tiny(FAMILY, sparse_attention_config=SPARSE | sizes)
    tokens = torch.randint(VOCAB_SIZE, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    ops = make_ops("cpu")
    actual = run(ops, [load(folder, ops=ops)], tokens, (length // 3, length - length // 3 - 2, 1, 1))
    assert_close(actual, oracle_logprobs(folder, tokens))


def test_shared_selections_match_the_oracle_and_cross_stages(monkeypatch):
    from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLIndexer

    folder, select, selections = tiny(FAMILY, **FOUR_SPARSE_LAYERS), MiniMaxM3VLIndexer.forward, []

    def every_third(self, *args, **kwargs):
        if self.layer_idx in (1, 4):
            selections.append(select(self, *args, **kwargs))
        return selections[-1]

    monkeypatch.setattr(MiniMaxM3VLIndexer, "forward", every_third)
    expected, overrides = oracle_logprobs(folder, TOKENS), {"use_index_cache": True, "index_topk_freq": 3}
    assert (logprobs(folder) - expected).abs().max() > 0.1
    for layout in ({"pp": 5}, {"tp": 2, "pp": 2}, {"tp": 4, "pp": 2}):
        assert_close(logprobs(folder, hf_overrides=overrides, **layout), expected)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"use_index_cache": False, "index_topk_freq": 2}, "FFFF"),
        ({"index_topk_freq": 2}, "FSFS"),
        ({"index_topk_freq": 2, "index_skip_topk_offset": 1}, "FFSF"),
        ({"index_topk_freq": 2, "index_topk_pattern": "FSS"}, "FSSF"),
    ],
)
def test_atoms_overrides_count_only_the_sparse_layers(keys, expected):
    layers = read_spec(published(**FOUR_SPARSE_LAYERS, **{"use_index_cache": True} | keys)).layers[1:]
    assert "".join("F" if layer.mixer.block_selection.has_indexer else "S" for layer in layers) == expected


def test_layers_that_share_a_selection_need_the_same_heads_on_a_rank():
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 3, "index_topk_freq": 2, **FOUR_SPARSE_LAYERS}
    config, layout = (
        published({"sparse_num_index_heads": 3}, **sizes),
        make_config(model="m", tensor_parallel_size=2),
    )
    check_layout(read_spec(config), layout)
    with pytest.raises(ConfigError, match="neither divides nor is a multiple of the model's 3 KV heads"):
        check_layout(read_spec(config | {"use_index_cache": True}), layout)


@pytest.mark.parametrize(
    ("sparse", "changes", "message"),
    [
        ({"sparse_score_type": "mean"}, {}, 'sparse_attention_config.sparse_score_type is "mean"'),
        ({"sparse_init_block": 1}, {}, "sparse_init_block is 1"),
        ({"sparse_num_index_heads": 4}, {}, "sparse_num_index_heads is 4; supported: 2"),
        ({"sparse_local_block": 4}, {}, "sparse_local_block is 4; supported: at most 3"),
        ({"sparse_attention_freq": [1]}, {}, "sparse_attention_freq.*each of 2 layers"),
        ({"sparse_disable_index_value": [0, 0]}, {}, "sparse_disable_index_value"),
        ({}, {"attention_output_gate": True}, "attention_output_gate is true"),
        ({}, {"use_index_cache": True, "index_topk_pattern": "SF"}, "an F for the first sparse layer"),
    ],
)
def test_math_that_is_not_implemented_is_refused_by_name(sparse, changes, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(published(sparse, **changes))


def test_a_rehearsal_keeps_a_sparse_layer():
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    config = published({"sparse_num_index_heads": 4, "sparse_index_dim": 128}, **sizes)
    assert read_spec(shrink(config)).layers[-1].mixer.block_selection.head_dim == 32
