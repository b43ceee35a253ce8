"""Takes a torch.profiler trace of this rank, which shows the standard path's ops and mono's tasks."""

import gzip
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from atomlike.errors import ConfigError
from atomlike.mono.program import Runtime
from atomlike.ops.ops import Ops

_GZIP_LEVEL = 3  # level 9 takes six times as long on a large trace
_HEADER_BYTES = 1 << 20
_MONO_TRACK = 1  # the trace's thread id for mono's tasks; no real thread of this process has it


class Profiler:
    def __init__(self, folder: str | None, name: str, ops: Ops, runtime: Runtime | None) -> None:
        self._folder, self._name, self._ops, self._runtime = folder, name, ops, runtime
        self._profile: torch.profiler.profile | None = None
        self._timings: list[tuple[str, int, int]] = []

    def start(self) -> None:
        if self._folder is None:
            raise ConfigError("profiling needs --torch-profiler-dir")
        if self._profile:
            raise ConfigError("a profile is being taken already")
        self._profile = torch.profiler.profile()
        self._profile.start()
        self._timings = []
        if self._runtime:
            self._runtime.timings = self._timings
        self._ops.observer = lambda call: torch.profiler.record_function(call.name)

    def stop(self) -> str:
        """Write the trace, and return its path."""
        if self._profile is None or self._folder is None:
            raise ConfigError("no profile is being taken")
        profile, self._profile = self._profile, None
        self._ops.observer = None
        if self._runtime:
            self._runtime.timings = None
        profile.stop()
        path = Path(self._folder, f"{self._name}.{time.time_ns() // 1_000_000}.pt.trace.json.gz")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory() as scratch:
                profile.export_chrome_trace(f"{scratch}/trace.json")
                _compress(Path(scratch, "trace.json"), path, self._timings)
        except OSError as error:
            raise ConfigError(f"cannot write the trace to --torch-profiler-dir: {error}") from None
        return str(path)


def _compress(source: Path, target: Path, timings: Sequence[tuple[str, int, int]]) -> None:
    """Compress the trace, and add mono's tasks. They are spliced in, as a trace can be too large to parse."""
    with source.open("rb") as trace, gzip.open(target, "wb", _GZIP_LEVEL) as out:
        head = trace.read(_HEADER_BYTES)
        events = re.search(rb'"traceEvents"\s*:\s*\[', head)
        base = re.search(rb'"baseTimeNanoseconds"\s*:\s*(\d+)', head)
        assert events, "torch wrote a trace with no events"
        # Tasks are timed on the monotonic clock, and the trace counts wall-clock time from its base.
        shift = time.time_ns() - time.monotonic_ns() - (int(base[1]) if base else 0)
        track: dict[str, Any] = {"pid": os.getpid(), "tid": _MONO_TRACK}
        added = [{**track, "ph": "M", "name": "thread_name", "args": {"name": "mono"}}]
        for name, start, end in timings:
            microseconds = {"ts": (start + shift) / 1e3, "dur": (end - start) / 1e3}
            added.append({**track, "ph": "X", "cat": "mono", "name": name, **microseconds})
        out.write(head[: events.end()] + json.dumps(added)[1:-1].encode() + b"," + head[events.end() :])
        shutil.copyfileobj(trace, out)
