"""Drive a workload against a server."""

import asyncio
import contextlib
import resource
import time
from dataclasses import dataclass

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from atomlike.bench.client import Client, RequestResult
from atomlike.bench.vocabulary import Vocabulary
from atomlike.bench.workloads import BenchConversation, make_conversations, make_warmups


@dataclass(frozen=True)
class Measurement:
    outcomes: list[RequestResult]  # one per request, in the workload's order
    duration: float


class Load:
    """A workload's requests, ready to send: first `warm_up`, then `measure`."""

    def __init__(self, client: Client, model: str, vocabulary: Vocabulary, *, progress: bool = True) -> None:
        self._client, self._model, self._progress = client, model, progress
        self._conversations = make_conversations(client.workload, vocabulary)
        self._warmups = make_warmups(client.workload, vocabulary, like=self._conversations[0].turns[0])
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Each stream needs a socket, and the usual limit is 1,024 open files.
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    async def warm_up(self) -> None:
        if self._warmups:
            await self._drive(self._warmups, "warming up")

    async def measure(self) -> Measurement:
        return await self._drive(self._conversations, "measuring")

    async def _drive(self, conversations: list[BenchConversation], label: str) -> Measurement:
        semaphore = asyncio.Semaphore(self._client.workload.max_concurrency or len(conversations))
        bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Console(stderr=True),
            refresh_per_second=2,
            disable=not self._progress,
        )
        task = bar.add_task(label, total=sum(len(conversation.turns) for conversation in conversations))

        async def send_turns(conversation: BenchConversation) -> list[RequestResult]:
            await asyncio.sleep(began + conversation.arrival - time.perf_counter())
            outcomes = []
            async with semaphore:
                for turn in conversation.turns:
                    outcomes.append(await self._client.send(self._model, turn))
                    bar.advance(task)
            return outcomes

        with bar:
            began = time.perf_counter()
            results = await asyncio.gather(*map(send_turns, conversations))
            duration = time.perf_counter() - began
        return Measurement([outcome for outcomes in results for outcome in outcomes], duration)
