"""What the scheduler asks of the workers for one step, and what they answer.

A running sequence sits in a lane: a small integer under which workers keep its block tables, sampling
settings and last token. A plan therefore carries only what changed, in columns.
"""

from msgspec import Struct

PENDING = -1  # in `Plan.tokens`: the token that this lane sampled in the plan before
FAILED = -1  # in `StepResult.tokens`: the logits were not finite, or the masks left no token
EMPTY_STATE = -1  # in `Plan.state_reads`: the sequence starts here


class Seat(Struct, frozen=True, kw_only=True):
    """How to sample for the sequence that takes over `lane`."""

    lane: int
    prompt_length: int
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0  # in [0, 2**64); a draw depends on (seed, choice, position) alone
    choice: int = 0
    stop_ids: tuple[int, ...] = ()
    stops_allowed_from: int = 0  # a token sampled for an earlier position is never one of `stop_ids`
    logprobs: int | None = None  # how many alternatives to report; None: no logprobs


class TableWrite(Struct, frozen=True, array_like=True):
    """Entries `first` onwards of a lane's block table in a paged or windowed group."""

    group: int
    lane: int
    first: int
    blocks: list[int]


class BlockCopy(Struct, frozen=True, array_like=True):
    group: int
    source: int
    target: int


class Extra(Struct, frozen=True, kw_only=True):
    """What only some sequences need in a step."""

    history: bytes | None = None  # penalties: int32 ids from position 0 to the end of this step's tokens
    masks: list[bytes] | None = None  # per sampled row: bit i (little-endian) set if token i is allowed
    targets: bytes | None = None  # prompt logprobs: int32 ids that follow this step's first len(targets) rows
    target_alternatives: int = 0
    both_ways: bool = False  # also sample the last row with and without the stop mask


class Plan(Struct, frozen=True, kw_only=True):
    """Sequence i computes positions `starts[i]` to `starts[i] + counts[i]`, and its last `samples[i]` rows
    each yield a token. Seats, table writes and copies apply first, in that order; a plan may have no rows."""

    lanes: list[int]
    starts: list[int]
    counts: list[int]
    samples: list[int]
    tokens: bytes  # int32, sum(counts) of them
    seats: list[Seat] = []
    table_writes: list[TableWrite] = []
    copies: list[BlockCopy] = []
    # Recurrent models only. A step never writes a block that it reads, so it can be redone.
    state_reads: list[int] = []  # per sequence: the block that holds the state before `starts[i]`
    state_writes: list[tuple[int, int]] = []  # (row of the step, block that gets the state after that row)
    extras: dict[int, Extra] = {}  # by sequence index


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at one position, before temperature and masks."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class Sampled(Struct, frozen=True, array_like=True):
    token: int
    logprobs: Logprobs | None


class StepResult(Struct, frozen=True, kw_only=True):
    tokens: list[int]  # sum(samples) of them, in row order
    mono: bool = False
    logprobs: dict[int, Logprobs] = {}  # by index into `tokens`
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # by sequence index
    both_ways: dict[int, tuple[Sampled, Sampled]] = {}  # by sequence index: (stops masked, stops allowed)
    emulated_instructions: int = 0  # all that the rank's emulator has executed since it started
