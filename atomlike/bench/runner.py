"""Run a cell: start each variant in turn, load it at each concurrency, and judge the figures."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from atomlike import envs, hub, machine
from atomlike.bench import gates, summary
from atomlike.bench.accuracy import lm_eval_folder, score_gsm8k
from atomlike.bench.cell import Cell
from atomlike.bench.client import Client
from atomlike.bench.load import Load
from atomlike.bench.results import CellResult, GateResult, Run, read_result, write_result
from atomlike.bench.scrape import scrape, server_figures
from atomlike.bench.settings import Workload
from atomlike.bench.sharegpt import read_sharegpt
from atomlike.bench.vocabulary import Vocabulary, choose_vocabulary
from atomlike.bench.workloads import make_conversations
from atomlike.deploy.launch import Deployment, launch, missing_hardware, spare_ports
from atomlike.deploy.recipe import Recipe, RestartsSection
from atomlike.errors import ConfigError, EngineError

_LOAD_STREAM = Workload(random_input_len=8, random_output_len=2048, ignore_eos=True)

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
        for variant in cell.recipes:
            logger.info("%s: starting the variant %s", result.name, variant)
            with (out / f"{result.name}.{variant}.log").open("w", buffering=1, encoding="utf-8") as file:
                await _run_variant(cell, variant, result, functools.partial(print, file=file))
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
    return CellResult(
        name=cell.spec.name,
        description=cell.spec.description,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        machine=machine.describe_cpu(),
        model=control.model.name + (" (rehearsed: tiny and random)" if cell.spec.rehearse else ""),
        device="cpu" if cell.spec.rehearse else control.hardware.device,
        workload=workload | ({"decode_load": cell.spec.decode_load} if cell.spec.decode_load else {}),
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
    if recipe.router != control.router:
        changes.append(f"policy={recipe.router.policy}")
    for name, role in recipe.roles.items():
        theirs = control.roles[name]
        before = theirs.flags | theirs.switches | theirs.env
        for key, value in (role.flags | role.switches | role.env).items():
            if key not in before or value != before[key]:
                text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
                changes.append(f"{key.removeprefix(envs.PREFIX)}={text}")
    return " ".join(dict.fromkeys(changes))


async def _run_variant(cell: Cell, variant: str, result: CellResult, log: Callable[[str], None]) -> None:
    async with contextlib.AsyncExitStack() as stack:
        # A restart would hide a crash and spoil the figures, so the first death fails the cell.
        no_restarts = RestartsSection(limit=0)
        recipe = replace(cell.recipes[variant], port=next(spare_ports(stack)), restarts=no_restarts)
        deployment = await stack.enter_async_context(launch(recipe, log, rehearse=cell.spec.rehearse))
        async with Client(deployment.url, _LOAD_STREAM, deployment.api_key) as client:
            model = await client.served_model()
        for concurrency in cell.spec.concurrency:
            measuring = _measure(cell, variant, concurrency, deployment, model)
            result.runs.append(await deployment.watch(measuring))
        if gate := cell.spec.gates.gsm8k:
            logger.info("%s: scoring GSM8K", result.name)
            streams = max(cell.spec.concurrency)
            scoring = score_gsm8k(gate, deployment.url, model, deployment.api_key, streams, log)
            result.gsm8k[variant] = await deployment.watch(scoring)


async def _measure(cell: Cell, variant: str, concurrency: int, deployment: Deployment, model: str) -> Run:
    recipe, workload = deployment.recipe, cell.workload(concurrency)
    checkpoint = str(hub.cached(recipe.model.name, recipe.model.revision) or recipe.model.name)
    vocabulary = choose_vocabulary(checkpoint, None, ids=workload.token_ids, chat=workload.chat)
    async with (
        Client(deployment.url, workload, deployment.api_key) as client,
        _decode_load(deployment, model, vocabulary, cell.spec.decode_load),
    ):
        load = Load(client, model, vocabulary)
        await load.warm_up()
        before = await scrape(deployment.decoders)
        measurement = await load.measure()
        after = await scrape(deployment.decoders)
    devices = summary.Devices(
        recipe.ranks(), recipe.ranks("prefill", "unified"), recipe.ranks("decode", "unified")
    )
    return Run(
        variant=variant,
        concurrency=concurrency,
        figures=summary.summarize(measurement, devices, goodput=workload.goodput)
        | server_figures(before, after),
        ttfts_ms=[round(o.arrivals[0] * 1000, 3) for o in measurement.outcomes if not o.error],
        failures=summary.failures(measurement),
    )


@contextlib.asynccontextmanager
async def _decode_load(
    deployment: Deployment, model: str, vocabulary: Vocabulary, streams: int
) -> AsyncIterator[None]:
    """Keep `streams` long replies running. All of them are decoding when the `with` block starts."""
    errors: list[str] = []

    async def keep_decoding(client: Client, seed: int, decoding: asyncio.Event) -> None:
        [conversation] = make_conversations(replace(_LOAD_STREAM, num_prompts=1, seed=seed), vocabulary)
        while not (error := (await client.send(model, conversation.turns[0], decoding.set)).error):
            pass
        errors.append(error)
        decoding.set()

    async with Client(deployment.url, _LOAD_STREAM, deployment.api_key) as client:
        events = [asyncio.Event() for _ in range(streams)]
        tasks = [asyncio.create_task(keep_decoding(client, *pair)) for pair in enumerate(events)]
        try:
            for event in events:
                await event.wait()
            if not errors:
                yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
    if errors:
        raise EngineError(f"a stream of the decode load failed: {errors[0]}")
