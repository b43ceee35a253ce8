"""A drafter as data: a small decoder that reads the target model's hidden states.

Each method's function turns a config.json into a `DrafterSpec`. docs/speculation.md describes the methods.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

from msgspec import structs

from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields
from atomlike.models.families.common import attentions, mlp, model
from atomlike.models.families.deepseek import rotated_latent_attention
from atomlike.models.registry import read_spec, text_config
from atomlike.models.shard import check_layout
from atomlike.models.spec import AttentionSpec, LatentAttentionSpec, LayerSpec, MixerSpec, ModelSpec
from atomlike.models.stage_tensors import SharesTensors, StageTensor


@dataclass(frozen=True, kw_only=True)
class DrafterNames:
    """The names of a drafter's modules, as `safetensors_index.py` lists them."""

    layer: str = "model.layers.{}"  # with a place for its index within the drafter
    projection: str = "fc"  # of the taps or, in MTP, of the embedding and the hidden state
    embedding_projection: str = ""  # if the embedding has one of its own
    post_mixer_norm: str = "post_attention_layernorm"  # below the layer
    hidden_norm: str = "hidden_norm"
    embedding_norm: str = ""
    final_norm: str = "model.norm"


@dataclass(frozen=True, kw_only=True)
class DrafterSpec:
    method: str
    decoder: ModelSpec  # its vocabulary is the one that it drafts from, which may be a part of the target's
    taps: tuple[int, ...]  # as the keys of `Decoder.taps`, in the order of the projection's columns
    names: DrafterNames
    # Without these two, it uses the target's.
    has_embedding: bool = False
    has_head: bool = False
    normalizes_taps: bool = False  # each by itself, before the projection
    # For MTP and EAGLE3.
    norm_output: bool = True  # whether a later pass reads the one before it after its final norm
    norm_before_residual: bool = False
    reused: tuple[StageTensor, ...] = ()  # what later passes take from the first, instead of computing it
    # For DSpark.
    mask_token_id: int = 0
    markov_rank: int = 0
    has_confidence_head: bool = False  # and whether it is wanted
    confidence_with_markov: bool = False

    @property
    def feature_size(self) -> int:
        streams = self.decoder.hyper_connections
        return self.decoder.hidden_size * (streams.num_streams if streams else 1)


def read_drafter(
    config: EngineConfig, target_json: Mapping[str, Any], draft_json: Mapping[str, Any] | None
) -> DrafterSpec | None:
    """Returns None unless the method has such a drafter. MTP needs no `draft_json`."""
    if not config.has_drafter:
        return None
    target = read_spec(target_json)
    with blaming_drafter(config):
        fields = ConfigFields(text_config(target_json if draft_json is None else draft_json))
        if config.method == "mtp":
            drafter = _mtp(fields, target)
        elif target.hyper_connections:
            raise ConfigError(
                f"{target.architecture} has several residual streams; supported for it: --method mtp or ngram"
            )
        elif config.method == "eagle3":
            drafter = _eagle3(fields, target)
        else:
            drafter = _dspark(fields, target, config.confidence_schedule)
        expert_parallel = config.enable_expert_parallel and config.method == "mtp"
        on_one_stage = structs.replace(
            config, pipeline_parallel_size=1, enable_expert_parallel=expert_parallel
        )
        check_layout(drafter.decoder, on_one_stage)
    return drafter


@contextmanager
def blaming_drafter(config: EngineConfig) -> Iterator[None]:
    """Says of any ConfigError that it is about the drafter, and not about the model."""
    try:
        yield
    except ConfigError as error:
        flag = "--draft-model" if config.draft_model else f"--method {config.method}"
        raise ConfigError(f"{flag}: {error}") from None


def _must_equal(fields: ConfigFields, key: str, expected: int) -> None:
    if fields.get(key, expected) != expected:
        fields.refuse(key, f"the target model's {expected}")


def _check_sizes(fields: ConfigFields, target: ModelSpec) -> None:
    _must_equal(fields, "hidden_size", target.hidden_size)
    _must_equal(fields, "target_hidden_size", target.hidden_size)
    _must_equal(fields, "vocab_size", target.vocab_size)


