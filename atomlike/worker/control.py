"""Puts one rank to sleep, wakes it, and updates its weights.

All of a replica's ranks run a command together, with no plan in flight. They share their errors after each
stage that can fail, so they always end in the same state.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from msgspec import structs
from torch import Tensor

from atomlike.errors import ConfigError, EngineError
from atomlike.models.loader.checkpoint import open_checkpoint
from atomlike.models.loader.load import is_skipped, part_of
from atomlike.models.loader.safetensors_index import list_staged
from atomlike.models.loader.trainer_names import as_stored
from atomlike.models.loader.update import WeightFiles, WeightWriter, check_same_model
from atomlike.ops.weights import Weight
from atomlike.protocol.worker_control import (
    LoadCheckpoint,
    LoadTensors,
    Sleep,
    WakeUp,
    WorkerCommand,
    WorkerState,
)
from atomlike.worker.model_runner import ModelRunner
from atomlike.worker.releasable import ReleasableMemory

T = TypeVar("T")
logger = logging.getLogger(__name__)


class _Failed(Exception):
    """A stage has failed on some rank. Every rank raises this."""


def _tensors_of(placed: Iterable[Weight | Tensor]) -> list[Tensor]:
    return [x for each in placed for x in ([each] if isinstance(each, Tensor) else each.tensors)]


class RankControl:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._parallel = runner, runner.parallel
        model = self._model = runner.model
        self._writer = WeightWriter(model.decoder, model.checkpoint, model.ops, model.shard)
        self._parts = frozenset(model.decoder.weights)
        self._lost: set[str] = set()  # the parts whose memory does not hold what `model.files` has
        self._is_asleep = False
        self._weights = ReleasableMemory(self._tensors(self._parts), runner.memory_may_move)
        # A P/D transport has registered the pools, and peers may use them at any time.
        pools = () if runner.config.kv_transfer_config else runner.pools.memory
        self._kv_cache = ReleasableMemory([*pools, *runner.pools.records], runner.memory_may_move)
        # No update replaces a drafter's own weights, so their values are always kept.
        drafter_weights = _tensors_of(model.drafter.weights if model.drafter else ())
        self._drafter_weights = ReleasableMemory(drafter_weights, runner.memory_may_move)

    def run(self, command: WorkerCommand) -> WorkerState:
        error = None
        try:
            if isinstance(command, Sleep):
                self._sleep(command.keep_weights)
            elif isinstance(command, WakeUp):
                self._wake_up(command)
            else:
                self._update(command)
        except _Failed as failure:
            error = str(failure)
        why_lost = None if self._is_asleep else self._reload_lost_parts()
        return WorkerState(
            fingerprint=self._model.files.fingerprint,
            weights_digest=self._model.digest.value,
            error=error,
            is_asleep=self._is_asleep,
            lost_weights=why_lost,
            files=[str(path) for path in self._model.files.stamps],
        )

    def _sleep(self, keep_weights: bool) -> None:
        self._is_asleep = True
        self._runner.drop_addresses()
        if not keep_weights:
            self._lost |= self._parts
        try:
            self._together(lambda: self._kv_cache.release(keep_values=False))
            self._together(lambda: self._weights.release(keep_weights))
            self._together(lambda: self._drafter_weights.release(keep_values=True))
        finally:
            self._runner.free_cached_memory()

    def _wake_up(self, command: WakeUp) -> None:
        if command.weights:
            self._restore_weights()
        if command.kv_cache:
            self._together(self._kv_cache.restore)
        if self._is_asleep and not (self._weights.is_released or self._kv_cache.is_released):
            try:
                self._runner.rebuild_addresses()
            except ConfigError as error:  # The other ranks may be inside a collective, so this is fatal.
                raise EngineError(f"the engine could not wake up: {error}") from error
            self._is_asleep = False

    def _restore_weights(self) -> None:
        self._together(self._drafter_weights.restore)
        self._together(self._weights.restore)

    def _update(self, command: LoadCheckpoint | LoadTensors) -> None:
        started = time.monotonic()
        if isinstance(command, LoadCheckpoint):
            files, parts = self._together(lambda: self._open_checkpoint(command)), self._parts
            self._together(lambda: self._writer.check(files, parts))
        else:
            files, parts = self._check_tensors(command)
        self._restore_weights()
        self._write(files, parts)
        if self._parallel.rank == 0:
            logger.info("updated the weights in %.2f s", time.monotonic() - started)

    def _open_checkpoint(self, command: LoadCheckpoint) -> WeightFiles:
        model = self._model
        config = structs.replace(model.config, model=command.model, revision=command.revision)
        checkpoint = open_checkpoint(structs.replace(config, dtype=model.dtype, load_dummy=False))
        check_same_model(model.spec, checkpoint.spec)
        # The softmax scales were fixed at start-up, so the KV scales stay, and the fingerprint must say so.
        return WeightFiles.of(replace(checkpoint, kv_scales=model.checkpoint.kv_scales))

    def _check_tensors(self, command: LoadTensors) -> tuple[WeightFiles, frozenset[str]]:
        """Returns the weights as they will be, and this rank's parts that change."""
        checkpoint, served = self._model.checkpoint, self._model.files
        tensors = as_stored(list_staged(Path(command.path), command.tensors), checkpoint.spec, served.tensors)
        given = self._together(lambda: WeightFiles.of(replace(checkpoint, tensors=tensors)))
        try:
            files, parts = given, self._parts
            read = self._together(lambda: self._writer.check(files, parts))
        except _Failed:  # They are not a whole model. If something else is wrong, the next check says what.
            files = served.overlaid(given, checkpoint.spec.tie_word_embeddings)
            parts = self._parts & set(map(part_of, given.tensors))
            read = self._together(lambda: self._writer.check(files, parts))
        known = read.union(served.tensors, checkpoint.tensors or ())
        unread = {name for name in given.tensors.keys() - known if not is_skipped(name)}
        if unknown := set.intersection(*self._parallel.share(unread, set[str])):
            raise _Failed(f"the model has no tensor named {min(unknown)!r:.200}")
        return files, parts

    def _write(self, files: WeightFiles, parts: Collection[str]) -> None:
        def write() -> None:
            self._writer.write(files, parts)
            self._runner.ops.weights_changed(self._tensors(parts))
            self._model.digest.read(parts)

        self._lost.update(parts)
        self._together(write)
        self._lost.difference_update(parts)
        self._model.files = files
        self._model.digest.combine()

    def _reload_lost_parts(self) -> str | None:
        """Read again what sleep has discarded or a failed update has overwritten, or return why not."""
        try:
            self._together(lambda: self._writer.check(self._model.files, self._lost))
            self._write(self._model.files, set(self._lost))
        except _Failed as failure:
            return str(failure)
        return None

    def _tensors(self, parts: Collection[str]) -> list[Tensor]:
        return _tensors_of(each for part in parts for each in self._runner.decoder.weights[part])

    def _together(self, stage: Callable[[], T]) -> T:
        """Run a stage that uses no collective, and raise `_Failed` if it has failed on any rank."""
        error = None
        try:
            result = stage()
        except (ConfigError, OSError) as problem:
            error = str(problem)
        except (RuntimeError, ValueError, MemoryError) as problem:  # such as a device that is out of memory
            logger.exception("rank %d has failed to change its memory", self._parallel.rank)
            error = f"{type(problem).__name__}: {problem}"
        if first := next(filter(None, self._parallel.share(error, str | None)), None):
            raise _Failed(first)
        return result
