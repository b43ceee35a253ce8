"""The supported architectures, and the functions that turn config.json into a `ModelSpec`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields
from atomlike.models.families import (
    deepseek,
    deepseek_v4,
    deepseek_v32,
    gemma,
    gpt_oss,
    granite,
    kimi,
    llama,
    llama4,
    mimo,
    minimax,
    minimax_m3,
    phi,
    qwen,
    qwen_next,
)
from atomlike.models.rope import MAX_MODEL_LEN
from atomlike.models.spec import ModelSpec
from atomlike.models.unsupported import explain_architecture, refuse_other_quantization


@dataclass(frozen=True)
class Family:
    name: str  # as `atomlike models` prints it
    read: Callable[[ConfigFields], ModelSpec]
    architectures: tuple[str, ...]  # the values of `architectures` in config.json that select this family


FAMILIES = (
    Family("Llama", llama.llama, ("LlamaForCausalLM",)),
    Family("Mistral", llama.mistral, ("MistralForCausalLM",)),
    Family("Ministral3", llama.ministral3, ("Ministral3ForCausalLM",)),
    Family("Mistral3", llama.mistral3, ("Mistral3ForConditionalGeneration",)),
    Family("Gemma-3", gemma.gemma3, ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")),
    Family("Phi-3", phi.phi3, ("Phi3ForCausalLM",)),
    Family("Qwen2", qwen.qwen2, ("Qwen2ForCausalLM",)),
    Family("Qwen3", qwen.qwen3, ("Qwen3ForCausalLM",)),
    Family("Granite", granite.granite, ("GraniteForCausalLM",)),
    Family("Granite-MoE", granite.granite_moe, ("GraniteMoeForCausalLM",)),
    Family("Granite 4", granite.granite_4, ("GraniteMoeHybridForCausalLM",)),
    Family("Mixtral", llama.mixtral, ("MixtralForCausalLM",)),
    Family("Qwen3-MoE", qwen.qwen3_moe, ("Qwen3MoeForCausalLM",)),
    Family("GLM-4-MoE", deepseek.glm4_moe, ("Glm4MoeForCausalLM",)),
    Family("GPT-OSS", gpt_oss.gpt_oss, ("GptOssForCausalLM",)),
    Family("Llama-4", llama4.llama4, ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")),
    Family("MiMo-V2-Flash", mimo.mimo_v2_flash, ("MiMoV2FlashForCausalLM",)),
    Family("MiniMax-M2", minimax.minimax_m2, ("MiniMaxM2ForCausalLM",)),
    Family(
        "MiniMax-M3",
        minimax_m3.minimax_m3,
        ("MiniMaxM3SparseForConditionalGeneration", "MiniMaxM3SparseForCausalLM", "MiniMaxM3ForCausalLM"),
    ),
    Family("DeepSeek-V3/R1, Kimi-K2", deepseek.deepseek_v3, ("DeepseekV3ForCausalLM",)),
    Family("DeepSeek-V3.2", deepseek_v32.deepseek_v32, ("DeepseekV32ForCausalLM",)),
    Family("GLM-5", deepseek_v32.glm_moe_dsa, ("GlmMoeDsaForCausalLM",)),
    Family("DeepSeek-V4", deepseek_v4.deepseek_v4, ("DeepseekV4ForCausalLM",)),
    Family("Kimi-K2.5", deepseek.deepseek_v3, ("KimiK25ForConditionalGeneration",)),
    Family("Qwen3-Next", qwen_next.qwen3_next, ("Qwen3NextForCausalLM",)),
    Family("Qwen3.5", qwen_next.qwen3_5, ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")),
    Family(
        "Qwen3.5-MoE", qwen_next.qwen3_5_moe, ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    ),
    Family("Kimi-Linear", kimi.kimi_linear, ("KimiLinearForCausalLM",)),
    Family("Kimi-K3", kimi.kimi_linear, ("KimiK3ForConditionalGeneration", "KimiK3ForCausalLM")),
)
_BY_ARCHITECTURE = {architecture: family for family in FAMILIES for architecture in family.architectures}
# `transformers` calls a decoder that has no LM head MistralModel and so on. Embedding checkpoints use those.
_BASE_MODELS = {
    architecture.replace("ForCausalLM", ending): family
    for architecture, family in _BY_ARCHITECTURE.items()
    for ending in (("Model", "TextModel") if architecture.startswith("Qwen3_5") else ("Model",))
    if architecture.endswith("ForCausalLM")
}


def is_base_model(architecture: str) -> bool:
    return architecture in _BASE_MODELS


def read_spec(config_json: Mapping[str, Any], max_model_len: int | None = None) -> ModelSpec:
    """`max_model_len` is the value of that flag, by which LongRoPE chooses its frequencies."""
    config = ConfigFields(text_config(config_json) | {MAX_MODEL_LEN: max_model_len})
    named = config.items("architectures", str)
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        key = "is_causal" if config.get("is_causal") is False else "use_bidirectional_attention"
        raise ConfigError(f"{key} in config.json asks for bidirectional attention; only causal is supported")
    family = (_BY_ARCHITECTURE | _BASE_MODELS).get(named[0]) if named else None
    if family is None:
        raise ConfigError(explain_architecture(config, _BY_ARCHITECTURE))
    refuse_other_quantization(config)
    return family.read(config)


def text_config(config_json: Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns config.json with the keys of `text_config` moved to the top level, and `overrides` applied."""
    config, changes = _flat(config_json), _flat(overrides or {})
    for aliases in KEY_ALIASES:  # An override must win, however the checkpoint spells the key.
        if changes.keys() & aliases:
            config = {key: value for key, value in config.items() if key not in aliases}
    if "rope_parameters" in changes:
        config.pop("rope_scaling", None)
    config |= changes
    if "rope_theta" in changes:
        for key in config.keys() & {"rope_parameters", "rope_scaling"} - changes.keys():
            config[key] = _without_theta(config[key])
    return config


# Keys that mean the same, in the order in which they are read. The fingerprint hashes a value under the first
# name, so a new entry changes the fingerprint of a checkpoint that uses one of its other names.
KEY_ALIASES = (
    ("dtype", "torch_dtype"),
    ("max_position_embeddings", "model_max_length"),
    ("n_routed_experts", "num_experts", "num_local_experts"),
    ("num_experts_per_tok", "num_experts_per_token"),
    ("n_shared_experts", "num_shared_experts"),
    ("norm_topk_prob", "moe_renormalize"),
    ("n_group", "num_expert_group"),
)


def _flat(config_json: Mapping[str, Any]) -> dict[str, Any]:
    outer = {key: value for key, value in config_json.items() if key != "text_config"}
    inner = ConfigFields(config_json).section("text_config").values
    flat = outer | {key: value for key, value in inner.items() if value is not None or key not in outer}
    # These describe the checkpoint as a whole, so for them the outer value wins.
    whole = ("architectures", "dtype", "tie_word_embeddings")
    return flat | {key: outer[key] for key in whole if outer.get(key)}


def _without_theta(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_theta(value) for key, value in settings.items() if key != "rope_theta"}
