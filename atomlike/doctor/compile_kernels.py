"""Compiles every kernel that a model would launch. It needs no GPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from atomlike.config import EngineConfig
from atomlike.doctor.dummy_model import DummyModel
from atomlike.errors import ConfigError, last_line
from atomlike.models.loader.checkpoint import dummy_checkpoint
from atomlike.mono.gpu import compile_ahead
from atomlike.mono.program import bucket
from atomlike.ops.calls import Call, Collective
from atomlike.ops.guard import weights_of
from atomlike.ops.probes import distinct, probes, signature
from atomlike.ops.select import gpu_ops
from atomlike.ops.triton import TRITON, launches_for
from atomlike.ops.triton.cards import CARDS, PORTABLE
from atomlike.ops.triton.compiler import Binary, Source
from atomlike.ops.triton.launch import Launch
from atomlike.worker.sizing import cache_dtype

STEP_TOKENS = 16384
_COLLECTIVE_ROWS = (1, 256)


@dataclass(frozen=True)
class CompiledKernel:
    use: str  # names the op, its weights' sizes, and the token count of the first step that needs this kernel
    binary: Binary


def meta_model(config_json: Mapping[str, Any], config: EngineConfig, arch: str, rows: int = 2) -> DummyModel:
    """Returns the model on the meta device, where it has shapes but takes no memory."""
    checkpoint = dummy_checkpoint(config_json, config)
    ops = gpu_ops(torch.device("meta"), getattr(torch, checkpoint.dtype), arch, [TRITON], mono=True)
    return DummyModel(
        checkpoint, config, ops, cache_dtype(config.kv_cache_dtype, checkpoint.dtype, arch), rows
    )


def _collectives(calls: Sequence[Call]) -> Iterator[Call]:
    """Those that our own kernel takes, as a small step and a larger one would make them."""
    for call in {signature(call): call for call in calls if isinstance(call, Collective)}.values():
        for rows in _COLLECTIVE_ROWS:
            x, out = (each.new_empty(rows, *each.shape[1:]) for each in (call.x, call.out))
            if TRITON.accepts(resized := replace(call, x=x, out=out)):
                yield resized


def sources(calls: Sequence[Call], arch: str) -> Iterator[tuple[str, Source]]:
    """Yields each distinct kernel that these calls launch at any step size, with a description of its use."""
    seen = set()
    own = (probe for call in distinct(calls) for probe in probes(call, STEP_TOKENS))
    for probe in (*own, *_collectives(calls)):
        for step in launches_for(probe, CARDS.get(arch, PORTABLE)):
            if isinstance(step, Launch) and (source := Source(step, arch)).key not in seen:
                seen.add(source.key)
                sizes = "".join(f" {weight.n}x{weight.k}" for weight in weights_of(probe))
                yield f"{probe.name}{sizes}, rows={probe.num_rows}", source


def compile_all(config_json: Mapping[str, Any], config: EngineConfig, arch: str) -> Iterator[CompiledKernel]:
    model = meta_model(config_json, config, arch)
    for use, source in sources(model.calls(), arch):
        with _explained(f"{source.name} ({use})", arch):
            binary = source.compile()
        yield CompiledKernel(use, binary)
    for rows in (1, bucket(model.decoder.spec.mono.max_rows)):  # The sizes between differ only in tiles.
        with _explained("mono", arch):
            binaries = compile_ahead(meta_model(config_json, config, arch, rows).decode_calls(), arch)
        yield from (CompiledKernel(f"a decode step, rows={rows}", binary) for binary in binaries)


@contextmanager
def _explained(what: str, arch: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Triton raises its own exception types and LLVM's.
        raise ConfigError(f"{what} does not compile for {arch}: {last_line(error)}") from error
