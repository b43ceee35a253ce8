"""One variant of a cell while its servers are up, and one measured round of the workload on them."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from atomlike import hub
from atomlike.bench import tiers
from atomlike.bench.accuracy import score_gsm8k
from atomlike.bench.cell import Cell, CellSpec, Gsm8k
from atomlike.bench.client import Client
from atomlike.bench.load import Load, Measurement
from atomlike.bench.scrape import Totals, scrape
from atomlike.bench.settings import Workload
from atomlike.bench.summary import failures
from atomlike.bench.vocabulary import Vocabulary, choose_vocabulary
from atomlike.bench.workloads import make_conversations
from atomlike.deploy.launch import Deployment, launch, spare_ports
from atomlike.deploy.recipe import RestartsSection
from atomlike.errors import EngineError

_LOAD_STREAM = Workload(random_input_len=8, random_output_len=2048, ignore_eos=True)
# How long the tiers must have saved nothing: after a warm pass, and before another variant takes its turn.
_QUIET_AFTER_PASS_S, _QUIET_AFTER_TURN_S = 1.0, 0.05


@dataclass(frozen=True)
class Round:
    measurement: Measurement
    increases: Totals  # of the servers' metrics

    @staticmethod
    def pooled(rounds: Sequence["Round"]) -> "Round":
        outcomes = [outcome for each in rounds for outcome in each.measurement.outcomes]
        increases: Counter[str] = Counter()
        for each in rounds:
            increases.update(each.increases)
        return Round(Measurement(outcomes, sum(each.measurement.duration for each in rounds)), increases)


@dataclass(frozen=True)
class RunningVariant:
    name: str
    spec: CellSpec
    deployment: Deployment
    model: str
    vocabulary: Vocabulary
    log: Callable[[str], None]

    async def measure(self, workload: Workload) -> Round:
        return await self.deployment.watch(self._measure(workload))

    async def score(self, gate: Gsm8k, streams: int) -> float:
        url, api_key = self.deployment.url, self.deployment.api_key
        return await self.deployment.watch(score_gsm8k(gate, url, self.model, api_key, streams, self.log))

    async def _measure(self, workload: Workload) -> Round:
        takes_turns = self.spec.rounds > 1
        async with Client(self.deployment.url, workload, self.deployment.api_key) as client:
            load = Load(client, self.model, self.vocabulary, progress=not takes_turns)
            if self.spec.warm_pass:
                await self._warm_pass(load)
            async with _decode_load(self.deployment, self.model, self.vocabulary, self.spec.decode_load):
                await load.warm_up()
                before = await self._totals()
                measurement = await load.measure()
                after = await self._totals()
        if takes_turns:
            await tiers.wait_for_saves(self.deployment, _QUIET_AFTER_TURN_S)
        return Round(measurement, {name: total - before.get(name, 0) for name, total in after.items()})

    async def _warm_pass(self, load: Load) -> None:
        if failed := failures(await load.measure()):
            raise EngineError(f"a request of the warm pass failed: {next(iter(failed))}")
        await tiers.wait_for_saves(self.deployment, _QUIET_AFTER_PASS_S)
        await tiers.empty_pools(self.deployment)
        await asyncio.to_thread(tiers.drop_from_page_cache, self.deployment.recipe)

    async def _totals(self) -> Totals:
        """The metrics of the servers that decode, and the tiers' metrics of the others too."""
        totals = Counter(await scrape(self.deployment.decoders))
        others = await scrape(set(self.deployment.servers) - set(self.deployment.decoders))
        totals.update({name: total for name, total in others.items() if name.startswith("kv_tier_")})
        return totals


@contextlib.asynccontextmanager
async def start_variant(cell: Cell, name: str, log: Callable[[str], None]) -> AsyncIterator[RunningVariant]:
    spec = cell.spec
    async with contextlib.AsyncExitStack() as stack:
        # A restart would hide a crash and spoil the figures, so the first death fails the cell.
        recipe = replace(cell.recipes[name], port=next(spare_ports(stack)), restarts=RestartsSection(limit=0))
        if spec.warm_pass:
            admin = {"enable_admin_routes": True}
            roles = {key: replace(role, flags=role.flags | admin) for key, role in recipe.roles.items()}
            recipe = replace(recipe, roles=roles)
        if not spec.rehearse:  # A rehearsal has a new folder anyway.
            recipe = stack.enter_context(tiers.empty_disk_tiers(recipe))
        deployment = await stack.enter_async_context(launch(recipe, log, rehearse=spec.rehearse))
        async with Client(deployment.url, _LOAD_STREAM, deployment.api_key) as client:
            model = await client.served_model()
        loaded = deployment.recipe.model
        checkpoint = str(hub.cached(loaded.name, loaded.revision) or loaded.name)
        vocabulary = choose_vocabulary(checkpoint, None, ids=spec.workload.token_ids, chat=spec.workload.chat)
        yield RunningVariant(name, spec, deployment, model, vocabulary, log)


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
