"""Checks that a checkpoint's weights are complete and that its tokenizer loads."""

from collections.abc import Iterator
from pathlib import Path

import torch

from atomlike import hub
from atomlike.config import EngineConfig
from atomlike.doctor.finding import Finding
from atomlike.errors import ConfigError
from atomlike.models.loader.checkpoint import Checkpoint, open_checkpoint
from atomlike.models.loader.load import load_decoder
from atomlike.models.shard import Shard
from atomlike.ops.ops import Ops
from atomlike.text.tokenizer import load_tokenizer


def check_checkpoint(config: EngineConfig, checkpoint: Checkpoint) -> Iterator[Finding]:
    """Weights are never downloaded or read. Only their names, shapes and byte ranges are checked."""
    spec, folder = checkpoint.spec, hub.locate(config.model, config.revision)
    yield Finding("model", "ok", f"{spec.architecture}, {len(spec.layers)} layers, {checkpoint.dtype}")
    try:
        missing = [name for name in hub.weight_files(folder) if not (folder / name).exists()]
        if missing and not Path(config.model).expanduser().is_dir():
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
