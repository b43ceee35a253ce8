"""Checks this machine's GPU with no network, and writes one report. See docs/gpu-check.md."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from atomlike import envs, machine
from atomlike.doctor.presets import PRESETS
from atomlike.errors import ConfigError
from ci.gpu_check import ROOT, model, needs, steps
from ci.gpu_check.report import Report, section
from ci.gpu_check.steps import Outcome, Step

# Each step's seconds, in the order in which they run. Time that one does not use passes to the next. The
# first three compile mostly the same kernels, and the tests come last because they can use any time left.
_SHARES = {"doctor": 110, "serve": 110, "benchmark": 60, "tests": 150}
_SURVEY_SHARE = 0.15  # of the whole time; torch can be slow to import in a cold container
_ASSUMED_FREE_BYTES = 16 << 30  # on a card that the survey could not describe
_MOST_PROCESSES = 14  # the tests have this many ranges of ports
_PROCESS_BYTES = 3 << 30  # that a test process may take, on the host and again on the card


def _python(*words: object) -> list[str]:
    return [sys.executable, *map(str, words)]


def _environment() -> dict[str, str]:
    path = os.pathsep.join(filter(None, (str(ROOT), envs.foreign("PYTHONPATH"))))
    changes: dict[str, str | None] = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    return envs.for_child(changes | {"ATOMLIKE_API_KEY": None, "ATOM_API_KEY": None})


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=5, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown: git cannot read this copy of the tree"


def _survey(report: Report, seconds: float) -> int | None:
    """Add the card and the versions to the report. Return the card's free bytes, or None if there is none."""
    module = "ci.gpu_check.survey"
    step = Step("find the card", _python("-m", module), seconds, missing=needs.missing(module))
    outcome = steps.run(step, time.monotonic() + seconds, _environment())
    if outcome.status != "passed":
        report.outcomes[step.name] = outcome
        return None if step.missing or steps.INTERRUPTED in outcome.note else _ASSUMED_FREE_BYTES
    found = json.loads(next(line for line in outcome.output.splitlines() if line.startswith('{"facts"')))
    report.facts = found["facts"] | report.facts
    if not (found["free_bytes"] or report.emulated):
        note = f"There is no GPU that this torch ({found['facts']['torch']}) can use."
        advice = "ATOMLIKE_EMULATE=gfx950 rehearses this check on the CPU."
        report.outcomes[step.name] = Outcome(step.name, "failed", outcome.seconds, f"{note} {advice}")
        return None
    return int(found["free_bytes"])


def _tests_step(free_bytes: int) -> tuple[Step, list[str]]:
    """The step, and all that any of its files lacks."""
    lacking = {
        f"{module.replace('.', '/')}.py": needs.missing(module, "ci.gpu_check.plugin")
        for module in needs.gpu_test_modules()
    }
    absent = sorted({name for names in lacking.values() for name in names}, key=str.lower)
    files = [file for file, names in lacking.items() if not names]
    room = min(free_bytes, machine.free_memory()) // _PROCESS_BYTES
    processes = max(1, min(_MOST_PROCESSES, machine.usable_cores(), room))
    left_out = " ".join(f"{file} needs {', '.join(names)}." for file, names in lacking.items() if names)
    command = _python("-m", "ci.gpu_check.gpu_tests", "--processes", processes, *files)
    missing = () if files else absent
    return Step("tests", command, _SHARES["tests"], missing=missing, left_out=left_out, sums_up=True), absent


def _model_steps(folder: Path, load: model.Load) -> list[Step]:
    def step(name: str, module: str, arguments: Sequence[object], stages: Mapping[str, str]) -> Step:
        return Step(name, _python("-m", module, *arguments), _SHARES[name], stages, needs.missing(module))

    doctor = {"the machine": "checked memory", "the kernels": "checked linear", "mono": "checked mono"}
    serve = {"sizing the cache": " cache: ", "warming up": "warmed up", "starting": "The server is ready"}
    serve |= {"the request": "The server answered"}
    benchmark = {"starting": ", context ", **{f"{rows} row(s)": f"\n{rows:4}  " for rows in load.rows}}
    return [
        step("doctor", "ci.gpu_check.doctor", [], doctor),
        step("serve", "ci.gpu_check.serve", [folder, *load.server_flags()], serve),
        step("benchmark", "benchmarks.mono", [folder, "--load-dummy", *load.benchmark_flags()], benchmark),
    ]


