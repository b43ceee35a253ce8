"""Says what a checkpoint needs that atomlike lacks, from its config.json."""

import difflib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields
from atomlike.other_formats import QUANTIZE_INSTEAD


@dataclass(frozen=True)
class MissingFeature:
    """A model needs the feature if any one of the signs fits. Each field lists its signs between spaces."""

    name: str
    keys: str = ""  # keys of config.json that are set
    model_types: str = ""
    endings: str = ""  # of the architecture's name
    advice: str = ""


MISSING_FEATURES = (
    MissingFeature(
        "an encoder with bidirectional attention",
        model_types="bert roberta xlm-roberta distilbert modernbert mpnet deberta-v2 electra albert "
        "nomic_bert",
        endings="ForMaskedLM",
        advice="For embeddings, use a decoder that was trained for them, such as Qwen/Qwen3-Embedding-0.6B.",
    ),
    MissingFeature("an encoder and cross-attention", "is_encoder_decoder", "t5 mt5 bart whisper"),
    MissingFeature("cross-attention to images", "cross_attention_layers"),
    MissingFeature(
        "a head that gives scores in place of tokens",
        endings="ForSequenceClassification ForTokenClassification ForQuestionAnswering ForRewardModel",
    ),
    MissingFeature(
        "Mamba layers",
        "mamba_d_state ssm_state_size ssm_cfg",
        "mamba mamba2 falcon_mamba",
        advice="The hybrid models that run here are Qwen3-Next, Qwen3.5, Kimi-Linear and Kimi-K3.",
    ),
    MissingFeature("gated convolution layers", "conv_L_cache"),
    MissingFeature("soft-capped logits", "attn_logit_softcapping final_logit_softcapping", "gemma2"),
    MissingFeature("AltUp's residual streams", "altup_num_inputs"),
    MissingFeature("an embedding for each layer", "hidden_size_per_layer_input"),
    MissingFeature("layers that read another layer's KV cache", "num_kv_shared_layers"),
    MissingFeature("SparseMixer routing", model_types="phimoe"),
    MissingFeature("sparse attention over pooled index keys", "index_kpool", "glm5_next"),
    MissingFeature("learned position embeddings", model_types="gpt2 gpt_bigcode gpt_neo opt"),
    MissingFeature("ALiBi position biases", "alibi", "bloom mpt"),
    MissingFeature(
        "LayerNorm in place of RMSNorm",
        model_types="phimoe phi gpt2 gpt_bigcode gpt_neo gpt_neox gptj opt bloom mpt falcon cohere cohere2 "
        "starcoder2 stablelm",
    ),
)
_NEAR_ENOUGH = 0.8  # as difflib measures likeness


def explain_architecture(config: ConfigFields, supported: Collection[str]) -> str:
    """The message for a config.json whose architecture is not among the `supported` ones."""
    name = next(iter(config.items("architectures", str)), "")
    model_type = str(config.get("model_type", "")).removesuffix("_text")
    found = f"architecture {name} is not supported" if name else "config.json names no `architectures`"
    needed = {
        feature: f"{feature.name} ({sign})"
        for feature in MISSING_FEATURES
        if (sign := _sign_of(feature, config, name, model_type))
    }
    if needed:
        advice = "".join(f"{feature.advice} " for feature in needed if feature.advice)
        return (
            f"{found}. The model needs what atomlike lacks: {'; '.join(needed.values())}. "
            f"{advice}`atomlike models` lists what runs."
        )
    if near := _same_model_respelt(name or model_type, supported):
        override = json.dumps({"architectures": [near]})
        found += (
            f". The nearest name is {near}: only if the math is the same, pass --hf-overrides '{override}'"
        )
    return f"{found}. docs/models.md says how to add a family; supported: {', '.join(supported)}"


def _sign_of(feature: MissingFeature, config: ConfigFields, architecture: str, model_type: str) -> str | None:
    """What shows that the model needs the feature, if anything does."""
    if key := next((key for key in feature.keys.split() if config.get(key)), None):
        return f"{key} is set"
    if model_type in feature.model_types.split():
        return f"model_type is {model_type}"
    return next((f"it is {end}" for end in feature.endings.split() if architecture.endswith(end)), None)


def _same_model_respelt(name: str, supported: Collection[str]) -> str | None:
    """A name with other digits is another version of a model, whose math is seldom the same."""
    digits = re.findall(r"\d", name)
    stems = {_stem(one): one for one in reversed(list(supported)) if re.findall(r"\d", one) == digits}
    near = difflib.get_close_matches(_stem(name), stems, n=1, cutoff=_NEAR_ENOUGH)
    return stems[near[0]] if near else None


def _stem(name: str) -> str:
    """The model's own part of a name. All names end alike, which would make any two seem near."""
    return name.partition("For")[0].lower().replace("_", "")


def refuse_other_quantization(config: ConfigFields, tensor_names: Collection[str] = ()) -> None:
    """These two libraries' weights are common on the hub, and need not name their `quant_method`.

    MLX's `quantization` may be left in the config of weights that are floats again. So it counts only beside
    a `quantization_config`, or beside the `biases` of MLX's groups.
    """
    section, in_mlx = config.section("quantization_config"), config.get("quantization")
    if (
        section.get("quant_method") == "bitsandbytes"
        or section.get("load_in_4bit")
        or section.get("load_in_8bit")
    ):
        library = "bitsandbytes"
    elif (
        isinstance(in_mlx, dict)
        and in_mlx.keys() >= {"bits", "group_size"}
        and not section.get("quant_method")
        and (section.values or any(name.endswith(".biases") for name in tensor_names))
    ):
        library = "MLX"
    else:
        return
    origin = config.get("_name_or_path")
    original = f"{origin}, which it was made from," if origin else "the checkpoint that it was made from"
    raise ConfigError(
        f"the weights were quantized by {library}, whose formats are not read. Serve {original} instead. "
        f"{QUANTIZE_INSTEAD}"
    )
