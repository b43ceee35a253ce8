"""The engine's state. Requests and step results go in, batches and outputs come out, and nothing waits."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from atomlike.config import EngineConfig
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.connectors import Connector
from atomlike.engine.kv_cache.observer import CacheObserver
from atomlike.engine.offload.manager import OffloadManager
from atomlike.engine.output import NO_TOKEN_LEFT, OutputBuffer
from atomlike.engine.sampling import masks_leave_no_token
from atomlike.engine.scheduler import Scheduler
from atomlike.engine.sequence import (
    PARENT,
    Sequence,
    SequenceGroup,
    SequenceStatus,
    mark_decodes_computed,
    not_plain,
)
from atomlike.engine.spec_decode.proposer import Proposer, ProposerSpeculator
from atomlike.engine.spec_decode.speculator import Speculator
from atomlike.engine.spec_decode.worker_drafter import DrafterSpeculator
from atomlike.engine.structured_output.grammar import CompiledGrammar, GrammarMatcher
from atomlike.engine.transfers import TransferManager, pick_first_token
from atomlike.errors import RequestError
from atomlike.protocol import metrics
from atomlike.protocol.block_store import BlockStore
from atomlike.protocol.engine_messages import AddRequest, EngineCoreOutputs
from atomlike.protocol.executor import WorkerInfo
from atomlike.protocol.kv_connector import FirstTokenPair, KVConnector, Landed, LoadFailed, TransferEvent
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.plan import FAILED_TOKEN, Logprobs, ModelRunnerOutput, SampledToken

_NOT_FINITE = "the model's logits were not finite, or the masks left no token"
_HIDDEN_NOT_FINITE = "the model's hidden states were not finite"
_QUARANTINED = "there is no room in the KV cache: a silent prefill server may still write to its blocks"
_STARVATION_LIMIT_S = 2.0  # a prefill that has died, and not just frozen, gives its blocks back sooner
_REPLAY_SLICE = 2048  # resumed tokens that a request feeds its grammar before it lets a step run


class EngineCore:
    def __init__(
        self,
        config: EngineConfig,
        info: WorkerInfo,
        stats: SharedStats,
        send: Callable[[EngineCoreOutputs], None],
        connector: KVConnector | None = None,
        proposer: Proposer | None = None,
        early_t0: bool = False,
        observer: CacheObserver | None = None,
        block_store: BlockStore | None = None,
    ) -> None:
        """With `early_t0`, a decode server sends prefill's first token (T0) as soon as the KV has landed."""
        self.info = info
        self.stats = stats
        self.seq_groups: dict[int, SequenceGroup] = {}
        self.scheduler = Scheduler(info, config.enable_prefix_caching)
        self._observer = observer
        for pool in self.scheduler.kv_cache.pools:
            pool.observer = observer
        self.outputs = OutputBuffer(stats)
        self.transfers = TransferManager(
            config.kv_transfer_config, connector, self.scheduler, stats, self._on_transfer_event
        )
        self.connectors: list[Connector] = [self.transfers] if connector else []
        if block_store and (tiers := config.kv_offload_config):
            self.scheduler.tiers = OffloadManager(tiers, block_store, self.scheduler, info, stats, observer)
            self.connectors.append(self.scheduler.tiers)
        self.proposer = proposer
        self.speculator: Speculator | None = None
        if proposer:
            self.speculator = ProposerSpeculator(proposer, config, self.scheduler, info)
        elif config.has_drafter:
            self.speculator = DrafterSpeculator(config, self.scheduler, info)
        self._send = send
        self.early_t0 = early_t0
        # A draft model shares the block hashes, and its blocks hold `block_size` tokens even under DCP.
        self.hash_block_size = math.gcd(self.scheduler.kv_cache.hash_block_size, config.block_size)
        # These drafters' cache entry for a token also depends on the token after it.
        self.hash_lookahead = int(config.method in ("mtp", "eagle3"))
        self._unstarted: dict[int, Iterator[bool] | None] = {}  # each with its `_start`, once that has begun
        self._starved_since: dict[Sequence, float] = {}
        self._next_starvation_check = 0.0
        stats.values[metrics.BLOCKS] = self.scheduler.kv_cache.num_blocks

    def add_request(self, command: AddRequest) -> SequenceGroup:
        """Take a request in, or raise RequestError. It runs only after `start_request`."""
        seq_group = SequenceGroup(command, self.info, self.hash_block_size, self.hash_lookahead)
        self.transfers.claim(seq_group)
        self.seq_groups[seq_group.id] = seq_group
        self._unstarted[seq_group.id] = None
        return seq_group

    def start_request(self, seq_group: SequenceGroup, grammar: CompiledGrammar | None = None) -> bool:
        """Queue a request, with its compiled grammar if it has one. After a RequestError, abort it.

        Returns False if the grammar has more resumed tokens to replay. Call it again at the next step;
        it remembers the grammar.
        """
        slices = self._unstarted[seq_group.id] or self._start(seq_group, grammar)
        self._unstarted[seq_group.id] = slices
        return next(slices, True)

    def _start(self, seq_group: SequenceGroup, grammar: CompiledGrammar | None) -> Iterator[bool]:
        prefill_only, resume = seq_group.do_remote_decode, seq_group.request.resume
        ended, num_replayed = [], 0
        for choice in seq_group.unfinished():
            if grammar is not None:
                min_tokens = 0 if prefill_only else seq_group.params.min_tokens
                choice.matcher = GrammarMatcher(grammar, seq_group.stop_ids, min_tokens)
            already_sent = resume[choice.index] if resume and not prefill_only else []
            for start in range(0, len(already_sent), _REPLAY_SLICE):
                if choice.matcher and num_replayed >= _REPLAY_SLICE:
                    yield False
                    num_replayed = 0
                    choice.matcher.dead_end()  # llguidance renews its allowance of work only for a mask
                taken, reason = choice.append_tokens(already_sent[start : start + _REPLAY_SLICE])
                num_replayed += taken
                if reason == "error" or (reason and start + taken < len(already_sent)):
                    raise RequestError("resume_token_ids", f"choice {choice.index} does not fit the grammar")
                if reason:
                    ended.append((choice, reason))
        del self._unstarted[seq_group.id]
        for choice, reason in ended:
            if choice.status is not SequenceStatus.FINISHED:  # it may have been aborted between two slices
                self.outputs.end(choice, reason, time.monotonic())
                self._finish(choice)
        for connector in self.connectors if seq_group.num_unfinished else ():
            connector.on_request(seq_group)
        self.scheduler.add(seq_group)

    def abort(self, id: int, index: int | None = None) -> None:
        """End one choice of a request, or all of them, with no further output."""
        if seq_group := self.seq_groups.get(id):
            for choice in seq_group.unfinished():
                if index in (None, choice.index):
                    self._finish(choice)
        elif index is None:
            self.transfers.cancel(id)  # it may have ended with a ticket that nobody will now read

    def schedule(self) -> ScheduledBatch | None:
        batch = (self.speculator or self.scheduler).schedule()
        if batch and batch.sampling_metadata:  # some sequence is new to the workers
            self._observe_waits(batch)
        return batch

    def commit(self, batch: ScheduledBatch, output: ModelRunnerOutput) -> None:
        """Take the result of the oldest plan in flight."""
        now, decodes = time.monotonic(), batch.decodes
        self.scheduler.on_batch_returned(batch)
        others = [*range(decodes.start), *self._commit_plain(batch, output, now)]
        others += range(decodes.stop, len(batch.sequences))
        samples_before = [0, *accumulate(batch.num_samples)] if others else []
        for i in others:
            if batch.sequences[i].status is not SequenceStatus.FINISHED:
                self._commit_sequence(batch, i, output, samples_before[i] * output.num_steps, now)
        if batch.num_prefill_tokens:
            self.stats.add(metrics.PREFILL_TOKENS, batch.num_prefill_tokens)
        else:
            self.stats.add(metrics.MONO_STEPS if output.mono else metrics.STANDARD_STEPS, output.num_steps)
        self.stats.values[metrics.EMULATED_INSTRUCTIONS] = output.emulated_instructions
        if self.speculator:
            self.speculator.observe(batch, output)

    @property
    def awaits_connector(self) -> bool:
        return any(connector.is_awaited for connector in self.connectors)

    def _on_transfer_event(self, event: TransferEvent) -> None:
        seq_group = self.seq_groups.get(event.key)
        parent = seq_group.parent if seq_group and seq_group.handoff else None
        if parent is None or parent.status is not SequenceStatus.WAITING_FOR_REMOTE_KVS:
            return
        if isinstance(event, Landed):
            self._on_landed(parent, event.at)
        elif isinstance(event, LoadFailed):  # so compute the prompt here, in other blocks
            self.scheduler.finish(parent)
            seq_group = parent.seq_group
            seq_group.parent = seq_group.handoff = seq_group.num_cached_tokens = None
            self.scheduler.add(seq_group, at_front=True)

    def fail_starved(self, idle: bool) -> bool:
        """End the sequences that have waited too long for quarantined blocks, which may never be freed.

        `idle` says that nothing can run. Returns whether any sequence was ended.
        """
        scheduler = self.scheduler
        if not scheduler.kv_cache.pinned.quarantined:
            self._starved_since.clear()
            return False
        if (now := time.monotonic()) < self._next_starvation_check:  # the check walks the whole queue
            return False
        self._next_starvation_check = now + _STARVATION_LIMIT_S / 4
        starved = scheduler.blocked_by_quarantine()
        if idle and not starved and not self.awaits_connector:
            starved = scheduler.running[-1:] or list(scheduler.waiting)[:1]
        self._starved_since = {sequence: self._starved_since.get(sequence, now) for sequence in starved}
        overdue = [s for s, since in self._starved_since.items() if now - since >= _STARVATION_LIMIT_S]
        for sequence in overdue:
            if sequence.status is not SequenceStatus.FINISHED:  # it may have ended with another choice
                self._end_in_error(sequence, _QUARANTINED, retryable=True)
        return bool(overdue)

    def reset_prefix_cache(self) -> None:
        self.scheduler.kv_cache.reset_prefix_cache()
        if self.proposer:
            self.proposer.reset_prefix_cache()

    def flush_outputs(self) -> None:
        self.publish_gauges()  # first, so that a client that has its answer also sees its blocks freed
        if outputs := self.outputs.take():
            self._send(outputs)

    def publish_gauges(self) -> None:
        values, scheduler = self.stats.values, self.scheduler
        quarantined = scheduler.kv_cache.num_quarantined_blocks
        values[metrics.RUNNING] = len(scheduler.running)
        values[metrics.WAITING] = len(scheduler.waiting) + len(scheduler.ready) + len(self._unstarted)
        values[metrics.WAITING_FOR_REMOTE_KVS] = len(scheduler.waiting_for_remote_kvs)
        values[metrics.BLOCKS_USED] = scheduler.kv_cache.num_used_blocks - quarantined
        values[metrics.QUARANTINED] = quarantined
        values[metrics.PREEMPTIONS] = scheduler.num_preemptions
        if self._observer:
            self._observer.flush()

    def _commit_plain(self, batch: ScheduledBatch, output: ModelRunnerOutput, now: float) -> Iterable[int]:
        """This is the hot path. Most decodes just go on, and those are committed all together.

        Returns the indices of the decodes that are left for `_commit_sequence`.
        """
        decodes, count = batch.decodes, output.num_steps
        first = sum(batch.num_samples[: decodes.start]) * count
        sequences = batch.sequences[decodes.start : decodes.stop]
        token_ids = output.sampled_token_ids[first : first + len(decodes) * count]
        if FAILED_TOKEN in token_ids:
            return decodes
        left = not_plain(sequences, token_ids[count - 1 :: count], count)
        for index in reversed(left):
            del sequences[index], token_ids[index * count : (index + 1) * count]
        if sequences:
            self.outputs.emit_plain(sequences, token_ids, now)
            mark_decodes_computed(sequences)
        return [decodes[index] for index in left]

    def _commit_sequence(
        self, batch: ScheduledBatch, i: int, output: ModelRunnerOutput, first: int, now: float
    ) -> None:
        """Commit the batch's sequence `i`, whose part of the sampled tokens begins at `first`."""
        sequence, num_samples = batch.sequences[i], batch.num_samples[i]
        # The plan's own start position may have counted on drafts that have since been rejected.
        start = sequence.num_computed_tokens
        token_ids = output.sampled_token_ids[first : first + num_samples * output.num_steps]
        seq_group, end = sequence.seq_group, start + batch.query_lens[i] * output.num_steps
        if num_samples > 1:
            del token_ids[num_samples - output.num_rejected[i] :]
            self._record_acceptance(sequence, num_samples - 1, len(token_ids) - 1)
        if FAILED_TOKEN in token_ids or (
            i in output.prompt_logprobs
            and not _keep_prompt_logprobs(seq_group, start, output.prompt_logprobs[i])
        ):
            self._fail(sequence, token_ids[:-1], _logprobs(seq_group, output, first, len(token_ids) - 1), now)
        elif not num_samples:  # a chunk of a prompt
            self._mark_computed(sequence, end, end)
            if i in output.hidden_sums:
                self._pool(sequence, output.hidden_sums[i], end, now)
            elif sequence.index == PARENT and end == sequence.num_tokens:
                self.scheduler.fork(seq_group)
        elif seq_group.do_remote_decode:
            self._mark_computed(sequence, end, end)
            sampled = self.transfers.offer(sequence, FirstTokenPair(*output.first_token_pairs[i]))
            self._emit(sequence, *_as_lists(seq_group, sampled), now)
        else:
            logprobs = _logprobs(seq_group, output, first, len(token_ids))
            reason = self.outputs.emit(sequence, token_ids, logprobs, now)
            # After drafts, the KV is right for every known token but the one that was just sampled.
            self._mark_computed(sequence, sequence.num_tokens - 1 if num_samples > 1 else end, end)
            if reason:
                self._finish(sequence)

    def _mark_computed(self, sequence: Sequence, num_tokens: int, end: int) -> None:
        sequence.mark_computed(num_tokens, end)
        for connector in self.connectors:
            connector.on_computed(sequence)

    def _observe_waits(self, batch: ScheduledBatch) -> None:
        """Record how long the requests that are in their first step have waited for it."""
        now = time.monotonic()
        for sequence in batch.sequences:
            seq_group = sequence.seq_group
            if seq_group.has_been_scheduled:
                continue
            if not seq_group.has_left_queue:
                self.stats.observe(metrics.QUEUE_TIME, now - seq_group.arrival_time)
            if seq_group.landed_at is not None:
                self.stats.observe(metrics.LANDED_TO_SCHEDULED, now - seq_group.landed_at)
            seq_group.has_been_scheduled = seq_group.has_left_queue = True

    def _on_landed(self, parent: Sequence, landed_at: float) -> None:
        """The prompt's KV has arrived, so each choice takes prefill's first token and can then decode."""
        seq_group = parent.seq_group
        handoff, seq_group.handoff = seq_group.handoff, None
        assert handoff is not None
        seq_group.landed_at = landed_at
        if seq_group.prompt_logprobs is not None:
            seq_group.prompt_logprobs = handoff.prompt_logprobs
        now, ended = time.monotonic(), []
        for choice in seq_group.unfinished():
            if not choice.tokens.output:  # a resumed choice has had its first token from another server
                sampled = pick_first_token(seq_group, handoff.first_tokens[choice.index])
                if self.outputs.emit(choice, *_as_lists(seq_group, sampled), now, defer=not self.early_t0):
                    ended.append(choice)
        if self.early_t0 and not ended:
            self.flush_outputs()  # even before the prompt is hashed, which takes longer the longer it is
        self._mark_computed(parent, seq_group.prompt_len, seq_group.prompt_len)
        self.scheduler.fork(seq_group)
        self.stats.observe(metrics.LANDED_TO_SCHEDULABLE, time.monotonic() - landed_at)
        for choice in ended:
            self._finish(choice)

    def _emit(
        self, choice: Sequence, token_ids: list[int], logprobs: list[Logprobs] | None, now: float
    ) -> bool:
        """Returns whether these tokens ended the choice."""
        reason = self.outputs.emit(choice, token_ids, logprobs, now)
        if reason:
            self._finish(choice)
        return reason is not None

    def _pool(self, sequence: Sequence, hidden_sum: bytes, end: int, now: float) -> None:
        """Add a chunk to an embedding. The prompt's last chunk ends the request."""
        pooler = sequence.seq_group.pooler
        assert pooler is not None
        if not pooler.add(hidden_sum, end):
            self._end_not_finite(sequence, _HIDDEN_NOT_FINITE)
        elif end == sequence.num_tokens:
            self.outputs.end(sequence, "stop", now, embedding=pooler.embedding())
            self._finish(sequence)

    def _record_acceptance(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        self.stats.add(metrics.DRAFT_TOKENS, num_drafted)
        self.stats.add(metrics.ACCEPTED_TOKENS, num_accepted)
        assert self.speculator is not None
        self.speculator.record_acceptance(sequence, num_drafted, num_accepted)

    def _fail(self, sequence: Sequence, good: list[int], logprobs: list[Logprobs] | None, now: float) -> None:
        """No token could be sampled after the `good` ones."""
        if good and self._emit(sequence, good, logprobs, now):
            return
        if sequence.matcher and (error := sequence.matcher.dead_end()):
            self._end_in_error(sequence, error)
        elif masks_leave_no_token(sequence, self.info.vocab_size):
            self._end_in_error(sequence, NO_TOKEN_LEFT)
        else:
            self._end_not_finite(sequence, _NOT_FINITE)

    def _end_not_finite(self, sequence: Sequence, error: str) -> None:
        # A NaN may have begun in the KV of an earlier chunk, which other requests must not reuse.
        self.scheduler.kv_cache.evict_prefixes(sequence.tokens)
        for connector in self.connectors:
            connector.on_corrupt(sequence)
        self._end_in_error(sequence, error)

    def _end_in_error(self, sequence: Sequence, error: str, retryable: bool = False) -> None:
        seq_group = sequence.seq_group
        affects_all = sequence.index == PARENT or seq_group.do_remote_decode
        for choice in seq_group.unfinished() if affects_all else [sequence]:
            self.outputs.end(choice, "error", time.monotonic(), error, retryable)
            self._finish(choice)

    def _finish(self, choice: Sequence) -> None:
        seq_group = choice.seq_group
        for connector in self.connectors:
            connector.on_finishing(choice)
        self.scheduler.finish(choice)
        if self.speculator:
            self.speculator.remove(choice)
        seq_group.num_unfinished -= 1
        if seq_group.num_unfinished:
            return
        if seq_group.parent:
            self.scheduler.finish(seq_group.parent)
        for connector in self.connectors:
            connector.on_request_ended(seq_group)
        del self.seq_groups[seq_group.id]
        self._unstarted.pop(seq_group.id, None)
        # Breaking the reference cycle frees a long prompt at once, and not at the next garbage collection.
        seq_group.parent, seq_group.choices = None, []


def _as_lists(seq_group: SequenceGroup, sampled: SampledToken) -> tuple[list[int], list[Logprobs] | None]:
    wanted = seq_group.params.logprobs is not None
    return [sampled.token], [sampled.logprobs] if wanted and sampled.logprobs else None


def _logprobs(
    seq_group: SequenceGroup, output: ModelRunnerOutput, first: int, count: int
) -> list[Logprobs] | None:
    if seq_group.params.logprobs is None:
        return None
    return [output.logprobs[i] for i in range(first, first + count)]


def _keep_prompt_logprobs(seq_group: SequenceGroup, start: int, logprobs: list[Logprobs]) -> bool:
    """Store a chunk's prompt logprobs, which may repeat some from before a preemption. False for a NaN."""
    if seq_group.prompt_logprobs is None or any(math.isnan(entry.logprob) for entry in logprobs):
        return False
    seq_group.prompt_logprobs[start : start + len(logprobs)] = logprobs
    return True