def _plan(args: argparse.Namespace, report: Report, folder: Path, free_bytes: int) -> list[Step]:
    """The steps that were asked for. What they lack goes in the report, and their model in `folder`."""
    tests, absent = _tests_step(free_bytes)
    every = [*_model_steps(folder, model.EMULATED if report.emulated else model.ON_A_CARD), tests]
    chosen = [step for step in every if step.name in args.only]
    absent = [*(absent if tests in chosen else ()), *(name for step in chosen for name in step.missing)]
    for step in chosen:
        if step.missing:
            report.warnings.append(f"The step `{step.name}` cannot run without {', '.join(step.missing)}.")
        elif step.left_out:
            report.warnings.append(f"The step `{step.name}` will leave out some files. {step.left_out}")
    report.warnings += [*needs.remedies(absent), *needs.outdated()]
    if any(step.name in ("serve", "benchmark") and not step.missing for step in chosen):
        config = model.tiny(args.preset) if report.emulated else model.scaled(args.preset, free_bytes)
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        layers = f"{config['num_hidden_layers']} of {PRESETS[args.preset]['num_hidden_layers']} layers"
        report.facts["model"] = f"{args.preset}: {layers}, {config['hidden_size']} wide, with made-up weights"
    return chosen


def run_all(chosen: Sequence[Step], deadline: float, report: Report, out: Path) -> None:
    """One step at a time, so that each has the card to itself. The report on disk is always up to date."""
    report.outcomes |= {
        s.name: Outcome(s.name, "not run", note="The check was stopped first.") for s in chosen
    }
    out.write_text(report.markdown())
    shares = [0 if step.missing else step.seconds for step in chosen]
    scale = (deadline - time.monotonic()) / (sum(shares) or 1)
    for index, step in enumerate(chosen):
        own_deadline = deadline - scale * sum(shares[index + 1 :])
        if not step.missing:
            print(f"Running `{step.name}` for up to {own_deadline - time.monotonic():.0f} s.\n", flush=True)
        outcome = steps.run(step, own_deadline, _environment())
        report.outcomes[step.name] = outcome
        out.write_text(report.markdown())
        if outcome.output:
            print(section(outcome), flush=True)
        if steps.INTERRUPTED in outcome.note:
            return


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check.md", help="the report's file")
    parser.add_argument("--seconds", type=float, default=460, help="for the whole check; default: 460")
    parser.add_argument("--only", nargs="+", choices=_SHARES, default=list(_SHARES), help="run just these")
    parser.add_argument(
        "--preset", choices=PRESETS, default="qwen3-30b-a3b", help="the model to serve and time"
    )
    args, began = parser.parse_args(argv), time.monotonic()
    try:
        report = Report(envs.emulated_arch())
        args.out.parent.mkdir(parents=True, exist_ok=True)
        args.out.write_text("")
    except (ConfigError, OSError) as error:
        parser.error(str(error))
    for number in (signal.SIGTERM, signal.SIGHUP):  # the steps are in sessions of their own, and get neither
        signal.signal(number, signal.default_int_handler)
    switches = [f"{switch.source()}={switch.shown()}" for switch in envs.SWITCHES.values() if switch.source()]
    report.facts = {
        "commit": _commit(),
        "Python": f"{platform.python_version()}, on {machine.usable_cores()} cores",
        "switches": " ".join(switches) or "none",
        "date": time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
    }
    free_bytes = _survey(report, _SURVEY_SHARE * args.seconds)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        chosen = [] if free_bytes is None else _plan(args, report, Path(scratch, args.preset), free_bytes)
        print(report.opening(), flush=True)
        run_all(chosen, began + args.seconds, report, args.out)
    print(f"{report.summary()}\nThe report is in {args.out}.")
    return 0 if report.passed else 1
