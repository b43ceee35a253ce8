"""Compiles grammars with llguidance, away from the step loop. It releases the GIL while it works.

Each new grammar goes to the quick queue, where the shortest is first and its trial gets little CPU time. One
that needs more moves to the slow queue, which has a thread of its own, and so holds up only other slow ones.
"""

import logging
import signal
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import sha256
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from atomlike.engine.structured_output.grammar import CompiledGrammar, error_of
from atomlike.engine.structured_output.trial import OUT_OF_TIME, GrammarTrial
from atomlike.errors import RequestError
from atomlike.ipc import ChildExitError
from atomlike.protocol.engine_messages import Grammar

QUICK_CPU_SECONDS, CPU_SECONDS = 0.5, 5.0
MAX_COMPILED_BYTES, MAX_TOTAL_BYTES = 256 << 20, 1 << 30  # for one grammar, and for all of an engine's
_VOCABULARY_BYTES = 128 << 10  # about what a real vocabulary adds to a small grammar; the trial has none
_CACHED_GRAMMARS = 32  # an agent sends the same tools with every turn
_REMEMBERED_REFUSALS = 1024  # a client that is refused often tries again
_STACK_BYTES = 128 << 20  # far more than the trial process has, so whatever passed there fits here
_TOO_LARGE = "is too large or too deeply nested to compile"
_NO_ROOM = "the grammars of other requests take all the memory that grammars may have; try again later"

logger = logging.getLogger(__name__)


class _GrammarJob:
    """One grammar that is being compiled, for every request that has asked for it."""

    def __init__(self, key: bytes, source: str) -> None:
        self.key = key
        self.source = source
        self.waiters: list[tuple[Future[Any], str]] = []  # each with the field that an error blames


class _CompileQueue:
    def __init__(self, cpu_seconds: float) -> None:
        self.jobs: list[_GrammarJob] = []
        self.trial = GrammarTrial(cpu_seconds)
        self.thread = ThreadPoolExecutor(1, "grammar")
        usual = threading.stack_size(_STACK_BYTES)
        self.thread.submit(int)  # starts the thread, while that stack size applies
        threading.stack_size(usual)


