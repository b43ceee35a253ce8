"""Run a cell: start each variant, load it at each concurrency, and judge the figures."""

import contextlib
import functools
import logging
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from atomlike import envs, machine
from atomlike.bench import gates, summary
from atomlike.bench.accuracy import lm_eval_folder
from atomlike.bench.cell import Cell
from atomlike.bench.paired import turn_orders
from atomlike.bench.results import CellResult, GateResult, Run, read_result, write_result
from atomlike.bench.scrape import server_figures
from atomlike.bench.settings import Workload
from atomlike.bench.sharegpt import read_sharegpt
from atomlike.bench.variant import Round, RunningVariant, start_variant
from atomlike.bench.vocabulary import Vocabulary
from atomlike.bench.workloads import make_conversations
from atomlike.deploy.launch import missing_hardware
from atomlike.deploy.recipe import Recipe
from atomlike.errors import ConfigError, EngineError

logger = logging.getLogger(__name__)


async def run_cell(cell: Cell, out: Path, baselines: Path, *, record: bool) -> CellResult:
    """Run a cell. With `record`, a result that passes its other gates becomes the baseline."""
    result = _blank_result(cell)
    if not cell.spec.rehearse:
        result.reason = next(filter(None, map(missing_hardware, cell.recipes.values())), "")
    if result.reason:
        return result
    try:
        _check_inputs(cell)
        names = list(cell.recipes)
        for together in [names] if cell.spec.rounds > 1 else [[name] for name in names]:
            await _run_together(cell, together, result, out)
    except (ConfigError, EngineError) as error:
        result.status, result.reason = "failed", str(error)
        return result

    result.gates = list(gates.judge(cell.spec.gates, result))
    if cell.spec.gates.baseline is not None:
        result.gates += _baseline_results(cell, result, baselines / f"{result.name}.json", record=record)
    result.status = (
        "failed" if any(gate_result.status == "failed" for gate_result in result.gates) else "passed"
    )
    if record and cell.spec.gates.baseline is not None and result.status == "passed":
        logger.info("%s: recorded %s", result.name, write_result(result, baselines))
    return result


def _check_inputs(cell: Cell) -> None:
    """Check the workload and the GSM8K inputs before the model loads, which can take an hour."""
    workload = cell.spec.workload
    if workload.dataset_path and not Path(workload.dataset_path).exists():
        raise ConfigError(f"there is no file {workload.dataset_path}; put it there, or give --dataset-path")
    if workload.dataset_name == "sharegpt" and workload.dataset_path:
        # The file is only read, because the model's tokenizer decides which conversations fit.
        read_sharegpt(Path(workload.dataset_path))
    else:
        make_conversations(replace(workload, num_prompts=1), Vocabulary([0]))
    if gate := cell.spec.gates.gsm8k:
        lm_eval_folder()
        if gate.data and not gate.data.is_file():
            raise ConfigError(f"the gsm8k gate's data, {gate.data}, is not a file")


def _baseline_results(cell: Cell, result: CellResult, path: Path, *, record: bool) -> list[GateResult]:
    assert cell.spec.gates.baseline is not None
    if record:
        return [GateResult("baseline", path.name, "not run", "this run records the baseline")]
    try:
        return list(gates.against_baseline(cell.spec.gates.baseline, result, read_result(path)))
    except ConfigError as error:
        return [GateResult("baseline", path.name, "failed", f"{error}; store a baseline with --record")]


def _blank_result(cell: Cell) -> CellResult:
    control = next(iter(cell.recipes.values()))
    usual = asdict(Workload())
    workload = {key: value for key, value in asdict(cell.spec.workload).items() if value != usual[key]}
    if cell.spec.workload.dataset_path:  # The checkout's location must not make a baseline differ.
        workload["dataset_path"] = Path(cell.spec.workload.dataset_path).name
    plain = {"decode_load": 0, "warm_pass": False, "rounds": 1}
    workload |= {key: value for key in plain if (value := getattr(cell.spec, key)) != plain[key]}
    return CellResult(
        name=cell.spec.name,
        description=cell.spec.description,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=machine.describe_cpu(),
        model=control.model.name + (" (rehearsed: tiny and random)" if cell.spec.rehearse else ""),
        device="cpu" if cell.spec.rehearse else control.hardware.device,
        workload=workload,
        variants={name: _difference(recipe, control) for name, recipe in cell.recipes.items()},
        forced_acceptance_length={
            name: length
            for name, recipe in cell.recipes.items()
            if (length := recipe.forced_acceptance_length)
        },
    )


def _difference(recipe: Recipe, control: Recipe) -> str:
    model = "@".join(filter(None, (recipe.model.name, recipe.model.revision)))
    changes = [f"model={model}"] if recipe.model != control.model else []
    for key, value in asdict(recipe.router).items():
        if value != getattr(control.router, key):
            changes.append(f"{'router' if key == 'kind' else key}={value}")
    for name, role in recipe.roles.items():
        theirs = control.roles[name]
        before = theirs.flags | theirs.tiers | theirs.switches | theirs.env
        for key, value in (role.flags | role.tiers | role.switches | role.env).items():
            if key not in before or value != before[key]:
                text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
                changes.append(f"{key.removeprefix(envs.PREFIX)}={text}")
    return " ".join(dict.fromkeys(changes))


async def _run_together(cell: Cell, variants: list[str], result: CellResult, out: Path) -> None:
    """Start these variants, and measure one at a time."""
    async with contextlib.AsyncExitStack() as stack:
        running = []
        for variant in variants:
            logger.info("%s: starting the variant %s", result.name, variant)
            file = (out / f"{result.name}.{variant}.log").open("w", buffering=1, encoding="utf-8")
            log = functools.partial(print, file=stack.enter_context(file))
            running.append(await stack.enter_async_context(start_variant(cell, variant, log)))
        for concurrency in cell.spec.concurrency:
            rounds: dict[str, list[Round]] = {variant: [] for variant in variants}
            for number, order in zip(range(cell.spec.rounds), turn_orders(running), strict=False):
                for each in order:
                    rounds[each.name].append(await each.measure(cell.workload(concurrency, number)))
            result.runs += [_summarize(cell, each, concurrency, rounds[each.name]) for each in running]
        for each in running:
            if gate := cell.spec.gates.gsm8k:
                logger.info("%s: scoring GSM8K", result.name)
                result.gsm8k[each.name] = await each.score(gate, streams=max(cell.spec.concurrency))


def _summarize(cell: Cell, variant: RunningVariant, concurrency: int, rounds: list[Round]) -> Run:
    recipe = variant.deployment.recipe
    devices = summary.Devices(
        recipe.ranks(), recipe.ranks("prefill", "unified"), recipe.ranks("decode", "unified")
    )

    def figures(measured: Round) -> summary.Figures:
        of_clients = summary.summarize(measured.measurement, devices, goodput=cell.spec.workload.goodput)
        return of_clients | server_figures({}, measured.increases)

    whole = Round.pooled(rounds)
    by_round = [figures(measured) for measured in rounds]
    compared = [bound.figure for bound in cell.spec.gates.ratios] if len(rounds) > 1 else []
    return Run(
        variant=variant.name,
        concurrency=concurrency,
        figures=figures(whole),
        ttfts_ms=[round(o.arrivals[0] * 1000, 3) for o in whole.measurement.outcomes if not o.error],
        failures=summary.failures(whole.measurement),
        rounds={figure: [each[figure] for each in by_round] for figure in compared},
    )
