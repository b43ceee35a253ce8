"""Finds a checkpoint's files, and downloads them if need be.

A server calls `resolve` once, and gives the commit to all its processes, which pass it to `locate`.
huggingface_hub takes a third of a second to import, so it is imported only for a hub id.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from atomlike.errors import ConfigError
from atomlike.other_formats import (
    ADAPTER_CONFIG,
    GGUF,
    OtherFormatError,
    gguf_base_model,
    gguf_repository,
    is_gguf,
    refuse_other_formats,
)

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

INDEX = "model.safetensors.index.json"
# ModelOpt may describe its quantization in a file of its own, which `read_model_config` puts under this key.
QUANT_FILE, QUANT_FILE_KEY = "hf_quant_config.json", "_hf_quant_config"
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py", "*.tiktoken"]
# Subfolders hold other copies of the model, except that one has further chat templates, that DeepSeek's
# encoding/ has the wording of its prompts, and that those of sentence-transformers, such as 1_Pooling, say
# how to embed. Only the last have names that begin so.
_IN_SUBFOLDERS = [
    f"{folder}/{pattern}"
    for folder in ("[!0-9]*", "?", "?[!_]*")
    for pattern in _SMALL_FILES
    if pattern not in ("*.jinja", "*.py")
] + ["[!e]*/*.py"]
# If the repository has one of these and the cache does not, the model would load but answer differently.
_ESSENTIAL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "chat_template.*",
    "modules.json",
]
_ANSWER_LIMIT_S = 10

# What a model's files will be used for. Files of another format are refused only if this is missing.
Needs = Literal["tokenizer", "config", "weights"]

logger = logging.getLogger(__name__)


def resolve(model: str, revision: str | None = None, needs: Needs = "config") -> str | None:
    """Returns the commit that `revision` names now, or None for a folder. The default is the main branch.

    This also completes the cached copy of the commit's small files. Without the hub, it goes by the cache.
    """
    if _folder(model) is None:
        with _explained(model, revision):
            return _current_snapshot(model, revision or "main", needs).name
    _check_folder(model, needs)
    if revision is not None:
        raise ConfigError(f"a revision needs a hub id, but {model!r} is a folder")
    return None


def locate(model: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """The folder of `model`, a path or a hub id, with its configs, its tokenizer and perhaps its weights.

    With a commit that `resolve` has returned on this host, the hub is asked only for missing weights.
    """
    folder = _folder(model)
    if folder is None:
        from huggingface_hub import snapshot_download

        folder = cached(model, revision) if _is_commit(revision) else None
        with _explained(model, revision):
            folder = folder or _current_snapshot(
                model, revision or "main", "weights" if weights else "config"
            )
            if weights and not all((folder / name).exists() for name in weight_files(folder)):
                snapshot_download(model, revision=folder.name, allow_patterns=weight_files(folder))
    if not (folder / "config.json").is_file():
        _check_folder(model, "config")
        raise ConfigError(f"model {model!r} has no config.json")
    return folder


def _check_folder(model: str, needs: Needs) -> None:
    """Refuses a folder that holds another format. The cache of a hub id is passed over: it may be partial."""
    if needs == "tokenizer" or (folder := _folder(model)) is None:
        return
    gguf_files = sorted([*folder.glob("*.gguf"), *folder.glob("*/*.gguf")])

    def base_model() -> str | None:
        if (folder / ADAPTER_CONFIG).is_file():
            return _adapters_base(folder / ADAPTER_CONFIG)
        return next(filter(None, map(gguf_base_model, gguf_files)), None)

    names = {path.name for path in (*folder.glob("*"), *gguf_files)}
    refuse_other_formats(model, names, base_model, needs_weights=needs == "weights")


def _adapters_base(config: Path) -> str | None:
    with suppress(ConfigError):
        return read_json(config).get("base_model_name_or_path")
    return None


def locate_tokenizer(name: str, revision: str | None = None) -> Path:
    """Like `locate`, for a folder or a repository that may hold a tokenizer alone, with no config.json."""
    if folder := _folder(name) or (cached(name, revision) if _is_commit(revision) else None):
        return folder
    with _explained(name, revision):
        return _current_snapshot(name, revision or "main", "tokenizer")


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def cached(model: str, revision: str | None = None) -> Path | None:
    """The folder on this machine that has the model's config.json, if there is one. The hub is not asked."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder if (folder / "config.json").is_file() else None
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(model, "config.json", revision=revision)
    except (ValueError, OSError):  # It is not a valid id or revision.
        return None
    return Path(found).parent if isinstance(found, str) else None


