"""The translations of speculative decoding's settings, most of which depend on the method."""

import math
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from atomlike.compat import absent
from atomlike.compat.rewrites import read_count
from atomlike.compat.rules import Effect, Ignored, Rewrite, Sets
from atomlike.errors import ConfigError

Settings = Mapping[str, Any]
DRAFTING = Ignored("it tunes another engine's drafting")
_SAMPLE_METHOD = "speculative_config.rejection_sample_method"
_SYNTHETIC = [f"speculative_config.synthetic_acceptance_{key}" for key in ("length", "rates", "rate")]


def _is_given(settings: Settings, *names: str) -> bool:
    return any(settings.get(name) is not None for name in names)


def _method_of_checkpoint(name: Any) -> str:
    """vLLM tells a drafter from a whole model by its name."""
    last_part = PurePath(str(name)).name.lower()
    return next((method for method in ("eagle3", "dspark") if method in last_part), "draft")


def draft_model(value: Any, settings: Settings) -> Effect:
    method = {} if _is_given(settings, "method") else {"method": _method_of_checkpoint(value)}
    return Sets({"draft_model": value, **method})


def eagle(_: Any, settings: Settings) -> Effect:
    """SGLang runs a model's own MTP layer under this name, and EAGLE 1 or 2 if it is given a checkpoint."""
    has_checkpoint = _is_given(settings, "draft_model", "speculative_model")
    return absent.DRAFTERS if has_checkpoint else Sets({"method": "mtp"})


def draft_steps(value: Any, settings: Settings) -> Effect:
    """DSpark drafts a whole block in one step, so its number of steps says nothing."""
    return Sets({} if settings.get("method") == "dspark" else {"num_speculative_tokens": value})


def verified_tokens(value: Any, settings: Settings) -> Effect:
    """SGLang's count includes the token that the drafts follow."""
    by_steps = _is_given(settings, "speculative_num_steps") and settings.get("method") != "dspark"
    if by_steps or _is_given(settings, "num_speculative_tokens"):
        return Sets({})
    return Sets({"num_speculative_tokens": read_count(value) - 1})


def branches(value: Any, settings: Settings) -> Effect:
    if settings.get("method") in (None, "ngram", "draft"):
        return DRAFTING
    return Sets({}) if read_count(value) <= 1 else absent.DRAFT_TREES


def rejection_sampling(value: Any, settings: Settings) -> Effect:
    """Every method but `synthetic` keeps the target's distribution, as atomlike's own does."""
    if value != "synthetic":
        return Sets({}) if value == "standard" else DRAFTING
    if sum(_is_given(settings, name) for name in _SYNTHETIC) != 1:
        raise ConfigError("synthetic needs either synthetic_acceptance_length or synthetic_acceptance_rates")
    return Sets({})


def _require_synthetic(settings: Settings) -> None:
    if settings.get(_SAMPLE_METHOD) != "synthetic":
        raise ConfigError('this needs "rejection_sample_method": "synthetic"')


def synthetic(name: str) -> Rewrite:
    def decide(value: Any, settings: Settings) -> Effect:
        _require_synthetic(settings)
        return Sets({name: value})

    return Rewrite(f"`--{name.replace('_', '-')}`", decide)


def synthetic_rates(value: Any, settings: Settings) -> Effect:
    """Each rate is the chance that a draft and all before it are accepted, so their sum is the mean count."""
    _require_synthetic(settings)
    rates = list(value) if isinstance(value, list | tuple) else []
    are_shares = all(isinstance(rate, int | float) and 0 <= rate <= 1 for rate in rates)
    if not rates or not are_shares or rates != sorted(rates, reverse=True):
        raise ConfigError("expected a rate from 0 to 1 for each draft, none above the one before it")
    return Sets({"num_speculative_tokens": len(rates), "spec_decode_acceptance_length": 1 + math.fsum(rates)})
