"""A pytest plugin that lets several processes work through one list of GPU tests, most telling first.

They meet in a folder. A process takes test N by creating N.claim, and leaves its result in N.json, so what
was done is known however the processes end.
"""

import faulthandler
import fcntl
import gc
import json
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from _pytest.runner import runtestprotocol

# Serving's own type for every op, and mono for a dense, an MoE and a delta-rule model.
_TELLING = re.compile(r"test_on_a_gpu\[.*bfloat16|[\[-](llama|qwen3_moe|qwen3_next)[\]-]")
_KEPT_BYTES = 1 << 30  # of the card's memory that a process may hold on to between tests
_UNCOLLECTED: dict[str, str] = {}  # the error of each file that pytest could not import


def ranks(names: Sequence[str]) -> list[tuple[int, int]]:
    """Sort keys. First comes one case of every test, then the telling cases, then the others in turns.

    Tests that start a server come last: they are slow, and another step has served a request already.
    """
    turns, keys = Counter[str](), []
    for name in names:
        function = name.partition("[")[0]
        tier = (
            3 if _starts_a_server(name) else 0 if not turns[function] else 1 if _TELLING.search(name) else 2
        )
        keys.append((tier, turns[function]))
        turns[function] += 1
    return keys


def _starts_a_server(name: str) -> bool:
    return "server" in name.partition("[")[0]


class CardLock:
    """Held from a test's first resident launch. Two resident grids on one card could each keep the other's
    workgroups from starting, until both time out. Ordinary kernels finish, so they only delay a grid."""

    def __init__(self, folder: Path) -> None:
        self._file, self._held = (folder / "card.lock").open("w"), False

    def take(self) -> None:
        if not self._held:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._held = True

    def release(self) -> None:
        if self._held:
            _card_works()  # waits for the grids that are still queued
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._held = False

    def guard_mono(self, patch: pytest.MonkeyPatch) -> None:
        """Compiling a resident kernel is most of a test's time, so others may have the card meanwhile."""
        from atomlike.mono.gpu import residency
        from atomlike.mono.gpu.segment import Segment

        launch, build = Segment.__call__, residency.occupancy

        def locked_launch(segment: Segment, rows: int) -> None:
            self.take()
            launch(segment, rows)

        def unlocked_build(*args: Any) -> int:
            self.release()
            return build(*args)

        patch.setattr(Segment, "__call__", locked_launch)
        patch.setattr(residency, "occupancy", unlocked_build)


def _card_works() -> bool:
    """After a stray access, every later call in the process fails too."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _write(path: Path, value: object) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _claimed(items: Sequence[pytest.Item], folder: Path) -> Iterator[tuple[Path, pytest.Item]]:
    """Meanwhile the claim's file gets the stack, if this process crashes or is told to end."""
    for index, item in enumerate(items):
        claim = folder / f"{index}.claim"
        try:
            file = claim.open("x")
        except FileExistsError:
            continue
        with file:
            faulthandler.enable(file, all_threads=False)
            faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)
            yield claim, item
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.disable()


def _result(reports: Sequence[pytest.TestReport]) -> tuple[str, str]:
    for report in reports:
        if report.failed:
            return "failed", f"{report.longreprtext}\n{report.capstderr}{report.caplog}".strip()
    for report in reports:
        if report.skipped:
            return "skipped", report.longrepr[2] if isinstance(report.longrepr, tuple) else report.wasxfail
    return "passed", ""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--meet-in", type=Path, help="the folder that the processes share")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _UNCOLLECTED[report.nodeid] = report.longreprtext


def pytest_runtestloop(session: pytest.Session) -> bool:
    folder = session.config.getoption("--meet-in")
    names = [item.nodeid for item in session.items]
    order = sorted(range(len(names)), key=ranks(names).__getitem__)
    _write(folder / "tests.json", {"names": [names[i] for i in order], "uncollected": _UNCOLLECTED})
    lock = CardLock(folder)
    with pytest.MonkeyPatch.context() as patch:
        if "atomlike.mono.gpu" in sys.modules:
            lock.guard_mono(patch)
        for claim, item in _claimed([session.items[i] for i in order], folder):
            if _starts_a_server(item.nodeid) and "mono" in item.nodeid:  # its grid is in another process
                lock.take()
            status, detail = _result(runtestprotocol(item, log=False))
            lock.release()
            if not (usable := _card_works()) and status != "failed":
                status, detail = "failed", "The card reported a fault after this test."
            _write(claim.with_suffix(".json"), [status, detail])
            if not usable:
                os._exit(1)  # a fresh process takes this one's place
            if torch.cuda.memory_reserved() > _KEPT_BYTES:  # the other processes may need it
                gc.collect()
                torch.cuda.empty_cache()
    return True
