"""Rotary position embeddings: every spelling in config.json, and the frequencies that it means."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from atomlike.models.config_fields import Fields


@dataclass(frozen=True)
class Rope:
    """Pair i turns by theta^(-2 i / width) a position, times `stretch[i]`. cos and sin are scaled."""

    theta: float
    stretch: tuple[float, ...]
    scale: float = 1.0


def rope_settings(config: Fields, layer_type: str = "full_attention") -> Fields:
    """One layer type's settings, gathered from `rope_scaling`, `rope_parameters` and the top level."""

    def section(key: str) -> Fields:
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
    context = config.get(original, chosen.get(original, config.get("max_position_embeddings")))
    stated = {key: value for key, value in chosen.values.items() if value is not None or key not in inherited}
    settings = Fields(inherited | stated | {original: context}, chosen.path)
    if settings.get("rope_type|type") == "yarn" and stated.get("factor", 1) is None and chosen.get(original):
        factor = config.size("max_position_embeddings") / settings.size(original)
        return Fields({**settings.values, "factor": factor}, chosen.path)
    return settings


def read_rope(
    config: Fields,
    width: int,
    layer_type: str = "full_attention",
    *,
    theta: float = 10000.0,
    partial: float | None = None,
) -> Rope:
    """`theta` and `partial` are the family's defaults. With no `partial`, it always rotates a whole head."""
    settings = rope_settings(config, layer_type)
    settings.one_of("llama_4_scaling_beta", None, 0)
    if partial is None:
        settings.one_of("partial_rotary_factor", 1.0)
    rotated = int(width * settings.number("partial_rotary_factor", partial or 1.0))
    if rotated % 2 or not 0 < rotated <= width:
        config.refuse("partial_rotary_factor|head_dim", f"an even number of rotated features, not {rotated}")
    if settings.get("rope_type|type") is None and settings.get("factor") is not None:
        settings.refuse("rope_type", ", ".join(_KINDS))
    kind = _KINDS[settings.one_of("rope_type|type", *_KINDS)]
    return kind(settings, settings.number("rope_theta", theta, above=1), rotated // 2)


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _blend(factor: float, slowed: float) -> float:
    slowed = min(max(slowed, 0.0), 1.0)
    return 1.0 - slowed + slowed / factor


def _default(settings: Fields, theta: float, pairs: int) -> Rope:
    return Rope(theta, (1.0,) * pairs)


def _linear(settings: Fields, theta: float, pairs: int) -> Rope:
    return Rope(theta, (1.0 / settings.number("factor"),) * pairs)


def _llama3(settings: Fields, theta: float, pairs: int) -> Rope:
    """Pairs that turn under `low` times in the original context are slowed; those over `high` are not."""
    factor, low = settings.number("factor"), settings.number("low_freq_factor")
    high = settings.number("high_freq_factor", above=low)
    context = settings.size("original_max_position_embeddings")
    turns = (context * theta ** (-pair / pairs) / math.tau for pair in range(pairs))
    return Rope(theta, tuple(_blend(factor, (high - count) / (high - low)) for count in turns))


def _yarn(settings: Fields, theta: float, pairs: int) -> Rope:
    factor, context = settings.number("factor"), settings.size("original_max_position_embeddings")

    def pair_that_turns(key: str, default: float) -> float:
        return pairs * math.log(context / (settings.number(key, default) * math.tau), theta)

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretch = tuple(_blend(factor, (pair - low) / (high - low or 0.001)) for pair in range(pairs))
    gain = yarn_gain(factor)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        gain = yarn_gain(factor, settings.number("mscale")) / yarn_gain(
            factor, settings.number("mscale_all_dim")
        )
    return Rope(theta, stretch, settings.number("attention_factor", gain))


_KINDS: dict[str, Callable[[Fields, float, int], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
