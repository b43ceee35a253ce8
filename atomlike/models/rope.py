"""Reads the settings of rotary position embeddings (RoPE), in every spelling that config.json may use."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from atomlike.models.config_fields import ConfigFields

MAX_MODEL_LEN = "--max-model-len"  # the key under which that flag's value is put beside those of config.json


@dataclass(frozen=True)
class RopeSpec:
    """Feature pair i has the inverse frequency `theta ** (-2 * i / rotary_dim) * freq_factors[i]`."""

    theta: float
    freq_factors: tuple[float, ...]  # one for each pair; all are 1 without RoPE scaling
    scale: float = 1.0  # multiplies cos and sin


def rope_settings(config: ConfigFields, layer_type: str = "full_attention") -> ConfigFields:
    """Gathers one layer type's settings from `rope_scaling`, `rope_parameters` and the top level."""

    def section(key: str) -> ConfigFields:
        found = config.section(key)
        if not any(isinstance(value, dict) for value in found.values.values()):
            return found
        if found.get(layer_type) is None:
            found.refuse(layer_type, "RoPE settings for every layer type in use")
        return found.section(layer_type)

    scaling, parameters = section("rope_scaling"), section("rope_parameters")
    chosen = scaling if scaling.values else parameters
    inherited = {key: config.get(key, parameters.get(key)) for key in ("rope_theta", "partial_rotary_factor")}
    original = "original_max_position_embeddings"
    original_len = config.get(original, chosen.get(original, config.get("max_position_embeddings")))
    stated = {key: value for key, value in chosen.values.items() if value is not None or key not in inherited}
    settings = ConfigFields(inherited | stated | {original: original_len}, chosen.path)
    if settings.get("rope_type|type") == "yarn" and stated.get("factor", 1) is None and chosen.get(original):
        factor = config.size("max_position_embeddings") / settings.size(original)
        return ConfigFields({**settings.values, "factor": factor}, chosen.path)
    return settings


def read_rope(
    config: ConfigFields,
    head_dim: int,
    layer_type: str = "full_attention",
    *,
    default_theta: float = 10000.0,
    default_rotary_factor: float | None = None,
    scales_queries: bool = False,
) -> RopeSpec:
    """A family without a `default_rotary_factor` rotates whole heads, and refuses any other factor.

    `scales_queries` says that the family applies `llama_4_scaling_beta`, which is otherwise refused.
    """
    settings = rope_settings(config, layer_type)
    if not scales_queries:
        settings.one_of("llama_4_scaling_beta", None, 0)
    if default_rotary_factor is None:
        settings.one_of("partial_rotary_factor", 1.0)
    rotary_dim = int(head_dim * settings.number("partial_rotary_factor", default_rotary_factor or 1.0))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        config.refuse(
            "partial_rotary_factor|head_dim", f"an even number of rotated features, not {rotary_dim}"
        )
    if settings.get("rope_type|type") is None and settings.get("factor") is not None:
        settings.refuse("rope_type", ", ".join(_ROPE_TYPES))
    kind = _ROPE_TYPES[settings.one_of("rope_type|type", *_ROPE_TYPES)]
    longest = config.get("max_position_embeddings")
    settings = settings.with_values(
        max_position_embeddings=longest, **{MAX_MODEL_LEN: config.get(MAX_MODEL_LEN)}
    )
    return kind(settings, settings.number("rope_theta", default_theta, above=1), rotary_dim // 2)


def yarn_mscale(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _interpolate(factor: float, ramp: float) -> float:
    """Returns a frequency factor that goes from 1 to 1 / `factor` as `ramp` goes from 0 to 1."""
    ramp = min(max(ramp, 0.0), 1.0)
    return 1.0 - ramp + ramp / factor


def _default(settings: ConfigFields, theta: float, pairs: int) -> RopeSpec:
    return RopeSpec(theta, (1.0,) * pairs)


def _linear(settings: ConfigFields, theta: float, pairs: int) -> RopeSpec:
    return RopeSpec(theta, (1.0 / settings.number("factor"),) * pairs)


def _llama3(settings: ConfigFields, theta: float, pairs: int) -> RopeSpec:
    """Slows by `factor` the pairs that rotate fewer than `low` times within the original context.

    Pairs that rotate more than `high` times are left alone, and those in between are interpolated.
    """
    factor, low = settings.number("factor"), settings.number("low_freq_factor")
    high = settings.number("high_freq_factor")
    if high < low:
        settings.refuse("high_freq_factor", f"a number, {low:g} or more")
    original_len = settings.size("original_max_position_embeddings")
    rotations = (original_len * theta ** (-pair / pairs) / math.tau for pair in range(pairs))
    ramps = ((high - count) / (high - low) if high > low else count < low for count in rotations)
    return RopeSpec(theta, tuple(_interpolate(factor, ramp) for ramp in ramps))


def _yarn(settings: ConfigFields, theta: float, pairs: int) -> RopeSpec:
    factor, original_len = settings.number("factor"), settings.size("original_max_position_embeddings")

    def pair_with_rotations(key: str, default: float) -> float:
        """Returns the index of the pair that rotates `key` times within the original context."""
        return pairs * math.log(original_len / (settings.number(key, default) * math.tau), theta)

    low, high = pair_with_rotations("beta_fast", 32), pair_with_rotations("beta_slow", 1)
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    freq_factors = tuple(_interpolate(factor, (pair - low) / (high - low or 0.001)) for pair in range(pairs))
    mscale = yarn_mscale(factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        mscale = yarn_mscale(factor, settings.number("mscale")) / yarn_mscale(
            factor, settings.number("mscale_all_dim")
        )
    return RopeSpec(theta, freq_factors, settings.number("attention_factor", mscale))


def _longrope(settings: ConfigFields, theta: float, pairs: int) -> RopeSpec:
    """Divides the frequencies by one of two lists, which is chosen by the longest context that is served.

    `transformers` changes lists when a sequence outgrows the original context, which spoils its cached keys.
    """
    original_len = settings.size("original_max_position_embeddings", minimum=2)
    trained_len = settings.size("max_position_embeddings")
    key = "long_factor" if settings.size(MAX_MODEL_LEN, trained_len) > original_len else "short_factor"
    divisors = settings.get(key)
    is_list = isinstance(divisors, list) and len(divisors) == pairs
    if not is_list or not all(type(each) in (int, float) and 0 < each < math.inf for each in divisors):
        settings.refuse(key, f"a list of {pairs} numbers above 0")
    factor = max(settings.number("factor", trained_len / original_len), 1.0)
    gain = math.sqrt(1 + math.log(factor, original_len))
    return RopeSpec(theta, tuple(1 / each for each in divisors), settings.number("attention_factor", gain))


_ROPE_TYPES: dict[str, Callable[[ConfigFields, float, int], RopeSpec]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
