"""Tries each grammar in a process that can be lost.

llguidance overflows its stack on a long chain of `$ref`s, and takes minutes over some small schemas. In the
engine's process, the first would end every request and the second would hold up every other grammar.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
from types import SimpleNamespace

CPU_SECONDS = 5.0
_MEMORY_BYTES = 4 << 30


class Trial:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def survives(self, source: str, vocab_size: int) -> bool:
        """Whether compiling ends within the limits. It may still end in an error."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            command = [sys.executable, "-P", __file__, str(vocab_size), str(CPU_SECONDS)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(source).encode() + b"\n")
            process.stdin.flush()
        if process.stdout.readline():
            return True
        self.close()
        return False

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


class _Bytes(SimpleNamespace):
    """A vocabulary of single bytes, padded with special tokens so that a grammar can name any id."""

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _main(vocab_size: int, seconds: float) -> None:
    from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # it is lower already
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    special = range(256, max(vocab_size, 257))
    tokens = [bytes([byte]) for byte in range(256)] + [b"<%d>" % token for token in special]
    vocabulary = _Bytes(tokens=tokens, special_token_ids=special, eos_token_id=256, bos_token_id=None)
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=[])
    for line in sys.stdin:
        signal.setitimer(
            signal.ITIMER_PROF, seconds
        )  # processor time, so that a busy machine refuses no more
        LLMatcher(tokenizer, json.loads(line), log_level=0).compute_bitmask()
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]), float(sys.argv[2]))
