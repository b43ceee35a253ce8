"""The one path by which tokens leave the engine, whether sampled here, drafted, or supplied by prefill."""

from collections import defaultdict
from itertools import groupby

from atomlike.engine.sequence import Sequence, append_plain_tokens
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import EngineCoreOutput, EngineCoreOutputs, FinishReason, PlainOutputs
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.plan import Logprobs

NO_TOKEN_LEFT = "together with the request's other constraints, it left no token to continue the answer with"


class OutputBuffer:
    """Gathers outputs and their metrics, so that all of a step's outputs leave in one message."""

    def __init__(self, stats: SharedStats) -> None:
        self._stats = stats
        self._request_ids: list[int] = []
        self._outputs: list[EngineCoreOutput] = []
        self._plain: list[PlainOutputs] = []
        # Token counts by inter-token latency. Most of a step's tokens have the same one.
        self._latencies: defaultdict[float, int] = defaultdict(int)
        self._num_first_tokens = 0

    def emit(
        self,
        sequence: Sequence,
        token_ids: list[int],
        logprobs: list[Logprobs] | None,
        now: float,
        defer: bool = False,
    ) -> FinishReason | None:
        """Append a choice's next tokens, and queue them for the client. Returns why it ended, if it did.

        With `defer`, the tokens leave together with the choice's next output, unless they end the choice.
        """
        taken, reason = sequence.append_tokens(token_ids)
        output = EngineCoreOutput(sequence.index, token_ids[:taken], reason, logprobs and logprobs[:taken])
        if reason == "error" and sequence.matcher:
            output.error = sequence.matcher.error
        if defer and reason is None:
            sequence.deferred_output = output
        else:
            self._queue(sequence, output, now)
        return reason

    def emit_plain(self, sequences: list[Sequence], token_ids: list[int], now: float) -> None:
        """A quick `emit` of the same number of tokens for each choice, if `not_plain` has found none."""
        count = len(token_ids) // len(sequences)
        append_plain_tokens(sequences, token_ids)
        ids, indices, times = [], [], []
        for sequence in sequences:
            ids.append(sequence.seq_group.id)
            indices.append(sequence.index)
            times.append(sequence.last_output_time or 0.0)
            sequence.last_output_time = now
        for then, run in groupby(times):
            self._latencies[(now - then) / count] += count * len(list(run))
        self._plain.append(PlainOutputs(ids, indices, token_ids))

    def end(
        self,
        sequence: Sequence,
        reason: FinishReason,
        now: float,
        error: str | None = None,
        retryable: bool = False,
        embedding: bytes | None = None,
    ) -> None:
        """End a choice with no further token."""
        output = EngineCoreOutput(
            sequence.index, [], reason, error=error, retryable=retryable, embedding=embedding
        )
        self._queue(sequence, output, now)

    @property
    def is_empty(self) -> bool:
        return not (self._request_ids or self._plain)

    def take(self) -> EngineCoreOutputs | None:
        """Everything that has been queued since the last call."""
        if self.is_empty:
            return None
        self._stats.add(metrics.GENERATION_TOKENS, self._num_first_tokens + sum(self._latencies.values()))
        for seconds, count in self._latencies.items():
            self._stats.observe(metrics.INTER_TOKEN_LATENCY, seconds, count)
        self._latencies.clear()
        self._num_first_tokens = 0
        outputs = EngineCoreOutputs(self._request_ids, self._outputs, self._plain)
        self._request_ids, self._outputs, self._plain = [], [], []
        return outputs

    def _queue(self, sequence: Sequence, output: EngineCoreOutput, now: float) -> None:
        seq_group = sequence.seq_group
        if sequence.deferred_output:
            sequence.deferred_output.merge(output)
            output, sequence.deferred_output = sequence.deferred_output, None
        count = len(output.token_ids)
        if sequence.last_output_time is None:
            self._fill_first_output(sequence, output, now)
            self._num_first_tokens += count
        elif count:
            self._latencies[(now - sequence.last_output_time) / count] += count
        sequence.last_output_time = now
        if output.error and seq_group.request.grammar and sequence.matcher and sequence.matcher.error:
            output.error_field = seq_group.request.grammar.field
        elif output.error == NO_TOKEN_LEFT and seq_group.request.token_masks:
            output.error_field = seq_group.request.token_masks.field
        if output.finish_reason and seq_group.num_unfinished == 1:
            output.kv_transfer_params = seq_group.ticket
        self._request_ids.append(seq_group.id)
        self._outputs.append(output)

    def _fill_first_output(self, sequence: Sequence, output: EngineCoreOutput, now: float) -> None:
        """A choice's first output reports on the prompt. A request's first also adds to the metrics."""
        seq_group, stats = sequence.seq_group, self._stats
        output.cached_tokens = seq_group.num_uncomputed_tokens
        if not (seq_group.needs_prompt_logprobs or seq_group.prompt_logprobs_sent):
            # They are the same for every choice, so the API process gets them once and shares them out.
            output.prompt_logprobs, seq_group.prompt_logprobs_sent = seq_group.prompt_logprobs, True
        if seq_group.first_token_sent or seq_group.num_cached_tokens is None or output.error:
            return
        seq_group.first_token_sent = True
        stats.add(metrics.PROMPT_TOKENS, seq_group.prompt_len)
        stats.add(metrics.CACHED_TOKENS, seq_group.num_cached_tokens)
        stats.observe(metrics.TIME_TO_FIRST_TOKEN, now - seq_group.arrival_time)
        if seq_group.landed_at is not None:
            stats.observe(metrics.LANDED_TO_FIRST_TOKEN, now - seq_group.landed_at)
