"""Checks that a checkpoint's weights are complete, that its tokenizer loads and that a drafter fits it."""

from collections.abc import Iterator
from pathlib import Path

import torch

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.doctor.finding import Finding
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import Checkpoint, make_drafter, open_checkpoint
from atomlike.models.loader.load import load_decoder
from atomlike.models.loader.load_drafter import load_drafter
from atomlike.models.loader.safetensors_index import list_tensors
from atomlike.models.shard import Shard
from atomlike.ops.ops import Ops
from atomlike.text.tokenizer import load_tokenizer


def check_checkpoint(config: EngineConfig, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Weights are never downloaded or read. Only their names, shapes and byte ranges are checked."""
    spec, folder = checkpoint.spec, hub.locate(config.model, config.revision)
    yield Finding("model", "ok", f"{spec.architecture}, {len(spec.layers)} layers, {checkpoint.dtype}")
    try:
        if missing := _files_to_download(config.model, folder):
            detail = f"{len(missing)} file(s) are not downloaded yet"
            yield Finding(
                "weights", "note", detail, f"`atomlike serve` fetches them, or `hf download {config.model}`"
            )
        else:
            stored = open_checkpoint(config)
            load_decoder(stored, config, Ops(torch.device("meta"), torch.float32, {}), Shard())
            entries = (stored.tensors or {}).values()
            size = sum(entry.end - entry.start for entry in entries)
            yield Finding("weights", "ok", f"complete: {len(entries)} tensors, {size / 1e6:,.1f} MB")
    except ConfigError as error:
        yield Finding("weights", "problem", str(error), "download or copy the checkpoint again")
    try:
        load_tokenizer(folder, trust_remote_code=config.trust_remote_code)
        yield Finding("tokenizer", "ok", "loads")
    except ConfigError as error:
        yield Finding("tokenizer", "note", str(error), "--skip-tokenizer-init serves token ids without one")


def check_drafter(config: EngineConfig, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Loads the drafter on the meta device, from its config alone if its tensors are not here."""
    if not config.has_drafter:
        return
    name = config.draft_model or config.model
    try:
        folder = hub.locate(name, config.draft_revision if config.draft_model else config.revision)
        config_json = hub.read_model_config(folder) if config.draft_model else None
        missing = _files_to_download(name, folder)
        stored = make_drafter(config, checkpoint, config_json, None if missing else list_tensors(folder))
        assert stored is not None
        ops = Ops(torch.device("meta"), getattr(torch, checkpoint.dtype), {})
        drafter = load_drafter(stored, load_decoder(checkpoint, config, ops, Shard()), config, ops, Shard())
    except ConfigError as error:
        yield Finding(
            "drafter", "problem", str(error), "use a complete drafter that was trained for this model"
        )
        return
    detail = (
        f"{config.method}, {len(stored.spec.decoder.layers)} layer(s), {drafter.weight_bytes / 1e6:,.1f} MB"
    )
    if missing:
        fix = f"`atomlike serve` fetches them, or `hf download {name}`"
        yield Finding("drafter", "note", f"{detail}; {len(missing)} file(s) are not downloaded yet", fix)
    else:
        yield Finding("drafter", "ok", f"complete: {detail}")


def _files_to_download(name: str, folder: Path) -> list[str]:
    """A file that a local folder lacks is an error, which reading that folder reports."""
    missing = [file for file in hub.weight_files(folder) if not (folder / file).exists()]
    return [] if Path(name).expanduser().is_dir() else missing
