"""The requests of each workload, all made before the clock starts."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from atomlike.bench.settings import Workload
from atomlike.bench.sharegpt import sample_exchanges
from atomlike.bench.vocabulary import Content, Vocabulary
from atomlike.errors import ConfigError

_DEFAULT_PROMPTS = 1000
_TRACE_BLOCK_TOKENS = 512
_MEASURED, _WARM_UP, _TRACE_BLOCKS = range(3)  # separate random streams


class Passage(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: Content
    tokens: int


@dataclass(frozen=True)
class BenchTurn:
    """One request. Prompts that share a prefix share its passages, so a long history is stored once."""

    passages: tuple[Passage, ...]
    output_len: int

    @property
    def input_len(self) -> int:
        return sum(passage.tokens for passage in self.passages)


@dataclass(frozen=True)
class BenchConversation:
    """Turns that are sent one after another, beginning `arrival` seconds into the run."""

    arrival: float
    turns: list[BenchTurn]


class TraceRecord(Struct):
    timestamp: Annotated[float, Meta(ge=0)]  # milliseconds
    input_length: Annotated[int, Meta(ge=1, lt=2**31)]
    output_length: Annotated[int, Meta(ge=0, lt=2**31)]
    # There is one id for each block, and equal ids mean equal text.
    hash_ids: list[Annotated[int, Meta(ge=0)]]


def make_conversations(workload: Workload, vocabulary: Vocabulary) -> list[BenchConversation]:
    if (workload.dataset_name in ("mooncake", "sharegpt")) != (workload.dataset_path is not None):
        raise ConfigError("--dataset-name mooncake or sharegpt and --dataset-path go together")
    if workload.dataset_name == "mooncake":
        if workload.request_rate != math.inf:
            raise ConfigError("a trace has its own arrival times; use --trace-time-scale, not --request-rate")
        return _replay(read_trace(Path(workload.dataset_path or "")), workload, vocabulary)
    rng = np.random.default_rng([workload.seed, _MEASURED])
    if workload.dataset_name == "sharegpt":
        exchanges = sample_exchanges(workload, workload.num_prompts or _DEFAULT_PROMPTS, vocabulary, rng)
        drawn = [[BenchTurn((Passage("user", e.prompt, e.input_len),), e.output_len)] for e in exchanges]
    else:
        drawn = list(_draw_conversations(workload, vocabulary, rng))
    gaps = rng.gamma(workload.burstiness, 1 / (workload.request_rate * workload.burstiness), len(drawn))
    return [
        BenchConversation(float(at), turns)
        for at, turns in zip(np.cumsum(gaps) - gaps[0], drawn, strict=True)
    ]


def make_warmups(workload: Workload, vocabulary: Vocabulary, like: BenchTurn) -> list[BenchConversation]:
    """Make requests of the size of `like` with other text, so that the measured ones get no prefix hits."""
    rng = np.random.default_rng([workload.seed, _WARM_UP])
    prompts = [vocabulary.draw(rng, like.input_len) for _ in range(workload.num_warmups)]
    return [
        BenchConversation(0, [BenchTurn((Passage("user", prompt, like.input_len),), like.output_len)])
        for prompt in prompts
    ]


def _draw_conversations(
    workload: Workload, vocabulary: Vocabulary, rng: np.random.Generator
) -> Iterator[list[BenchTurn]]:
    """Yield each conversation's turns. A request of the random workload is a conversation of one turn."""

    def passage(role: Literal["system", "user", "assistant"], tokens: int) -> tuple[Passage, ...]:
        return (Passage(role, vocabulary.draw(rng, tokens), tokens),) if tokens else ()

    def vary(length: int) -> int:
        shortest = max(1, int(length * (workload.random_range_ratio or 1)))
        return int(rng.integers(shortest, length + 1))

    agentic = workload.dataset_name == "agentic"
    turns_each, context_len = (workload.agentic_turns, workload.agentic_context_len) if agentic else (1, 0)
    total = workload.num_prompts or _DEFAULT_PROMPTS
    prefix = passage("system", workload.random_prefix_len)
    for sent in range(0, total, turns_each):
        history = prefix + passage("user", context_len)
        turns: list[BenchTurn] = []
        for _ in range(min(turns_each, total - sent)):
            # A stand-in for the last reply, so that every run and every server gets the same prompts.
            history += passage("assistant", turns[-1].output_len) if turns else ()
            history += passage("user", vary(workload.random_input_len))
            turns.append(BenchTurn(history, vary(workload.random_output_len)))
        yield turns


def read_trace(path: Path) -> list[TraceRecord]:
    """The records of a Mooncake trace, in order of arrival."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {error}") from None
    records = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = msgspec.json.decode(line, type=TraceRecord, strict=False)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{path}:{number}: {error}; expected one request a line") from None
        blocks = math.ceil(record.input_length / _TRACE_BLOCK_TOKENS)
        if len(record.hash_ids) != blocks:
            raise ConfigError(
                f"{path}:{number}: input_length {record.input_length} needs {blocks} hash_ids, "
                f"one per {_TRACE_BLOCK_TOKENS} tokens, not {len(record.hash_ids)}"
            )
        records.append(record)
    if not records:
        raise ConfigError(f"{path} holds no requests")
    return sorted(records, key=lambda record: record.timestamp)


def _replay(
    records: list[TraceRecord], workload: Workload, vocabulary: Vocabulary
) -> list[BenchConversation]:
    @functools.cache
    def block(hash_id: int, tokens: int) -> Passage:
        rng = np.random.default_rng([workload.seed, _TRACE_BLOCKS, hash_id])
        return Passage("user", vocabulary.draw(rng, tokens), tokens)

    def scaled(length: int) -> int:
        return max(1, round(length * workload.trace_length_scale))

    if (workload.num_prompts or 0) > len(records):
        raise ConfigError(f"--num-prompts is {workload.num_prompts}, but the trace has {len(records)}")
    conversations = []
    for record in records[: workload.num_prompts]:
        # Blocks are scaled with the prompt, which keeps the share of it that is a repeated prefix.
        ends = [*range(_TRACE_BLOCK_TOKENS, record.input_length, _TRACE_BLOCK_TOKENS), record.input_length]
        sizes = np.diff([0, *map(scaled, ends)]).tolist()
        passages = tuple(block(*pair) for pair in zip(record.hash_ids, sizes, strict=True) if pair[1])
        arrival = (record.timestamp - records[0].timestamp) / 1000 * workload.trace_time_scale
        conversations.append(BenchConversation(arrival, [BenchTurn(passages, scaled(record.output_length))]))
    return conversations
