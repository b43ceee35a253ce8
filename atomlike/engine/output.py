"""The one path by which tokens leave, whether sampled here, drafted, or supplied by prefill."""

from collections import defaultdict

from atomlike.engine.sequence import Sequence
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import EngineCoreOutput, EngineCoreOutputs, FinishReason
from atomlike.protocol.metrics import SharedStats
from atomlike.protocol.plan import Logprobs


def extend(sequence: Sequence, tokens: list[int]) -> tuple[int, FinishReason | None]:
    """Append tokens until one ends the choice. Returns how many were taken, and the reason."""
    job, output, matcher = sequence.job, sequence.tokens.output, sequence.matcher
    if sequence.known >= job.limit:  # max_tokens is 0
        return 0, "length"
    for taken, token in enumerate(tokens, 1):
        output.append(token)
        sequence.known += 1
        if token in job.stops:
            return taken, "stop"
        if matcher and not matcher.advance(token):
            return taken, "error" if matcher.error else "stop"
        if sequence.known >= job.limit:
            return taken, "length"
    return len(tokens), None


class OutputBuffer:
    """Gathers deltas, so that a whole step's output crosses to the API process in one message."""

    def __init__(self, board: SharedStats) -> None:
        self._board = board
        self._ids: list[int] = []
        self._deltas: list[EngineCoreOutput] = []
        self._gaps: defaultdict[float, int] = defaultdict(int)  # tokens by latency; a step's mostly share one
        self._first_tokens = 0

    def emit(
        self,
        sequence: Sequence,
        tokens: list[int],
        logprobs: list[Logprobs] | None,
        now: float,
        defer: bool = False,
    ) -> FinishReason | None:
        """Take a choice's next tokens. Deferred ones leave with the choice's next delta, if there is one."""
        taken, reason = extend(sequence, tokens)
        delta = EngineCoreOutput(sequence.index, tokens[:taken], reason, logprobs and logprobs[:taken])
        if reason == "error" and sequence.matcher:
            delta.error = sequence.matcher.error
        if defer and reason is None:
            sequence.unsent = delta
        else:
            self._post(sequence, delta, now)
        return reason

    def end(self, sequence: Sequence, reason: FinishReason, now: float, error: str | None = None) -> None:
        """End a choice with no further token."""
        self._post(sequence, EngineCoreOutput(sequence.index, [], reason, error=error), now)

    def take(self) -> EngineCoreOutputs | None:
        if not self._ids:
            return None
        self._board.add(metrics.GENERATION_TOKENS, self._first_tokens + sum(self._gaps.values()))
        for seconds, tokens in self._gaps.items():
            self._board.observe(metrics.INTER_TOKEN_LATENCY, seconds, tokens)
        self._gaps.clear()
        self._first_tokens = 0
        news = EngineCoreOutputs(self._ids, self._deltas)
        self._ids, self._deltas = [], []
        return news

    def _post(self, sequence: Sequence, delta: EngineCoreOutput, now: float) -> None:
        job = sequence.job
        if sequence.unsent:
            sequence.unsent.absorb(delta)
            delta, sequence.unsent = sequence.unsent, None
        count = len(delta.token_ids)
        if sequence.last_sent_at is None:
            self._introduce(sequence, delta, now)
            self._first_tokens += count
        elif count:
            self._gaps[(now - sequence.last_sent_at) / count] += count
        sequence.last_sent_at = now
        if delta.error and job.request.grammar and sequence.matcher and sequence.matcher.error:
            delta.blamed = job.request.grammar.field
        if delta.finish_reason and job.open == 1:
            delta.kv_transfer_params = job.ticket
        self._ids.append(job.id)
        self._deltas.append(delta)

    def _introduce(self, sequence: Sequence, delta: EngineCoreOutput, now: float) -> None:
        job, board = sequence.job, self._board
        delta.cached_tokens = job.cached_tokens or 0
        delta.prompt_logprobs = None if job.scoring else job.scores
        if job.answered or job.cached_tokens is None or delta.error:
            return
        job.answered = True
        board.add(metrics.PROMPT_TOKENS, job.length)
        board.add(metrics.CACHED_TOKENS, job.cached_tokens)
        board.observe(metrics.TIME_TO_FIRST_TOKEN, now - job.arrived)
        if job.landed_at is not None:
            board.observe(metrics.LANDED_TO_FIRST_TOKEN, now - job.landed_at)
