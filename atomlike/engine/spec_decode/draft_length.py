"""How many drafts pay. That follows from each sequence's acceptance rate, and from what a draft costs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul

USUAL_RATE = 0.7  # of acceptance, until something is known
_ACCEPTANCE_DECAY = 0.9  # the weight that a sequence's earlier results keep at each new one
_TIMING_WEIGHT = 0.2  # the weight of each new timing, once there have been a few
# After a slow spell the cost may be so high that nothing is drafted, and then it is never measured again.
# So each step without drafts moves it this share of the way back to its initial value.
_COST_DECAY = 0.002
_STEPS_PER_BASELINE = 64  # one step in this many has no drafts, so that the time of a plain step stays known
# A draft token's cost, as a share of its sequence's plain step. The cap keeps drafts that are nearly
# certain to be accepted going when the clock is noisy.
_MIN_COST, _MAX_COST = 0.03, 0.8
_COST_MARGIN = 1.1  # near break-even, a noisy acceptance rate loses more than it wins
# A sequence that has stopped drafting tries one draft after this many tokens, and then ever more rarely.
_FIRST_RETRY_GAP, _RETRY_BACKOFF, _LONGEST_RETRY_GAP = 8, 4, 256
_RETRY_SHARE = 0.01  # it waits longer, if a retry would take more than this share of the time
_ACCEPTED_TO_EARN_RETRY = 4  # with this many recently accepted drafts, the gap starts again from the first


def best_length(acceptance_rate: float, cost: float, max_length: int) -> int:
    """The number of drafts that gives the most tokens per unit of time. A plain step takes one unit."""
    length, expected_tokens, next_accepted = 0, 1.0, acceptance_rate
    while length < max_length and next_accepted * (1 + length * cost) > expected_tokens * cost:
        length, expected_tokens = length + 1, expected_tokens + next_accepted
        next_accepted *= acceptance_rate
    return length


def confident_lengths(confidences: Sequence[Sequence[float]], cost: float) -> list[int]:
    """`best_length` for a batch in which every draft has a chance of its own, given those before it."""
    lengths = [0] * len(confidences)
    expected_tokens = time = float(len(confidences))
    chances = [(chance, i) for i, each in enumerate(confidences) for chance in accumulate(each, mul)]
    for chance, sequence in sorted(chances, reverse=True):
        if chance * time <= expected_tokens * cost:
            break
        lengths[sequence] += 1
        expected_tokens, time = expected_tokens + chance, time + cost
    return lengths


class Acceptance:
    """How one sequence's recent drafts have fared."""

    def __init__(self, temperature: float, num_tokens: int, rate: float = USUAL_RATE) -> None:
        # Above a temperature of 1, sampling seldom picks the likeliest token, so fewer drafts match.
        self._initial_rate = rate / max(temperature, 1) ** 2
        self._accepted, self._drafted = 2 * self._initial_rate, 2.0  # both counts decay
        self._max_length = 1  # it grows with each accepted draft, so that a poor drafter wastes little
        self._retry_gap, self._retry_at = _FIRST_RETRY_GAP, 0
        self.unverified: tuple[int, int] | None = None  # (index in the output, token) of a draft not run
        # The sequence's `num_tokens` just after drafts were last verified, and last accepted.
        self.verified_at, self.accepted_at = 0, num_tokens

    @property
    def rate(self) -> float:
        return self._accepted / self._drafted

    def record_step(self, num_drafted: int, num_accepted: int) -> None:
        """The drafts after the first rejected one say nothing, because they followed a wrong token."""
        for accepted in [True] * num_accepted + [False] * (num_accepted < num_drafted):
            self.record(accepted)

    def record(self, accepted: bool) -> None:
        self._accepted = self._accepted * _ACCEPTANCE_DECAY + accepted
        self._drafted = self._drafted * _ACCEPTANCE_DECAY + 1
        self._max_length += 2 * accepted
        if self._accepted >= _ACCEPTED_TO_EARN_RETRY:
            self._retry_gap = _FIRST_RETRY_GAP

    def length(self, cost: float, limit: int) -> int:
        return best_length(self.rate, cost * _COST_MARGIN, min(limit, self._max_length))

    def length_or_retry(self, cost: float, limit: int, num_tokens: int, catches_up: bool = False) -> int:
        """With `catches_up`, a retry must first compute all the tokens since the last draft. So it comes
        soon, and only if a new sequence would draft."""
        if length := self.length(cost, limit):
            self._retry_at = 0
            return length
        if catches_up and not best_length(self._initial_rate, cost * _COST_MARGIN, 1):
            self._retry_at = 0
            return 0
        gap = self._retry_gap if catches_up else max(self._retry_gap, int(cost / _RETRY_SHARE))
        self._retry_at = self._retry_at or num_tokens + gap
        return int(num_tokens >= self._retry_at)

    def spend_retry(self, is_last: bool) -> None:
        """Drafts have been asked for. If that was a retry, its result will outweigh all earlier ones."""
        if self._retry_at:
            self._accepted, self._drafted, self._retry_at = self.rate, 1.0, 0
            longer = min(self._retry_gap * _RETRY_BACKOFF, _LONGEST_RETRY_GAP)
            self._retry_gap = sys.maxsize if is_last else longer


@dataclass
class StepTiming:
    """What steps cost at about one batch size."""

    initial_cost: float
    cost: float
    plain_s: float = 0.0  # per sequence, in a step with no drafts
    steps_since_plain: int = _STEPS_PER_BASELINE
    num_costs: int = 1  # that have been averaged, the initial one included

    @property
    def needs_plain_step(self) -> bool:
        return self.steps_since_plain >= _STEPS_PER_BASELINE

    def record(self, seconds: float, num_sequences: int, num_drafts: float) -> None:
        if not num_drafts:
            seconds /= num_sequences
            # Noise only ever slows a step down, so a quicker timing is believed at once.
            averaged = self.plain_s + _TIMING_WEIGHT * (seconds - self.plain_s)
            self.plain_s = min(seconds, averaged) if self.plain_s else seconds
            self.steps_since_plain = 0
            self.cost += _COST_DECAY * (min(self.initial_cost, self.cost) - self.cost)
        elif self.plain_s:
            cost = min(max((seconds / self.plain_s - num_sequences) / num_drafts, _MIN_COST), _MAX_COST)
            self.num_costs += 1
            self.cost += max(_TIMING_WEIGHT, 1 / self.num_costs) * (cost - self.cost)
            self.steps_since_plain += 1
