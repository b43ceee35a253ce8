"""From logits to tokens and logprobs. Nothing here waits for the device until a result is read."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from atomlike.ops.ops import Ops
from atomlike.protocol.plan import (
    Logprobs,
    ModelRunnerOutput,
    Plan,
    SampledToken,
    SamplingExtras,
    SamplingMetadata,
)
from atomlike.worker.input_batch import Send

_WORD = (1 << 64) - 1
_NO_EXTRA = SamplingExtras()
SETTINGS = 5  # floats a row; `Sample` lists them

# Draws from a step's logits as they are, given each row's settings.
Shortcut = Callable[[list[tuple[float, ...]]], list[int]]


def _scramble(value: int) -> int:
    """SplitMix64's finalizer."""
    value = (value + 0x9E3779B97F4A7C15) & _WORD
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


def uniform(seed: int, choice: int, position: int) -> float:
    """The draw in [0, 1) for one token. It keeps no state, so any server can resume a stream."""
    return (_scramble(_scramble(seed) ^ (choice << 32 | position)) >> 40) / (1 << 24)


class _Row(NamedTuple):
    seat: SamplingMetadata
    position: int  # of the token to be drawn
    stops_masked: bool
    history: bytes | None
    mask: bytes | None

    @property
    def adjusted(self) -> bool:
        return bool(self.history or self.mask or self.stops_masked or self.seat.logit_bias)


@dataclass
class Scores:
    """Logprobs of some rows, still on the device."""

    chosen: Tensor
    top_ids: Tensor
    top: Tensor

    def read(self) -> Iterator[Logprobs]:
        return map(Logprobs, self.chosen.tolist(), self.top_ids.tolist(), self.top.tolist())


@dataclass
class Draw:
    """A step's answers, still on the device."""

    tokens: Tensor | None = None  # the plan's sampled rows, then two for each of `both_ways`
    scores: list[tuple[list[int], Scores]] = field(default_factory=list)  # with indices into `tokens`
    prompt_scores: list[tuple[int, Scores]] = field(default_factory=list)  # with a sequence index
    both_ways: list[int] = field(default_factory=list)
    mono: bool = False
    known: list[int] = field(default_factory=list)  # in place of `tokens`, when they are on the host already

    def read(self) -> ModelRunnerOutput:
        tokens = self.known if self.tokens is None else self.tokens.tolist()
        logprobs = {
            i: score for rows, some in self.scores for i, score in zip(rows, some.read(), strict=True)
        }
        prompts: dict[int, list[Logprobs]] = {}
        for sequence, some in self.prompt_scores:
            prompts.setdefault(sequence, []).extend(some.read())
        both_ways = {}
        for sequence in reversed(self.both_ways):
            allowed, masked = (SampledToken(tokens.pop(), logprobs.pop(len(tokens), None)) for _ in range(2))
            both_ways[sequence] = masked, allowed
        return ModelRunnerOutput(
            sampled_token_ids=tokens,
            mono=self.mono,
            logprobs=logprobs,
            prompt_logprobs=prompts,
            first_token_pairs=both_ways,
        )


class Sampler:
    def __init__(self, ops: Ops, send: Send) -> None:
        self._ops, self._send = ops, send
        self._seats: dict[int, SamplingMetadata] = {}

    def seat(self, seats: Sequence[SamplingMetadata]) -> None:
        for seat in seats:
            self._seats[seat.req_pool_idx] = seat

    def draw(self, plan: Plan, logits: Tensor, shortcut: Shortcut | None = None) -> Draw:
        """`logits` has the plan's sampled rows, and is left as it is."""
        rows, draw = list(self._rows(plan)), Draw()
        if shortcut and not (plan.extras or any(r.adjusted or r.seat.logprobs is not None for r in rows)):
            draw.known = shortcut([_settings(row) for row in rows])
            return draw
        draw.both_ways = [sequence for sequence, extra in plan.extras.items() if extra.first_token_pair]
        if draw.both_ways:
            ends = np.cumsum(plan.num_samples)
            again = [int(ends[sequence]) - 1 for sequence in draw.both_ways]
            rows += [rows[row]._replace(stops_masked=masked) for row in again for masked in (True, False)]
            logits = torch.cat((logits, logits[self._send(np.repeat(again, 2))]))
        settings = np.array([_settings(row) for row in rows], np.float32)
        draw.tokens = self._ops.sample(self._adjusted(logits, rows), self._send(settings))
        asking: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            if row.seat.logprobs is not None:
                asking.setdefault(row.seat.logprobs, []).append(index)
        for alternatives, indices in asking.items():  # by count, so that ties fall the same in any batch
            some = self._send(np.array(indices))
            draw.scores.append((indices, self.score(logits[some], draw.tokens[some], alternatives)))
        return draw

    def score(self, logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
        total = self._ops.log_sum_exp(logits)[:, None]
        chosen = logits.gather(1, tokens.long().clamp(min=0)[:, None])
        top = logits.topk(min(alternatives, logits.shape[1]))
        return Scores((chosen - total)[:, 0], top.indices, top.values - total)

    def _rows(self, plan: Plan) -> Iterator[_Row]:
        for sequence, lane in enumerate(plan.req_pool_indices):
            extra, samples = plan.extras.get(sequence, _NO_EXTRA), plan.num_samples[sequence]
            first = plan.start_positions[sequence] + plan.query_lens[sequence] - samples + 1
            for position in range(first, first + samples):
                seat, mask = (
                    self._seats[lane],
                    extra.grammar_bitmasks[position - first] if extra.grammar_bitmasks else None,
                )
                yield _Row(seat, position, position < seat.stops_allowed_from, extra.token_history, mask)

    def _adjusted(self, logits: Tensor, rows: Sequence[_Row]) -> Tensor:
        """The logits after penalties, bias and masks."""
        special = [i for i, row in enumerate(rows) if row.adjusted]
        if special:
            logits = logits.clone()
        for index in special:
            row, values = rows[index], logits[index]
            if row.history:
                self._penalize(values, row.seat, np.frombuffer(row.history, np.int32, row.position))
            if bias := row.seat.logit_bias:
                values[self._send(np.array(list(bias)))] += self._send(
                    np.array(list(bias.values()), np.float32)
                )
            if row.stops_masked and row.seat.stop_ids:
                values.index_fill_(0, self._send(np.array(row.seat.stop_ids)), -math.inf)
            if row.mask:
                allowed = np.unpackbits(
                    np.frombuffer(row.mask, np.uint8), count=len(values), bitorder="little"
                )
                values.masked_fill_(self._send(allowed == 0), -math.inf)
        return logits

    def _penalize(self, logits: Tensor, seat: SamplingMetadata, history: np.ndarray) -> None:
        if seat.repetition_penalty != 1:
            seen = self._send(np.flatnonzero(np.bincount(history)))
            values, limit = logits[seen], torch.finfo(torch.float32).max
            penalized = torch.where(
                values > 0, values / seat.repetition_penalty, values * seat.repetition_penalty
            )
            logits[seen] = penalized.clamp(-limit, limit)
        if seat.presence_penalty or seat.frequency_penalty:
            ids, counts = np.unique(history[seat.prompt_len :], return_counts=True)
            cost = seat.presence_penalty + seat.frequency_penalty * counts
            logits[self._send(ids.astype(np.int64))] -= self._send(cost.astype(np.float32))


def _settings(row: _Row) -> tuple[float, ...]:
    seat = row.seat
    drawn = uniform(seat.seed, seat.choice, row.position) if seat.temperature else 0.0
    return seat.temperature, seat.top_k, seat.top_p, seat.min_p, drawn