def _mtp(fields: ConfigFields, target: ModelSpec) -> DrafterSpec:
    """The checkpoint's first MTP layer serves for every draft."""
    spec = read_spec(fields.values)
    _check_sizes(fields, target)
    if spec.mtp_layout is None:
        families = "DeepSeek-V3 to V4, GLM-4-MoE, GLM-5, MiMo-V2, Qwen3-Next and Qwen3.5"
        fields.refuse("architectures", f"{families}, whose published checkpoints have MTP layers")
    if spec.hyper_connections != target.hyper_connections:
        fields.refuse("architectures|hc_mult", "a model that has the target's residual streams")
    if spec.hyper_connections and fields.get("dspark_block_size"):  # Such configs still count one MTP layer.
        raise ConfigError(
            "this checkpoint has dspark_block_size, so it holds a DSpark drafter in place of an MTP layer. "
            f"DSpark is not supported for {spec.architecture}; leave --method out, or use --method ngram"
        )
    fields.size("num_nextn_predict_layers|mtp_num_hidden_layers", 1)
    fields.one_of("mtp_use_dedicated_embeddings", False)
    layer, depth = spec.mtp_layer or _like_the_last_layer(fields, spec), len(target.layers)
    reused: tuple[StageTensor, ...] = ()
    if isinstance(layer.mixer, SharesTensors) and fields.flag("index_share_for_mtp_iteration"):
        reused = layer.mixer.shared_writes
    # Xiaomi's own code in SGLang gives MiMo's layer the residual before the final norm.
    after_norm = spec.mtp_layout != "model.mtp"
    return DrafterSpec(
        method="mtp",
        decoder=replace(spec, layers=(layer,)),
        taps=(depth if after_norm else depth - 1,),
        names=_mtp_names(spec),
        norm_output=after_norm,
        reused=reused,
    )


def _like_the_last_layer(fields: ConfigFields, spec: ModelSpec) -> LayerSpec:
    mixers = [
        each.mixer for each in spec.layers if isinstance(each.mixer, AttentionSpec | LatentAttentionSpec)
    ]
    if not mixers:
        fields.refuse("layer_types", "at least one layer of full attention, which the MTP layer is like")
    return replace(spec.layers[-1], mixer=mixers[-1])


def _mtp_names(spec: ModelSpec) -> DrafterNames:
    def below(layer: str, projection: str, final_norm: str) -> DrafterNames:
        return DrafterNames(
            layer=layer,
            projection=f"{layer}.{projection}",
            hidden_norm=f"{layer}.hnorm",
            embedding_norm=f"{layer}.enorm",
            final_norm=f"{layer}.{final_norm}",
        )

    match spec.mtp_layout:
        case "after_layers":
            return below(f"model.layers.{len(spec.layers)}", "eh_proj", "shared_head.norm")
        case "mtp.0":
            return replace(below("mtp.0", "h_proj", "norm"), embedding_projection="mtp.0.e_proj")
        case "model.mtp":
            names = below("model.mtp.layers.0", "eh_proj", "final_layernorm")
            return replace(names, post_mixer_norm="pre_mlp_layernorm")
    return DrafterNames(
        layer="mtp.layers.0",
        projection="mtp.fc",
        hidden_norm="mtp.pre_fc_norm_hidden",
        embedding_norm="mtp.pre_fc_norm_embedding",
        final_norm="mtp.norm",
    )


