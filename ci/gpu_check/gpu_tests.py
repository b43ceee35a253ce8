"""`pytest -m gpu` over some files, in several processes, with a summary even when told to end early.

pytest-xdist may not be installed, and it would go on handing tests to a process whose card has faulted.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from atomlike import envs
from ci.gpu_check.steps import NOTHING_TO_RUN

_SHOWN = 12  # failures that are printed in full; the others get a line each
_DETAIL_CHARACTERS = 2500


def _start(folder: Path, files: list[str], number: int) -> subprocess.Popen[bytes]:
    flags = ["-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler"]
    flags += ["-p", "ci.gpu_check.plugin", f"--meet-in={folder}", f"--basetemp={folder / f'tmp{number}'}"]
    # The tests choose their servers' ports by pytest-xdist's name for the process.
    environment = envs.for_child({"PYTEST_XDIST_WORKER": f"gw{number}", "OMP_NUM_THREADS": "1"})
    with (folder / f"{number}.log").open("wb") as log:
        command = [sys.executable, "-m", "pytest", *flags, *files]
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def _work_through(folder: Path, files: list[str], count: int) -> None:
    """A process that crashes is replaced, unless no test has been taken since it started."""

    def taken() -> int:
        return len(list(folder.glob("*.claim")))

    running = {number: (_start(folder, files, number), 0) for number in range(count)}
    while running:
        time.sleep(0.2)
        for number, (process, before) in list(running.items()):
            if process.poll() is None:
                continue
            del running[number]
            if before < (now := taken()) < len(json.loads((folder / "tests.json").read_text())["names"]):
                running[number] = _start(folder, files, number), now


def _results(folder: Path, cut: bool) -> dict[str, tuple[str, str]]:
    """Each test's status and detail."""
    listing = json.loads((folder / "tests.json").read_text())
    results = {name: ("failed", error) for name, error in listing["uncollected"].items()}
    for index, name in enumerate(listing["names"]):
        result, claim = folder / f"{index}.json", folder / f"{index}.claim"
        if result.exists():
            results[name] = tuple(json.loads(result.read_text()))
        elif not claim.exists():
            results[name] = "not reached", ""
        elif cut and "Fatal Python error" not in claim.read_text():
            results[name] = "unfinished", "".join(claim.read_text().splitlines(keepends=True)[:7])
        else:
            stack = "".join(claim.read_text().splitlines(keepends=True)[:14])
            results[name] = "failed", f"{stack}Its process died."
    return results


def _summarize(folder: Path, cut: bool) -> int:
    if not (folder / "tests.json").exists():
        print((folder / "0.log").read_text(errors="replace"), "pytest did not finish collecting the tests.")
        return 1
    results, by_test = _results(folder, cut), defaultdict[str, Counter[str]](Counter)
    for name, (status, _) in results.items():
        by_test[name.partition("[")[0]][status] += 1
    for test, counts in sorted(by_test.items()):
        print(f"{test}: {_tally(counts)}")
    for reason, count in Counter(
        detail for status, detail in results.values() if status == "skipped"
    ).items():
        print(f"\n{reason} ({count} tests)")
    for wanted in ("failed", "unfinished"):
        some = [(name, detail) for name, (status, detail) in results.items() if status == wanted]
        for index, (name, detail) in enumerate(some):
            errors = [line for line in detail.splitlines() if line.startswith("E ")]
            shown = detail[-_DETAIL_CHARACTERS:] if index < _SHOWN else "".join(errors[:1])[:200]
            print(f"\n{wanted.upper()} {name}\n{shown}")
    total = sum(by_test.values(), Counter[str]())
    print(f"\nTests: {_tally(total) or 'none'}.", flush=True)
    if total.keys() - {"passed", "skipped"}:
        return 1
    return 0 if total["passed"] else NOTHING_TO_RUN


def _tally(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--processes", type=int, default=1)
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-tests-", ignore_cleanup_errors=True) as name:
        try:
            _work_through(Path(name), args.files, args.processes)
        except KeyboardInterrupt:
            time.sleep(0.3)  # the signal went to the whole group, and the others are writing their stacks
            return _summarize(Path(name), cut=True)
        return _summarize(Path(name), cut=False)


if __name__ == "__main__":
    sys.exit(main())
