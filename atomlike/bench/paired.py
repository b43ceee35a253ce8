"""Compares two variants that took turns, round by round, so that a machine's drift cancels."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from atomlike.bench.results import Run

T = TypeVar("T")
_CONFIDENCE_PERCENT = 90  # Each end alone then holds with 95% confidence.
_RESAMPLES = 2000


class PairedRatio(NamedTuple):
    """The geometric mean of the rounds' ratios, and its bootstrap confidence interval."""

    mean: float
    low: float
    high: float
    rounds: int

    def __str__(self) -> str:
        interval = f"{_CONFIDENCE_PERCENT}% interval {self.low:.4g} to {self.high:.4g}"
        return f"{self.mean:.4g} ({interval}, {self.rounds} rounds)"


def turn_orders(variants: Sequence[T]) -> Iterator[list[T]]:
    """Yields every order, again and again. In each N rounds, each of N variants takes each place once."""
    first, *others = variants
    for rest in itertools.cycle(itertools.permutations(others)):
        order = [first, *rest]
        for start in range(len(order)):
            yield order[start:] + order[:start]


def paired_ratio(run: Run, control: Run | None, figure: str) -> PairedRatio | None:
    """Returns None unless both runs have the figure above zero in every round."""
    ours, theirs = run.rounds.get(figure, []), control.rounds.get(figure, []) if control else []
    if not ours or len(ours) != len(theirs) or not all(value and value > 0 for value in ours + theirs):
        return None
    logs = np.log(np.array(ours) / np.array(theirs))
    means = np.random.default_rng(0).choice(logs, (_RESAMPLES, len(logs))).mean(axis=1)
    low, high = np.percentile(means, [50 - _CONFIDENCE_PERCENT / 2, 50 + _CONFIDENCE_PERCENT / 2])
    return PairedRatio(float(np.exp(logs.mean())), float(np.exp(low)), float(np.exp(high)), len(logs))