def _eagle3(fields: ConfigFields, target: ModelSpec) -> DrafterSpec:
    fields = _flattened(fields, "eagle_config")
    named = " ".join(fields.items("architectures", str)).lower()
    if not named or "dspark" in named or not ("eagle3" in named or fields.get("draft_vocab_size")):
        fields.refuse("architectures", "an EAGLE3 drafter, such as LlamaForCausalLMEagle3")
    fields.one_of("num_hidden_layers", 1)
    for key in ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"):
        fields.one_of(key, True)
    fields.one_of("norm_before_fc", False)
    depth, key = len(target.layers), "eagle_aux_hidden_state_layer_ids"
    entered = fields.items(key, int) or [2, depth // 2, depth - 3]  # the layers whose inputs it reads
    if fields.get("target_layer_ids") is not None:  # DeepSpec names the layers whose outputs it reads
        entered = [layer + 1 for layer in _target_layers(fields, depth)]
    if not all(0 <= layer <= depth for layer in entered):
        fields.refuse(key, f"layers from 0 to the target's {depth}, which {entered} are not")
    return DrafterSpec(
        method="eagle3",
        decoder=_decoder(fields, target),
        taps=tuple(layer - 1 for layer in entered),
        names=DrafterNames(),
        has_head=True,
        normalizes_taps=fields.flag("fc_norm"),
        norm_before_residual=fields.flag("norm_before_residual"),
        norm_output=fields.flag("norm_output"),
    )


def _dspark(fields: ConfigFields, target: ModelSpec, wants_confidence: bool) -> DrafterSpec:
    fields = _flattened(fields, "dflash_config")
    if "dspark" not in " ".join(fields.items("architectures", str)).lower():
        fields.refuse("architectures", "K3DSparkModel, Qwen3DSparkModel or DSparkDraftModel")
    if target.attn_res_block_size and fields.get("architectures")[0] == "DSparkDraftModel":
        # SGLang gives this drafter the mix of the attention residuals, where a tap here is the running sum.
        fields.refuse("architectures", "K3DSparkModel, for a target that has attention residuals")
    is_latent, depth = fields.get("kv_lora_rank") is not None, len(target.layers)
    # Kimi-K3's drafter gives the number of its taps as num_target_layers.
    _must_equal(fields, "target_num_hidden_layers" if is_latent else "num_target_layers", depth)
    _must_equal(fields, "draft_vocab_size", target.vocab_size)
    fields.one_of("sample_from_anchor", True)
    decoder, taps = _decoder(fields, target), _target_layers(fields, depth)
    if fields.size("mask_token_id", minimum=0) >= target.vocab_size:
        fields.refuse("mask_token_id", f"one of the target's {target.vocab_size} tokens")
    if markov_rank := fields.size("markov_rank", 0, minimum=0):
        fields.one_of("markov_head_type", "vanilla")
    if wants_confidence and not fields.flag("enable_confidence_head", True):
        fields.refuse("enable_confidence_head", "true, if --dspark-config has confidence_schedule")
    latent_names = DrafterNames(
        projection="context_proj", hidden_norm="context_norm", final_norm="final_norm"
    )
    return DrafterSpec(
        method="dspark",
        decoder=decoder,
        taps=tuple(taps),
        names=latent_names if is_latent else DrafterNames(),
        has_embedding=True,
        has_head=not is_latent,
        normalizes_taps=fields.flag("fc_norm"),
        mask_token_id=fields.get("mask_token_id"),
        markov_rank=markov_rank,
        has_confidence_head=wants_confidence,
        confidence_with_markov=markov_rank > 0 and fields.flag("confidence_head_with_markov"),
    )


def _target_layers(fields: ConfigFields, depth: int) -> list[int]:
    layers = fields.items("target_layer_ids", int)
    if not layers or not all(-1 <= layer < depth for layer in layers):
        fields.refuse("target_layer_ids", f"layers from -1 to the target's last, {depth - 1}")
    return layers


def _flattened(fields: ConfigFields, section: str) -> ConfigFields:
    """Trainers nest some keys in `section`, and the `speculators` library nests those of the layers."""
    outer = {key: value for key, value in fields.values.items() if value is not None}
    layers = fields.section("transformer_layer_config").values
    return ConfigFields({**fields.values, **layers, **outer, **fields.section(section).values})


def _decoder(fields: ConfigFields, target: ModelSpec) -> ModelSpec:
    """Dense layers with full attention, which is MLA or grouped-query attention."""
    _check_sizes(fields, target)
    vocab_size = fields.size("draft_vocab_size", target.vocab_size)
    if vocab_size > target.vocab_size:
        fields.refuse("draft_vocab_size", f"at most the target's {target.vocab_size} tokens")
    fields = ConfigFields({**fields.values, "vocab_size": vocab_size, "is_causal": True}).with_defaults(
        max_position_embeddings=target.max_position_embeddings
    )
    mixers: list[MixerSpec]
    if fields.get("kv_lora_rank") is None:
        qk_norm = (
            "qwen3" in str(fields.get("model_type")) or "dspark" in fields.get("architectures")[0].lower()
        )
        mixers = [*attentions(fields, qk_norm=qk_norm)]
    else:
        fields.one_of("mla_use_nope", False)
        fields.one_of("mla_use_output_gate", False)
        latent = replace(rotated_latent_attention(fields), latent_eps=fields.number("rms_norm_eps", 1e-6))
        mixers = [latent] * len(fields.layers)
    return model(fields, mixers, repeat(mlp(fields, bias=fields.flag("mlp_bias"))), target.mono)
