"""Whether this replica decodes on mono, and its programs if so."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from atomlike import envs
from atomlike.distributed.parallel_state import ParallelState
from atomlike.errors import ConfigError
from atomlike.mono.admission import mono_refusals
from atomlike.mono.cpu import CpuRuntime
from atomlike.mono.program import Program, Runtime, bucket
from atomlike.ops.calls import COLLECTIVES, Embed, Sample
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.device import acting_as
from atomlike.ops.ops import Ops
from atomlike.protocol.executor import MonoInfo
from atomlike.protocol.plan import Plan
from atomlike.worker.model import LoadedModel
from atomlike.worker.sampler import SETTINGS, Shortcut

_SLOW_S = 2
logger = logging.getLogger(__name__)


class MonoRunner:
    def __init__(
        self, model: LoadedModel, world: ParallelState, forward: Callable[[Ops, int], Sequence[Tensor]]
    ) -> None:
        """`forward(ops, rows)` is a decode step over the padded inputs."""
        self._ops, self._world, self._forward = model.ops, world, forward
        self._programs: dict[int, Program] = {}
        self._shortcuts: dict[int, Shortcut] = {}
        self.runtime = runtime_for(model.ops)
        reason = self._agreed(next((reason for refused, reason in self._refusals(model) if refused), None))
        self.info = MonoInfo(enabled=False, reason=reason)
        if not reason:
            segments = self.program(1).segments
            self.info = MonoInfo(enabled=True, segments=segments, max_rows=model.spec.mono.max_rows)
        if world.rank == 0:
            _announce(self.info)

    def _agreed(self, own: str | None) -> str | None:
        """Any rank's reason against mono. Ranks must agree, or their collectives would differ in size."""
        reason = next(filter(None, self._world.share(own, str | None)), None)
        if reason and envs.MONO_ENABLE.get() == "require":
            raise ConfigError(f"ATOMLIKE_MONO_ENABLE=require, but {reason}")
        return reason

    def veto(self, own: str | None) -> None:
        """At start-up, on every rank: turn mono off if any of them has found a reason to."""
        if reason := self._agreed(own):
            self.turn_off(reason)

    def try_building(self, buckets: Sequence[int]) -> str | None:
        """Why these programs cannot be built, if they cannot."""
        for rows in buckets:
            started = time.monotonic()
            try:
                self.program(rows)
            except Exception as error:  # whatever a compiler or a driver raises
                logger.debug("building mono for %d rows failed", rows, exc_info=True)
                cause = str(error).strip().rpartition("\n")[2]
                return f"its kernel failed to build with {type(error).__name__}: {cause}"
            if (seconds := time.monotonic() - started) > _SLOW_S:
                logger.info("built mono for %d row(s) in %.0f s", rows, seconds)
        return None

    def _refusals(self, model: LoadedModel) -> Iterator[tuple[bool, str]]:
        """Each condition is looked at only if those before it have passed."""
        yield envs.MONO_ENABLE.get() == "0", "ATOMLIKE_MONO_ENABLE=0"
        yield self.runtime is None, "the reference back end has no resident kernels"
        yield from mono_refusals(model.spec.mono, model.config, acting_as(model.ops.device), model.dtype)
        if self.runtime and (problem := self.runtime.refusal()):
            yield True, problem
        if problem := self.try_building([1]):
            yield True, problem
        if envs.MONO_ENABLE.get() == "require":
            allowed = {*(op.name for op in COLLECTIVES), *model.spec.mono.launched_on_gpu}
            missing = sorted(self.program(1).launched - allowed)
            yield bool(missing), f"these ops cannot be resident here: {', '.join(missing)}"

    def admits(self, plan: Plan) -> bool:
        """Whether this is a decode step that is small enough: every row yields a token."""
        small = plan.num_tokens <= self.info.max_rows
        return (
            small
            and plan.query_lens == plan.num_samples
            and not any(e.prompt_logprob_ids for e in plan.extras.values())
        )

    def program(self, rows: int) -> Program:
        padded = bucket(rows)
        if padded not in self._programs:
            assert self.runtime is not None
            self._programs[padded] = Program(self.runtime, self._ops, lambda ops: self._forward(ops, padded))
        return self._programs[padded]

    def shortcut(self, rows: int) -> Shortcut | None:
        """On a CPU, a resident draw from the program's logits. A call into torch costs 0.2 ms here, because
        the step has pushed its code out of the cache."""
        padded = bucket(rows)
        if padded not in self._shortcuts and isinstance(self.runtime, CpuRuntime):
            self._shortcuts[padded] = _resident_draw(self.runtime, self.program(rows).outputs[0])
        return self._shortcuts.get(padded)

    def turn_off(self, reason: str) -> None:
        self.info = MonoInfo(enabled=False, reason=reason)
        self._programs.clear()
        self._shortcuts.clear()
        logger.warning("mono decode off: %s", reason)


def runtime_for(ops: Ops) -> Runtime | None:
    backends = ops.choices[Embed]
    if isinstance(backends[0], CpuBackend):
        return CpuRuntime(backends[0])
    if any(backend.name == "triton" for choices in ops.choices.values() for backend in choices):
        from atomlike.mono.gpu import GpuRuntime

        return GpuRuntime(ops)
    return None


def _resident_draw(runtime: CpuRuntime, logits: Tensor) -> Shortcut:
    settings, tokens = np.zeros((len(logits), SETTINGS), np.float32), np.zeros(len(logits), np.int32)
    run = runtime.build([Sample(logits, torch.from_numpy(settings), torch.from_numpy(tokens))])

    def draw(rows: list[tuple[float, ...]]) -> list[int]:
        settings[: len(rows)] = rows
        run(len(rows))
        return tokens[: len(rows)].tolist()

    return draw


def _announce(info: MonoInfo) -> None:
    if info.enabled:
        logger.info("mono decode on: up to %d rows, in %d resident segment(s)", info.max_rows, info.segments)
    else:
        logger.info("mono decode off: %s", info.reason)
