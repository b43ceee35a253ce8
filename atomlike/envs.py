"""Every environment switch. No other module touches `os.environ`."""

import difflib
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from atomlike.errors import ConfigError

T = TypeVar("T")
PREFIX = "ATOMLIKE_"
_ATOM_PREFIX = "ATOM_"
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Switch(Generic[T]):
    suffix: str
    default: str
    parse: Callable[[str], T]  # raises ValueError with what it expected
    meaning: str
    secret: bool = False

    @property
    def name(self) -> str:
        return PREFIX + self.suffix

    def source(self) -> str | None:
        """The variable that sets this switch. An empty variable counts as unset."""
        return next((name for name in (self.name, _ATOM_PREFIX + self.suffix) if os.environ.get(name)), None)

    def get(self) -> T:
        source = self.source()
        text = os.environ[source] if source else self.default
        try:
            return self.parse(text)
        except ValueError as error:
            raise ConfigError(f"{source}={text!r} is not valid: expected {error}") from None

    def shown(self) -> str:
        """The value as it may appear in a log."""
        source = self.source()
        if source is None:
            return self.default
        return "(hidden)" if self.secret else os.environ[source]


def _flag(text: str) -> bool:
    if text.strip().lower() not in _TRUTH:
        raise ValueError("0 or 1")
    return _TRUTH[text.strip().lower()]


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        word = text.strip().lower()
        if word in _TRUTH:
            word = str(int(_TRUTH[word]))
        if word not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return word

    return parse


def _number(*, zero_allowed: bool) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf or (value == 0 and not zero_allowed):
            raise ValueError("a number, 0 or more" if zero_allowed else "a number above 0")
        return value

    return parse


def _optional(text: str) -> str | None:
    return text or None


MONO_ENABLE = Switch(
    "MONO_ENABLE",
    "1",
    _one_of("0", "1", "require"),
    "1: resident decode where the model admits it; 0: standard path; require: refuse to start without it",
)
MULTI_STEP_MS = Switch(
    "MULTI_STEP_MS",
    "40",
    _number(zero_allowed=True),
    "on a CPU, run plain decode steps for about N ms before their tokens are sent; 0: send after every step",
)
ENABLE_REPLAYSSM = Switch(
    "ENABLE_REPLAYSSM",
    "0",
    _flag,
    "verify drafts from one recurrent state and a few records for each sequence; 0: a state for each draft",
)
KV_POLL_FRESH_WAIT_MS = Switch(
    "KV_POLL_FRESH_WAIT_MS",
    "0",
    _number(zero_allowed=True),
    "take landed KV during a step, and hold a step for a landing that is expected within N ms",
)
PD_PROMPT_IDS_B64 = Switch(
    "PD_PROMPT_IDS_B64", "0", _flag, "prefill returns prompt ids to a router as base64 little-endian int32"
)
PD_EARLY_T0 = Switch(
    "PD_EARLY_T0", "0", _flag, "decode streams prefill's first token when the KV lands, ahead of its forward"
)
PD_LEASE_S = Switch(
    "PD_LEASE_S",
    "30",
    _number(zero_allowed=False),
    "seconds that prefill holds KV which no decode has claimed or renewed",
)
PD_SECRET = Switch(
    "PD_SECRET", "", _optional, "signs P/D tickets and authenticates the side channel", secret=True
)
HOST_IP = Switch("HOST_IP", "", _optional, "what peers are told to connect to; default: the bound address")
API_KEY = Switch("API_KEY", "", _optional, "--api-key, kept off the command line", secret=True)
BACKEND = Switch(
    "BACKEND", "auto", _one_of("auto", "cpu", "aiter", "triton", "reference"), "which kernels run the ops"
)
PEER_MEMORY = Switch(
    "PEER_MEMORY",
    "1",
    _flag,
    "ranks on one host map each other's memory for collectives; 0: RCCL or gloo only",
)
ROUND_ACTIVATIONS = Switch(
    "ROUND_ACTIVATIONS",
    "auto",
    _one_of("auto", "0", "1", "mxfp4"),
    "round the inputs of FP8 and MXFP4 weights on gfx950; 0: never; 1: on the reference back end too; "
    "mxfp4: as 1, with 4-bit inputs to MXFP4 weights",
)
EMULATE = Switch(
    "EMULATE",
    "0",
    _one_of("0", "gfx950", "gfx942"),
    "gfx950 or gfx942: run the GPU worker and that target's machine code on the CPU, very slowly",
)
CPU_ISA = Switch(
    "CPU_ISA", "auto", _one_of("auto", "avx512", "avx2", "portable"), "which build of the CPU kernels runs"
)
CPU_12_BIT = Switch(
    "CPU_12_BIT", "1", _flag, "hold bfloat16 weights in 12 bits on a CPU, without loss; 0: in 16 bits"
)

SWITCHES: dict[str, Switch[Any]] = {s.name: s for s in list(globals().values()) if isinstance(s, Switch)}


def check() -> None:
    """Refuse bad values, warn about misspelt names, and log the switches that are set."""
    for switch in SWITCHES.values():
        switch.get()
        if switch.source():
            logger.info("%s=%s", switch.source(), switch.shown())
    for name in sorted(os.environ):
        if name.startswith(PREFIX) and name not in SWITCHES:
            # With their common prefix, any two names would look alike.
            names = [known.removeprefix(PREFIX) for known in SWITCHES]
            near = difflib.get_close_matches(name.removeprefix(PREFIX), names, n=1)
            advice = f"did you mean {PREFIX}{near[0]}?" if near else "`atomlike env` lists the switches"
            logger.warning("%s is not a switch and has no effect; %s", name, advice)


def emulated_arch() -> str | None:
    """The GPU target that the CPU stands in for, if any."""
    return None if (arch := EMULATE.get()) == "0" else arch


def foreign(name: str) -> str | None:
    """A variable that another program defines, such as RANK or TRITON_INTERPRET."""
    return os.environ.get(name) or None


@contextmanager
def applied(switches: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for a while, to plan what a server that was started with them would do."""
    before = {name: os.environ[name] for name in switches if name in os.environ}
    os.environ.update(switches)
    try:
        yield
    finally:
        for name in switches:
            del os.environ[name]
        os.environ.update(before)


def offer(name: str, value: str) -> None:
    """Set a variable that a library in this process reads, unless the user has set it."""
    os.environ.setdefault(name, value)


def impose(name: str, value: str) -> None:
    """Like `offer`, but it replaces the user's value, because any other would give wrong results."""
    if (before := os.environ.get(name)) != value:
        if before is not None:
            logger.info("%s is changed from %s to %s, which this server needs", name, before, value)
        os.environ[name] = value


def for_child(changes: Mapping[str, str | None] | None = None) -> dict[str, str]:
    """This process's environment with `changes` applied; None removes a variable."""
    merged = {**os.environ, **(changes or {})}
    return {name: value for name, value in merged.items() if value is not None}