def weight_files(folder: Path) -> list[str]:
    """The files that hold the weights. A repository may have other copies, which are not ours to read."""
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    assigned = read_json(folder / INDEX).get("weight_map")
    if not isinstance(assigned, dict) or not all(isinstance(name, str) for name in assigned.values()):
        raise ConfigError(f"{folder / INDEX} has no weight_map of file names")
    return sorted(set(assigned.values()))


def read_model_config(folder: Path) -> dict[str, Any]:
    """Returns config.json, with the content of `QUANT_FILE` under `QUANT_FILE_KEY` if that file exists."""
    config, extra = read_json(folder / "config.json"), folder / QUANT_FILE
    return config | {QUANT_FILE_KEY: read_json(extra)} if extra.is_file() else config


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content


def _folder(model: str) -> Path | None:
    """The folder that `model` names, or None if it is a hub id."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if folder.is_file():
        if is_gguf(folder):
            raise GGUF.error(model, gguf_base_model(folder))
        raise ConfigError(f"model {model!r} is not a folder; name the folder that holds it")
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise ConfigError(f"model {model!r} is not a folder")
    return None


def _current_snapshot(model: str, revision: str, needs: Needs) -> Path:
    """The folder of the commit that `revision` names now, or else, if the hub fails, the cached one."""
    from huggingface_hub import model_info, snapshot_download
    from huggingface_hub.errors import OfflineModeIsEnabled

    if repository := gguf_repository(model):
        base = None
        with suppress(Exception):  # The name alone shows what it is.
            base = _base_on_hub(model_info(repository, revision=revision, timeout=_ANSWER_LIMIT_S))
        raise GGUF.error(model, base)
    folder, info = cached(model, revision), None
    patterns: dict[str, Any] = {"allow_patterns": _SMALL_FILES, "ignore_patterns": _IN_SUBFOLDERS}
    essentials: dict[str, Any] = {"allow_patterns": _ESSENTIAL_FILES, "ignore_patterns": ["*/*"]}
    try:
        info = model_info(model, revision=revision, timeout=_ANSWER_LIMIT_S)
        if needs != "tokenizer":
            refuse_other_formats(
                model, _listed(info), partial(_base_on_hub, info), needs_weights=needs == "weights"
            )
        if folder and folder.name == info.sha and _has_files(folder, info, patterns):
            return folder
        if folder and folder.name != info.sha:
            # A download by name first points the name at the new commit, so its failure would lose the old.
            snapshot_download(model, revision=info.sha, **patterns)
        # Downloading by name records the name in the cache, for a later start without the hub.
        return Path(snapshot_download(model, revision=revision, **patterns))
    except OtherFormatError:
        raise
    except Exception as error:  # The hub client raises its own types and its HTTP library's.
        if folder is None or (info and folder.name == info.sha and not _has_files(folder, info, essentials)):
            raise
        if not isinstance(error, OfflineModeIsEnabled):
            logger.warning("using the cached copy of %s, because the hub failed: %s", model, _one_line(error))
        # This raises if the client has the commit's list of files, and one of these is not cached.
        snapshot_download(model, revision=revision, local_files_only=True, **essentials)
        return folder


def _listed(info: "ModelInfo") -> list[str]:
    return [file.rfilename for file in info.siblings or ()]


def _base_on_hub(info: "ModelInfo") -> str | None:
    """The model that a repository's card names as its base, or else that its adapter's config does."""
    from huggingface_hub import hf_hub_download

    if named := info.card_data and info.card_data.get("base_model"):
        return str(named[0] if isinstance(named, list) else named)
    if ADAPTER_CONFIG in _listed(info):
        with suppress(Exception):  # The refusal is of use without the name.
            return _adapters_base(Path(hf_hub_download(info.id, ADAPTER_CONFIG, revision=info.sha)))
    return None


def _has_files(folder: Path, info: "ModelInfo", patterns: dict[str, Any]) -> bool:
    """Whether the hub has listed the commit's files, and `folder` has all those that match."""
    from huggingface_hub.utils import filter_repo_objects

    listed = _listed(info)
    return bool(listed) and all((folder / name).exists() for name in filter_repo_objects(listed, **patterns))


@contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Turns whatever the hub client raises into a ConfigError that names the cause."""
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        # A refused download arrives as the cause of an error about the cache.
        causes = [error, error.__cause__]
        statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
        token = "set HF_TOKEN to a token that may read it"
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            problem = f"is gated: accept its terms on the hub, and {token}"
        elif isinstance(error, RevisionNotFoundError):
            problem = f"has no revision {revision or 'main'!r}"
        elif statuses & {401, 403, 404}:
            problem = f"is neither a folder nor a reachable hub id; if it is private, {token}"
        elif cached(model, revision):
            problem = "is only partly cached, and the rest cannot be downloaded"
        else:
            problem = "is neither a folder nor a reachable hub id"
        raise ConfigError(f"model {model!r} {problem} ({_one_line(error)})") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
