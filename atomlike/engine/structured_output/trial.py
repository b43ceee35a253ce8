"""Compiles each new grammar in a child process first, where a crash or a hang harms nobody.

llguidance overflows its stack on a long chain of `$ref`s, and takes minutes over some small schemas. In the
engine's process, the first would end every request and the second would hold up every other grammar.
"""

import contextlib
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
        self._child: ipc.Child[bool] | None = None
        self._in_use = threading.Lock()

    def run(self, source: str, vocab_size: int) -> int | None:
        """Returns None if compiling ends within the limits, even in an error, or else the child's status."""
        with self._in_use:
            if self._child is None or self._child.status is not None:
                self._close()
                self._child = ipc.Child(__name__, (vocab_size, self._cpu_seconds), bool)
            try:
                self._child.send(source)
                self._child.receive()
            except BaseException as error:
                self._close()  # otherwise the next grammar could get this one's answer
                if isinstance(error, ipc.ChildExitError):
                    return error.status
                raise
            return None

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
        # SIGPROF ends this process. It counts CPU time, so a busy machine refuses no more grammars.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        LLMatcher(tokenizer, source, log_level=0).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        parent.send(True)


if __name__ == "__main__":
    _main()
