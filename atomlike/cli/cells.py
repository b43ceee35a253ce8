import argparse
from pathlib import Path

from atomlike.bench import plots
from atomlike.bench.cell import Cell, load_cells
from atomlike.bench.report import write_report
from atomlike.bench.results import CellResult, write_result
from atomlike.bench.runner import run_cell
from atomlike.bench.tables import markdown
from atomlike.deploy.launch import run_until_signal
from atomlike.errors import ConfigError, hint

_INTERRUPTED = 130


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    start = actions.add_parser("run", help="run cells; the status is 1 if one fails", allow_abbrev=False)
    start.add_argument("files", nargs="+", type=Path, metavar="FILE")
    start.add_argument("--out", type=Path, required=True, metavar="DIR", help="for results and logs")
    start.add_argument("--only", action="append", metavar="NAME", help="run just this cell; may repeat")
    start.add_argument("--dataset-path", type=Path, metavar="FILE", help="replaces any cell's dataset-path")
    start.add_argument("--baselines", type=Path, metavar="DIR", help="default: baselines/ beside each FILE")
    start.add_argument("--record", action="store_true", help="store passing results as the new baselines")
    start.add_argument("--require-hardware", action="store_true", help="count a cell not run as a failure")
    report = actions.add_parser("report", help="write DIR/report.html", allow_abbrev=False)
    report.add_argument("folder", type=Path, metavar="DIR")


def run(args: argparse.Namespace) -> int:
    if args.action == "report":
        print(write_report(args.folder))
        return 0
    cells = {cell.spec.name: cell for cell in load_cells(args.files, args.dataset_path)}
    for name in set(args.only or ()) - cells.keys():
        raise ConfigError(f"there is no cell {name!r}{hint(name, cells)}")
    if any(_baselines(cell, args).resolve() == args.out.resolve() for cell in cells.values()):
        raise ConfigError(
            "--out would overwrite the baselines; use another folder, and --record to store them"
        )
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make {args.out}: {error.strerror}") from None
    results = run_until_signal(_run_all([cells[name] for name in args.only or cells], args))
    if results is None:
        return _INTERRUPTED
    acceptable = {"passed"} if args.require_hardware else {"passed", "not run"}
    return 0 if all(result.status in acceptable for result in results) else 1


def _baselines(cell: Cell, args: argparse.Namespace) -> Path:
    return args.baselines or cell.file.parent / "baselines"


async def _run_all(cells: list[Cell], args: argparse.Namespace) -> list[CellResult]:
    results = []
    for cell in cells:
        for stale in "json", "md", "png":  # An earlier run's files must not pass for this run's.
            (args.out / f"{cell.spec.name}.{stale}").unlink(missing_ok=True)
        results.append(await run_cell(cell, args.out, _baselines(cell, args), record=args.record))
        _publish(results[-1], args.out)
    return results


def _publish(result: CellResult, out: Path) -> None:
    path = write_result(result, out)
    if result.runs:
        path.with_suffix(".md").write_text(markdown(result), encoding="utf-8")
        print(markdown(result))
    if result.runs and len(result.variants) > 1:
        path.with_suffix(".png").write_bytes(plots.image(plots.comparison(result), "png"))
    for verdict in result.gates:
        if verdict.status == "failed":
            print(f"failed the {verdict.gate} gate ({verdict.subject}): {verdict.detail}")
    print(f"{result.name}: {result.status}" + (f": {result.reason}" if result.reason else ""), flush=True)
