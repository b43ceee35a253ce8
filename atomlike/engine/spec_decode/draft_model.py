"""Drafts with a smaller model, which runs on an executor and in block pools of its own."""

from array import array
from itertools import accumulate

from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.kv_cache.manager import KVCacheManager
from atomlike.engine.sequence import Sequence
from atomlike.protocol.executor import Executor, context_length
from atomlike.protocol.plan import FAILED_TOKEN, ModelRunnerOutput, SamplingExtras


class _Shadow(Sequence):
    """A target sequence as the drafter has it. Up to `committed` it has computed true tokens, and from
    there to `scheduled` its own `drafts`. It samples with the target's settings and random numbers, so the
    two agree wherever their distributions do."""

    __slots__ = ()


class DraftProposer:
    free = False

    def __init__(self, executor: Executor, caching: bool) -> None:
        self._executor = executor
        self._info = executor.info
        self._longest = context_length(self._info)
        self.memory = KVCacheManager(self._info.groups, caching)
        self._lanes = list(reversed(range(self._info.max_num_seqs)))
        self._shadows: dict[Sequence, _Shadow] = {}

    def propose(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        wanted = {}
        for sequence, count in zip(sequences, counts, strict=True):
            count = min(count, self._longest - sequence.known)
            if count > 0 and (shadow := self._follow(sequence)):
                wanted[shadow] = count
        # A long prompt is caught up with over several calls, so that it holds up nobody for long.
        drafting = sorted(wanted, key=lambda shadow: shadow.known - shadow.scheduled)
        while drafting := self._step(drafting):
            drafting = [shadow for shadow in drafting if len(shadow.drafts) < wanted[shadow]]
        shadows = [self._shadows.get(sequence) for sequence in sequences]
        return [list(shadow.drafts) if shadow in wanted and shadow else [] for shadow in shadows]

    def observe(self, step: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """The tokens are all that it needs."""

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            shadow.cache.release()
            self._lanes.append(shadow.lane)

    def close(self) -> None:
        self._executor.close()

    def _follow(self, sequence: Sequence) -> _Shadow | None:
        """Roll the sequence's shadow back to its last true token. None if it cannot draft now."""
        shadow = self._shadows.get(sequence) or self._open(sequence)
        if shadow is None or shadow.committed >= sequence.known:
            return None
        true = array("i", sequence.tokens.packed(shadow.committed, min(shadow.scheduled, sequence.known - 1)))
        kept = next((i for i, token in enumerate(true) if token != shadow.drafts[i]), len(true))
        self._settle(shadow, shadow.committed + kept)
        shadow.known, shadow.drafts = sequence.known, []
        return shadow

    def _open(self, sequence: Sequence) -> _Shadow | None:
        known = sequence.known
        opened = (
            self.memory.open(sequence.tokens, known, known - 1, len(self._shadows)) if self._lanes else None
        )
        if opened is None:
            return None
        shadow = self._shadows[sequence] = _Shadow(sequence.job, sequence.index)
        shadow.tokens, shadow.lane = sequence.tokens, self._lanes.pop()
        shadow.cache, shadow.committed = opened
        shadow.scheduled = shadow.committed
        return shadow

    def _settle(self, shadow: _Shadow, length: int) -> None:
        shadow.cache.settle(length, shadow.scheduled, shadow.tokens if self.memory.caching else None)
        shadow.committed = shadow.scheduled = length

    def _step(self, shadows: list[_Shadow]) -> list[_Shadow]:
        """Run one step, and return the shadows that got a draft from it."""
        step = ScheduledBatch()
        added = [shadow for shadow in shadows if self._add(step, shadow)]
        if not added:
            return []
        self._executor.submit(step.plan())
        tokens, drafted = self._executor.collect().sampled_token_ids, []
        for shadow, samples, after in zip(added, step.num_samples, accumulate(step.num_samples), strict=True):
            if shadow.scheduled <= shadow.known:
                self._settle(shadow, shadow.scheduled)
            if samples and (token := tokens[after - 1]) != FAILED_TOKEN:
                shadow.drafts.append(token)
                drafted.append(shadow)
        return drafted

    def _add(self, step: ScheduledBatch, shadow: _Shadow) -> bool:
        start, cache, drafts = shadow.scheduled, shadow.cache, array("i", shadow.drafts).tobytes()
        end = min(shadow.known + len(shadow.drafts), start + self._info.max_num_batched_tokens - step.rows)
        if end == start or (end := cache.reserve(end)) <= start:
            return False
        samples = int(end >= shadow.known)
        if samples and end - start == 2:  # usual after a round with every draft right
            samples = 2  # only a step that samples every row runs on mono
        if samples and shadow.job.penalized:
            step.extras[len(step.sequences)] = SamplingExtras(
                token_history=shadow.tokens.packed(0, shadow.known) + drafts
            )
        if shadow.drafts:
            step.token_ids.append(shadow.drafts[-1])
        else:
            step.token_ids.frombytes(shadow.tokens.packed(start, end))
        step.add(shadow, end - start, samples)
        if cache.states:
            cache.states.advance(step, [end])
        shadow.describe(step)
        return True
