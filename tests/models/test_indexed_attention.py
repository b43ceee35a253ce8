"""DeepSeek sparse attention, beyond what the tests of every family cover."""

import pytest
import torch

from atomlike.errors import ConfigError
from atomlike.models.registry import read_spec
from atomlike.models.shard import Shard
from tests.models.harness import TOKENS, assert_close, config_of, edited, load, logprobs
from tests.models.test_quantized import BLOCKS, check, fp8
from tests.support.checkpoints import CONFIGS, oracle_logprobs, tiny
from tests.support.tiers import EXHAUSTIVE

GLM = "glm_moe_dsa"


def test_the_indexer_matters_from_top_k_on(tmp_path):
    top_k = CONFIGS[GLM]["index_topk"]
    sparse, dense = logprobs(tiny(GLM)), logprobs(edited(tiny(GLM), tmp_path / "m", index_topk=len(TOKENS)))
    assert_close(sparse[:top_k], dense[:top_k])
    assert (sparse - dense)[top_k:].abs().amax(-1).min() > 0.01


def test_a_stage_receives_the_selection_only_if_its_first_layer_shares_one():
    def received(stage, stages):
        return "selection" in [each.name for each in load(tiny(GLM), Shard(None, stage, stages)).stage_inputs]

    assert [received(stage, 4) for stage in range(4)] == [False, False, True, True]
    assert received(1, 2)  # so the tests of every family send one
    assert torch.equal(logprobs(tiny(GLM), pp=4), logprobs(tiny(GLM)))  # A stage passes it on.


def test_only_layers_with_an_indexer_cache_index_keys():
    parts = load(tiny(GLM)).cache_parts(16, "bfloat16")
    assert [part.layer for part in parts if part.name == "index_key"] == [0, 1]


@pytest.mark.parametrize(
    ("backend", "tp", "dcp"), [("cpu", 4, 4), pytest.param("reference", 4, 2, marks=EXHAUSTIVE)]
)
def test_ranks_that_split_the_cache_break_ties_as_one_rank_does(tmp_path, backend, tp, dcp):
    def one_head(tensors):
        """Half of all keys then score exactly 0, and a row whose weight is negative chooses among them."""
        for name, tensor in tensors.items():
            if name.endswith("weights_proj.weight"):
                tensor[1:] = 0

    folder = edited(tiny(GLM), tmp_path / "m", one_head)
    assert_close(logprobs(folder, backend=backend, tp=tp, dcp=dcp, pp=2), logprobs(folder))


@pytest.mark.parametrize("family", [GLM, pytest.param("deepseek_v32", marks=EXHAUSTIVE)])
def test_an_fp8_checkpoint_has_every_projection_quantized_but_the_head_weights(tmp_path, family):
    def encode(name, values):
        codes, scale, dequantized = fp8(values, 128, 128)
        return {name: codes, f"{name}_scale_inv": scale}, dequantized

    pattern = r".*((?<!weights)_proj|_mqa|indexer\.(wq_b|wk))\.weight"
    check(tmp_path, tiny(family), BLOCKS, pattern, encode, [{"tp": 2}])


def test_a_key_in_config_json_says_how_the_indexer_pairs_rotated_features(tmp_path):
    """`transformers` fixes that for each family, and nothing else parts the two."""
    as_glm = {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": GLM}
    expected = oracle_logprobs(edited(tiny("deepseek_v32"), tmp_path / "glm", **as_glm), TOKENS)
    assert_close(
        logprobs(edited(tiny("deepseek_v32"), tmp_path / "m", indexer_rope_interleave=True)), expected
    )
    assert (logprobs(tiny("deepseek_v32")) - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"index_topk_pattern": "FSFFSSSFSF"},
        {"index_topk_pattern": ["full", "shared"] * 5, "index_topk_freq": 3},
        {"index_topk_freq": 4},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3},  # as in GLM-5.2
        {"indexer_types": ["full"] + ["shared"] * 9, "index_topk_pattern": "F" * 10},
    ],
)
def test_every_spelling_of_shared_selections_means_what_it_does_to_transformers(keys):
    from transformers import AutoConfig

    spec = read_spec(config_of(GLM, num_hidden_layers=10, mlp_layer_types=None, indexer_types=None) | keys)
    expected = AutoConfig.for_model(GLM, num_hidden_layers=10, **keys).indexer_types
    assert ["full" if layer.mixer.has_indexer else "shared" for layer in spec.layers] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_types": ["shared", "full", "full", "full"]}, "indexer_types is .* first layer"),
        ({"indexer_types": None, "index_topk_pattern": "FS"}, "index_topk_pattern is .* each of 4 layers"),
        ({"indexer_types": None, "index_topk_pattern": "FSXF"}, "index_topk_pattern is"),
        ({"q_lora_rank": None}, "q_lora_rank is missing"),
        ({"index_head_dim": 4}, "index_head_dim is 4"),
        ({"index_topk": 0}, "index_topk is 0"),
    ],
)
def test_an_indexer_that_cannot_work_is_refused_by_its_key(changes, message):
    with pytest.raises(ConfigError, match=message):
        read_spec(config_of(GLM, **changes))
