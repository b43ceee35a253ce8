"""What --generation-config and --default-chat-template-kwargs give to every request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError, RequestError, hint
from atomlike.protocol.sampling import SamplingParams

_FILE = "generation_config.json"
_KEYS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "skip_special_tokens",
    "max_new_tokens",
)


@dataclass(frozen=True)
class RequestDefaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # These are keywords of `SamplingParams`.
    max_new_tokens: int | None = None  # As in vLLM, this also limits a request that asks for more.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def params(self, **given: Any) -> SamplingParams:
        return SamplingParams(**{**self.sampling, **given})

    def template_variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = dict(self.template_kwargs)
        if "reasoning_effort" in given:  # Some templates get a request's effort under this other name.
            defaults.pop("thinking_effort", None)
        return {**defaults, **given}

    def limited(self, params: SamplingParams, room: int) -> SamplingParams:
        """Apply `max_new_tokens` to a request whose prompt leaves `room` tokens of the context."""
        limit = self.max_new_tokens
        if limit is None or limit >= (room if params.max_tokens is None else params.max_tokens):
            return params
        return replace(params, max_tokens=limit, min_tokens=min(params.min_tokens, limit))


def load_defaults(config: EngineConfig) -> RequestDefaults:
    for key in sorted(config.override_generation_config.keys() - _KEYS):
        raise ConfigError(f"--override-generation-config cannot set {key!r}{hint(key, _KEYS)}")
    stated = _read_file(config) | config.override_generation_config
    sampling = {key: stated[key] for key in _KEYS if stated.get(key) is not None}
    limit = sampling.pop("max_new_tokens", None)
    try:
        SamplingParams(**sampling, max_tokens=limit)
    except RequestError as error:
        blamed = "max_new_tokens" if error.field == "max_tokens" else error.field
        raise ConfigError(f"the generation config's {blamed} {error.reason}") from None
    return RequestDefaults(sampling, limit, config.default_chat_template_kwargs)


def _read_file(config: EngineConfig) -> dict[str, Any]:
    if config.generation_config == "none":
        return {}
    if config.generation_config == "auto":
        path = hub.locate(config.model, config.revision) / _FILE
        return hub.read_json(path) if path.exists() else {}
    path = Path(config.generation_config).expanduser()
    return hub.read_json(path if path.is_file() else path / _FILE)