class GrammarCompiler:
    def __init__(self, load_tokenizer: Callable[[], Any]) -> None:
        """`load_tokenizer` returns an LLTokenizer. It is slow, so it is called only for the first grammar."""
        self._load_tokenizer = load_tokenizer
        self._tokenizer: Any = None
        self._quick, self._slow = _CompileQueue(QUICK_CPU_SECONDS), _CompileQueue(CPU_SECONDS)
        self._lock = threading.Lock()  # for the queues' jobs and for the tables
        # These are all keyed by a hash of the source. In the first two, the least recently used is first.
        self._cached: OrderedDict[bytes, CompiledGrammar] = OrderedDict()
        self._refused: OrderedDict[bytes, RequestError] = OrderedDict()
        self._jobs: dict[bytes, _GrammarJob] = {}
        # A grammar stays in these two for as long as the cache or any request holds it.
        self._compiled: WeakValueDictionary[bytes, CompiledGrammar] = WeakValueDictionary()
        self._in_memory: WeakSet[CompiledGrammar] = WeakSet()  # also those that are compiling or have failed

    def compile(self, grammar: Grammar) -> Future[Any]:
        """The result is for `GrammarMatcher`, and the only exception is RequestError.

        The futures finish in any order. For a grammar that has been seen lately, it is finished already.
        """
        future: Future[Any] = Future()
        key = sha256(grammar.source.encode()).digest()
        with self._lock:
            if key in self._refused:
                self._refused.move_to_end(key)
                _settle(future, grammar.field, self._refused[key])
                return future
            if (compiled := self._compiled.get(key)) and not compiled.has_failed:
                _remember(self._cached, _CACHED_GRAMMARS, key, compiled)
                _settle(future, grammar.field, compiled)
                return future
            self._cached.pop(key, None)
            if key not in self._jobs:
                self._enqueue(self._quick, job := _GrammarJob(key, grammar.source))
                self._jobs[key] = job
            self._jobs[key].waiters.append((future, grammar.field))
        return future

    def close(self) -> None:
        for queue in (self._quick, self._slow):
            queue.thread.shutdown(wait=False, cancel_futures=True)
            queue.trial.kill()

    def _enqueue(self, queue: _CompileQueue, job: _GrammarJob) -> None:
        """The caller holds the lock."""
        queue.thread.submit(self._run_next, queue)
        queue.jobs.append(job)

    def _run_next(self, queue: _CompileQueue) -> None:
        with self._lock:
            job = min(queue.jobs, key=lambda job: len(job.source))
            queue.jobs.remove(job)
            if all(future.cancelled() for future, _ in job.waiters):
                del self._jobs[job.key]
                return
        try:
            outcome = self._compile(job, queue)
        except RequestError as error:
            outcome = RequestError(None, error.reason, error.status)  # without the frames, and what they hold
        except BaseException as error:  # a panic in llguidance is not an Exception
            outcome = RequestError(None, f"the grammar could not be compiled: {error!r:.200}", 500)
            logger.exception("a grammar could not be compiled")
        if outcome is not None:
            with self._lock:
                del self._jobs[job.key]
            for future, field in job.waiters:
                _settle(future, field, outcome)

    def _compile(self, job: _GrammarJob, queue: _CompileQueue) -> Any:
        """Return the compiled grammar, or None if the job has moved to the slow queue."""
        from llguidance import LLMatcher, LLParserLimits

        try:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
        except Exception as error:
            raise RequestError(None, f"this model's tokenizer cannot drive a grammar: {error}") from None
        try:
            num_bytes = queue.trial.run(job.source, self._tokenizer.vocab_size)
        except OSError as error:
            raise RequestError(None, f"cannot start a process to try the grammar in: {error}", 503) from None
        except ChildExitError as error:
            if error.status != OUT_OF_TIME or queue is self._slow:
                raise self._refusal_after_exit(job, error.status) from None
            with self._lock:
                self._enqueue(self._slow, job)
            return None
        compiled = self._reserve(job, num_bytes + _VOCABULARY_BYTES)
        limits = LLParserLimits(verbose_errors=False)
        parser = LLMatcher(self._tokenizer, job.source, log_level=0, limits=limits)
        parser.compute_bitmask()  # some faults show only now, and the first bitmask is the slowest
        if parser.is_error():
            raise self._remember_refusal(job, error_of(parser))
        compiled.parser = parser
        with self._lock:
            self._compiled[job.key] = compiled
            _remember(self._cached, _CACHED_GRAMMARS, job.key, compiled)
        return compiled

    def _reserve(self, job: _GrammarJob, num_bytes: int) -> CompiledGrammar:
        """Make room for a grammar by dropping cached ones, or raise RequestError."""
        if num_bytes > MAX_COMPILED_BYTES:
            size, limit = num_bytes / 2**20, MAX_COMPILED_BYTES >> 20
            raise self._remember_refusal(job, f"takes {size:.1f} MiB once compiled; the limit is {limit} MiB")
        with self._lock:
            while num_bytes + sum(held.num_bytes for held in self._in_memory) > MAX_TOTAL_BYTES:
                if not self._cached:
                    raise RequestError(None, _NO_ROOM, 429)
                self._cached.popitem(last=False)
            self._in_memory.add(compiled := CompiledGrammar(num_bytes))
        return compiled

    def _refusal_after_exit(self, job: _GrammarJob, status: int) -> RequestError:
        if status == -signal.SIGKILL:  # no grammar causes this, so the next attempt may well succeed
            return RequestError(None, "the process that was trying the grammar was killed", 503)
        # A child that exits by itself may have failed to start, so only a crash is remembered.
        return self._remember_refusal(job, _TOO_LARGE) if status < 0 else RequestError(None, _TOO_LARGE)

    def _remember_refusal(self, job: _GrammarJob, reason: str) -> RequestError:
        with self._lock:
            _remember(self._refused, _REMEMBERED_REFUSALS, job.key, RequestError(None, reason))
        return RequestError(None, reason)  # a copy, because an error that is raised keeps its frames alive


def _remember(table: OrderedDict[bytes, Any], limit: int, key: bytes, outcome: Any) -> None:
    table[key] = outcome
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)


def _settle(future: Future[Any], field: str, outcome: Any) -> None:
    """Give one request a compiled grammar, or an error. A 400 blames that request's own field."""
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, RequestError):
        future.set_exception(
            RequestError(field if outcome.status == 400 else None, outcome.reason, outcome.status)
        )
    else:
        future.set_result(outcome)
