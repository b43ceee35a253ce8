"""Requests and step results in; steps and deltas out. Nothing here waits."""

import math
import time
from collections.abc import Callable
from typing import Any

from atomlike.config import EngineConfig
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.output import OutputBuffer, extend
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import PARENT, Sequence, SequenceGroup, SequenceStatus
from atomlike.engine.spec_decode.speculator import Proposer, Speculator
from atomlike.engine.structured_output.grammar import Matcher
from atomlike.engine.transfers import Transfers, first_token
from atomlike.errors import RequestError
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import AddRequest, EngineCoreOutputs
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import FirstTokenPair, KVConnector, Landed, LoadFailed, TransferEvent
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.plan import FAILED_TOKEN, Logprobs, ModelRunnerOutput, SampledToken

_NOT_FINITE = "the model's logits were not finite, or the masks left no token"
_QUARANTINED = "there is no room in the KV cache: a silent prefill server may still write to its blocks"
_QUARANTINE_PATIENCE_S = 10.0


class EngineCore:
    def __init__(
        self,
        config: EngineConfig,
        info: WorkerInfo,
        board: SharedStats,
        send: Callable[[EngineCoreOutputs], None],
        connector: KVConnector | None = None,
        proposer: Proposer | None = None,
        early_t0: bool = False,
    ) -> None:
        self.info = info
        self.board = board
        self.jobs: dict[int, SequenceGroup] = {}
        self.scheduler = Scheduler(info, config.enable_prefix_caching, speculating=proposer is not None)
        self.outbox = OutputBuffer(board)
        self.transfers = Transfers(config.kv_transfer_config, connector, self.scheduler, board)
        self.speculator = None
        if proposer:
            self.speculator = Speculator(proposer, config.num_speculative_tokens, self.scheduler, info)
        self._send = send
        self._early_t0 = early_t0
        self._stride = math.gcd(self.scheduler.memory.stride, config.block_size)  # suits a drafter's too
        self._unstarted: set[int] = set()
        self._stuck_since: float | None = None
        board.values[metrics.BLOCKS] = sum(group.blocks for group in info.groups)

    def open(self, add: AddRequest) -> SequenceGroup:
        """Take a request in, or raise RequestError. It runs once `start` has its grammar, if any."""
        job = SequenceGroup(add, self.info, self._stride)
        self.transfers.claim(job)
        self.jobs[job.id] = job
        self._unstarted.add(job.id)
        return job

    def start(self, job: SequenceGroup, grammar: Any = None) -> None:
        """Raises RequestError, and then the caller aborts the job."""
        self._unstarted.discard(job.id)
        ended = []
        for choice in job.unfinished():
            if grammar is not None:
                choice.matcher = Matcher(grammar, job.stops, 0 if job.exports else job.params.min_tokens)
            if job.request.resume and not job.exports and (sent := job.request.resume[choice.index]):
                taken, reason = extend(choice, sent)
                if reason == "error" or taken < len(sent):
                    raise RequestError("resume_token_ids", f"choice {choice.index} does not fit the grammar")
                if reason:
                    ended.append((choice, reason))
        for choice, reason in ended:
            self.outbox.end(choice, reason, time.monotonic())
            self._finish(choice)
        self.transfers.vet(job)
        self.scheduler.add(job)

    def abort(self, id: int, index: int | None = None) -> None:
        if job := self.jobs.get(id):
            for choice in job.unfinished():
                if index in (None, choice.index):
                    self._finish(choice)
        elif index is None:
            self.transfers.cancel(id)  # it may have ended with a ticket that nobody will read

    def schedule(self) -> ScheduledBatch | None:
        if self.speculator:
            self.speculator.draft()
        return self.scheduler.schedule()

    def commit(self, step: ScheduledBatch, result: ModelRunnerOutput) -> None:
        """Take the result of the oldest step in flight."""
        now, scheduler, after = time.monotonic(), self.scheduler, 0
        finished = SequenceStatus.FINISHED  # an enum lookup is slow
        scheduler.in_flight -= 1
        self._stuck_since = None
        rows = zip(step.sequences, step.start_positions, step.query_lens, step.num_samples, strict=True)
        for row, (sequence, start, count, samples) in enumerate(rows):
            at, after = after, after + samples
            sequence.in_flight -= 1
            if sequence.state is finished:
                if not sequence.in_flight:
                    scheduler.vacate(sequence)
                continue
            tokens, job, end = result.sampled_token_ids[at:after], sequence.job, start + count
            if samples > 1:
                tokens = self._verify(sequence, step.drafts[row], tokens)
            if FAILED_TOKEN in tokens or (
                row in result.prompt_logprobs and not _score(job, start, result, row)
            ):
                self._fail(sequence, tokens[:-1], _logprobs(job, result, at, len(tokens) - 1), now)
            elif not samples:
                scheduler.settle(sequence, end, end)
                if sequence.index == PARENT and end == sequence.known:
                    scheduler.branch(job)
            elif job.exports:
                scheduler.settle(sequence, end, end)
                sampled = self.transfers.export(sequence, FirstTokenPair(*result.first_token_pairs[row]))
                self._deliver(sequence, *_as_lists(job, sampled), now)
            else:
                logprobs = None if job.params.logprobs is None else _logprobs(job, result, at, len(tokens))
                reason = self.outbox.emit(sequence, tokens, logprobs, now)
                scheduler.settle(sequence, sequence.known - 1 if samples > 1 else end, end)
                if reason:
                    self._finish(sequence)
        if step.prefill_rows:
            self.board.add(metrics.PREFILL_TOKENS, step.prefill_rows)
        else:
            self.board.add(metrics.MONO_STEPS if result.mono else metrics.STANDARD_STEPS)
        self.board.values[metrics.EMULATED_INSTRUCTIONS] = result.emulated_instructions
        if self.speculator:
            self.speculator.observe(step, result)

    def on_transfer(self, event: TransferEvent) -> None:
        self.transfers.account(event)
        job = self.jobs.get(event.key)
        if job is None or job.stem is None or job.stem.state is not SequenceStatus.PARKED:
            return
        if isinstance(event, Landed):
            self._land(job, job.stem, event.at)
        elif isinstance(event, LoadFailed):
            self.scheduler.remove(job.stem)
            job.stem = job.handoff = job.cached_tokens = None
            self.scheduler.add(job, urgent=True)

    def shed(self) -> bool:
        """Nothing can run. If quarantine has long been the cause, fail the sequence that it holds up."""
        scheduler, now = self.scheduler, time.monotonic()
        stuck = scheduler.running[-1] if scheduler.running else next(iter(scheduler.waiting), None)
        if stuck is None or not self.transfers.quarantined or self.transfers.loading:
            self._stuck_since = None
            return False
        self._stuck_since = self._stuck_since or now
        if now - self._stuck_since < _QUARANTINE_PATIENCE_S:
            return False
        self._end_in_error(stuck, _QUARANTINED)
        return True

    def flush(self) -> None:
        self.publish_gauges()  # first, so that whoever has an answer sees its blocks freed
        if news := self.outbox.take():
            self._send(news)

    def publish_gauges(self) -> None:
        values, scheduler, quarantined = self.board.values, self.scheduler, self.transfers.quarantined
        values[metrics.RUNNING] = len(scheduler.running)
        values[metrics.WAITING] = len(scheduler.waiting) + len(scheduler.ready) + len(self._unstarted)
        values[metrics.WAITING_FOR_REMOTE_KVS] = len(scheduler.parked)
        values[metrics.BLOCKS_USED] = scheduler.memory.used - quarantined
        values[metrics.QUARANTINED] = quarantined
        values[metrics.PREEMPTIONS] = scheduler.preemptions

    def _land(self, job: SequenceGroup, stem: Sequence, at: float) -> None:
        handoff, job.handoff = job.handoff, None
        assert handoff is not None
        job.landed_at = at
        if job.scores is not None:
            job.scores = handoff.prompt_logprobs
        now, ended = time.monotonic(), []
        for choice in job.unfinished():
            if not choice.tokens.output:  # or it is resumed, and its T0 is long gone
                tokens, logprobs = _as_lists(job, first_token(job, handoff.first_tokens[choice.index]))
                if self.outbox.emit(choice, tokens, logprobs, now, defer=not self._early_t0):
                    ended.append(choice)
        if self._early_t0 and not ended:
            self.flush()  # ahead even of indexing the prompt, which takes time in proportion to its length
        stem.scheduled = job.length
        self.scheduler.settle(stem, job.length, job.length)
        self.scheduler.branch(job)
        self.board.observe(metrics.LANDED_TO_SCHEDULABLE, time.monotonic() - at)
        for choice in ended:
            self._finish(choice)

    def _deliver(
        self, choice: Sequence, tokens: list[int], logprobs: list[Logprobs] | None, now: float
    ) -> bool:
        """Returns whether that ended the choice."""
        reason = self.outbox.emit(choice, tokens, logprobs, now)
        if reason:
            self._finish(choice)
        return reason is not None

    def _verify(self, sequence: Sequence, drafts: list[int], sampled: list[int]) -> list[int]:
        """A draw depends only on its position and the tokens before it. So while the drafts equal the draws,
        the next draw is the one that plain decoding would have made."""
        accepted = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
        self.board.add(metrics.DRAFT_TOKENS, len(drafts))
        self.board.add(metrics.ACCEPTED_TOKENS, accepted)
        assert self.speculator is not None
        self.speculator.score(sequence, len(drafts), accepted)
        return sampled[: accepted + 1]

    def _fail(self, sequence: Sequence, good: list[int], logprobs: list[Logprobs] | None, now: float) -> None:
        """The row after the `good` tokens gave no usable logits."""
        if good and self._deliver(sequence, good, logprobs, now):
            return
        self.scheduler.memory.forget(sequence.tokens)  # an earlier chunk may be where the NaN began
        self._end_in_error(sequence, (sequence.matcher and sequence.matcher.error) or _NOT_FINITE)

    def _end_in_error(self, sequence: Sequence, error: str) -> None:
        job = sequence.job
        for choice in job.unfinished() if sequence.index == PARENT or job.exports else [sequence]:
            self.outbox.end(choice, "error", time.monotonic(), error)
            self._finish(choice)

    def _finish(self, choice: Sequence) -> None:
        job = choice.job
        self.scheduler.remove(choice)
        if self.speculator:
            self.speculator.forget(choice)
        job.open -= 1
        if job.open:
            return
        if job.stem:
            self.scheduler.remove(job.stem)
        if job.handoff:
            self.transfers.cancel(job.id)
        del self.jobs[job.id]
        self._unstarted.discard(job.id)
        job.stem, job.choices = None, []  # without the cycle, a long prompt is freed at once


def _as_lists(job: SequenceGroup, sampled: SampledToken) -> tuple[list[int], list[Logprobs] | None]:
    wanted = job.params.logprobs is not None
    return [sampled.token], [sampled.logprobs] if wanted and sampled.logprobs else None


def _logprobs(job: SequenceGroup, result: ModelRunnerOutput, at: int, count: int) -> list[Logprobs] | None:
    return None if job.params.logprobs is None else [result.logprobs[i] for i in range(at, at + count)]


def _score(job: SequenceGroup, start: int, result: ModelRunnerOutput, row: int) -> bool:
    """Keep a chunk's prompt logprobs, which may repeat some from before a preemption. False for a NaN."""
    scores = result.prompt_logprobs[row]
    if job.scores is None or any(math.isnan(score.logprob) for score in scores):
        return False
    job.scores[start : start + len(scores)] = scores
    return True
