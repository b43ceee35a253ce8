"""Compiles each new grammar in a child process first, where a crash or a hang harms nobody.

llguidance overflows its stack on a long chain of `$ref`s, and takes minutes over some small schemas. In the
engine's process, the first would end every request and the second would hold up every other grammar.
The child also measures the grammar's memory, which the engine could not tell apart from its other threads'.
"""

import contextlib
import ctypes
import resource
import signal
import threading
from types import SimpleNamespace

from atomlike import ipc

OUT_OF_TIME = -signal.SIGPROF  # the status of a child that has used up its CPU time
_MEMORY_BYTES = 4 << 30


class GrammarTrial:
    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self._child: ipc.Child[int] | None = None
        self._in_use = threading.Lock()

    def run(self, source: str, vocab_size: int) -> int:
        """Returns the bytes that the grammar took, even if it has an error, or raises ChildExitError."""
        with self._in_use:
            if self._child is None or self._child.status is not None:
                self._close()
                self._child = ipc.Child(__name__, (vocab_size, self._cpu_seconds), int)
            try:
                self._child.send(source)
                return self._child.receive() or 0
            except BaseException:
                self._close()  # otherwise the next grammar could get this one's answer
                raise

    def kill(self) -> None:
        """End the child, and with it any trial that another thread is waiting for."""
        if child := self._child:
            child.process.kill()
        with self._in_use:
            self._close()

    def _close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


class _ByteVocabulary(SimpleNamespace):
    """A vocabulary of single bytes, padded with special tokens so that a grammar can name any id."""

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


class _Mallinfo(ctypes.Structure):
    """See mallinfo(3). Its 32-bit counters are enough under `_MEMORY_BYTES`."""

    _fields_ = tuple(
        (name, ctypes.c_uint)
        for name in (
            "arena", "ordblks", "smblks", "hblks", "hblkhd",
            "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
        )
    )  # fmt: skip


def _allocated_bytes() -> int:
    """The resident size would not do, because a grammar reuses the pages that the one before it freed."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return heap.uordblks + heap.hblkhd


def _main() -> None:
    (vocab_size, seconds), parent = ipc.connect(tuple[int, float], str)
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    special = range(256, max(vocab_size, 257))
    tokens = [bytes([byte]) for byte in range(256)] + [b"<%d>" % token for token in special]
    vocabulary = _ByteVocabulary(
        tokens=tokens, special_token_ids=special, eos_token_id=256, bos_token_id=None
    )
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=[])
    while True:
        source = parent.receive()
        before = _allocated_bytes()
        # SIGPROF ends this process. It counts CPU time, so a busy machine refuses no more grammars.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        parser = LLMatcher(tokenizer, source, log_level=0)
        parser.compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(max(_allocated_bytes() - before, 0))
        del parser


if __name__ == "__main__":
    _main()
