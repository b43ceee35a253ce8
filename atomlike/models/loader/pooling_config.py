"""Reads how a checkpoint pools its hidden states, from the files that sentence-transformers saves."""

from pathlib import Path
from typing import Any

import msgspec

from atomlike import hub
from atomlike.errors import ConfigError
from atomlike.protocol.pooling import PoolingParams

MODULES = "modules.json"
# The library names the mode in `pooling_mode`. Its older versions saved a flag for each mode instead.
_METHODS: dict[str, Any] = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
_FLAG_PREFIX = "pooling_mode_"
_SUPPORTED = "Transformer, Pooling and an optional Normalize"


class _ModuleEntry(msgspec.Struct):
    type: str  # the class, whose package has moved between versions of the library
    path: str = ""


class _TransformerSettings(msgspec.Struct):
    do_lower_case: bool = False
    modality_config: dict[str, Any] | None = None
    processing_kwargs: dict[str, dict[str, Any]] | None = None


def read_pooling(folder: Path) -> PoolingParams:
    """Raises ConfigError if the checkpoint's embeddings need something that is not implemented."""
    if not (folder / MODULES).exists():
        return PoolingParams()
    try:
        text = (folder / MODULES).read_text(encoding="utf-8-sig")
        modules = msgspec.json.decode(text, type=list[_ModuleEntry])
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ConfigError(f"cannot read {MODULES}: {error}") from None
    names = [
        module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type
        for module in modules
    ]
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(f"{MODULES} lists {', '.join(names) or 'nothing'}; supported: {_SUPPORTED}")
    settings = Path(modules[1].path, "config.json")
    if not (folder / settings).is_file():
        raise ConfigError(f"{settings} is missing, and {MODULES} says that it has the pooling mode")
    modes = _modes(hub.read_json(folder / settings))
    if len(modes) != 1 or modes[0] not in _METHODS:
        raise ConfigError(f"{settings} pools by {' and '.join(modes)}; supported: lasttoken, or mean")
    return PoolingParams(
        method=_METHODS[modes[0]],
        normalize="Normalize" in names,
        chat_template_kwargs=_chat_template_kwargs(folder / "sentence_bert_config.json"),
    )


def _chat_template_kwargs(path: Path) -> dict[str, Any] | None:
    """The library renders every text with the chat template if the saved model has a "message" modality."""
    try:
        settings = msgspec.convert(hub.read_json(path) if path.exists() else {}, _TransformerSettings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"cannot read {path.name}: {error}") from None
    if settings.do_lower_case:
        raise ConfigError(f"{path.name} sets do_lower_case, which is not supported")
    if "message" not in (settings.modality_config or {}):
        return None
    return (settings.processing_kwargs or {}).get("chat_template", {})


def _modes(settings: dict[str, Any]) -> list[str]:
    """Several modes mean that their results are joined. The library's default is the mean."""
    flags = [
        key.removeprefix(_FLAG_PREFIX) for key in settings if key.startswith(_FLAG_PREFIX) and settings[key]
    ]
    named = settings.get("pooling_mode") or flags or "mean"
    return list(map(str, named if isinstance(named, list) else [named]))
