"""What the scheduler asks of the workers for one step, and what they answer.

A running sequence has a `req_pool_idx`: a small integer under which the workers keep its block tables, its
sampling settings and its last token. A plan therefore carries only what has changed since the plan before.
"""

from array import array
from collections.abc import Mapping
from typing import Self

from msgspec import Struct

from atomlike.protocol.token_ids import ID_BYTES
from atomlike.protocol.token_masks import TokenMasks

# In `Plan.token_ids`, under async scheduling: the last token that this sequence keeps of the previous plan's.
# Placeholders after it stand for the drafts that the previous plan makes. The sequence's start position
# assumes that the drafts which the previous plan verifies are all accepted, and the worker corrects it.
PLACEHOLDER_TOKEN = -1
# In `ModelRunnerOutput.sampled_token_ids`: the logits were not finite, or the masks left no token.
FAILED_TOKEN = -1


class LogitBias(Struct, frozen=True, array_like=True):
    """It may cover the whole vocabulary and is read in every step, so it is packed once for each request."""

    token_ids: bytes  # packed
    biases: bytes  # float32

    @classmethod
    def pack(cls, biases: Mapping[int, float]) -> Self:
        return cls(array("i", biases).tobytes(), array("f", biases.values()).tobytes())


class SamplingMetadata(Struct, frozen=True, kw_only=True):
    """How to sample for a sequence. It is sent once, when the sequence takes over `req_pool_idx`."""

    req_pool_idx: int
    prompt_len: int
    temperature: float = 0.0  # 0: greedy
    top_k: int = 0  # 0: off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: LogitBias | None = None
    token_masks: TokenMasks | None = None
    seed: int = 0  # in [0, 2**64); a random draw depends only on the seed, the choice and the position
    choice: int = 0  # which of the request's `n` choices this is
    stop_ids: bytes = b""  # packed
    stops_allowed_from: int = 0  # for min_tokens: `stop_ids` are masked at earlier positions
    logprobs: int | None = None  # how many alternatives to report; None: no logprobs


class BlockTableUpdate(Struct, frozen=True, array_like=True):
    """New entries of a sequence's block table, from entry `first` on, in a paged or windowed cache group."""

    group: int
    req_pool_idx: int
    first: int
    blocks: list[int]


class BlockCopy(Struct, frozen=True, array_like=True):
    """Copy-on-write: a choice is about to append to a partly filled block that it shares."""

    group: int
    source: int
    target: int


class StateReplay(Struct, frozen=True, array_like=True):
    """ReplaySSM: a sequence's state block covers only `state_len` tokens, and it has records of the rest.

    The step replays those, and records its own rows in place of writing states.
    """

    state_len: int
    fold_len: int = 0
    fold_block: int = -1  # if it is not -1, this block gets the state after `fold_len` tokens


class SamplingExtras(Struct, frozen=True, kw_only=True):
    """Sampling inputs that change with every step, and that only some sequences need."""

    # For penalties and bad words: packed ids from position 0 to the end of this step's tokens.
    token_history: bytes | None = None
    # One for each sampled row. Bit i (little-endian) is set if the grammar allows token i.
    grammar_bitmasks: list[bytes] | None = None
    # For prompt logprobs: the packed id of the token that follows each of this step's leading rows.
    prompt_logprob_ids: bytes | None = None
    num_prompt_logprobs: int = 0  # alternatives to report beside each of those
    # For P/D: also sample the last row with and without the stop tokens masked. Routers do not always tell
    # the prefill server a request's min_tokens, so the decode server picks one of the two.
    first_token_pair: bool = False
    num_pooled_rows: int = 0  # for an embedding: sum the final hidden states of this many last rows


class Plan(Struct, frozen=True, kw_only=True):
    """One step's work, which vLLM calls SchedulerOutput. The first four lists have an entry per sequence.

    Sequence i computes `query_lens[i]` tokens from position `start_positions[i]`. Each token is one row of
    the forward pass, and the sequence's last `num_samples[i]` rows each sample a token. Sampling metadata,
    block table updates and block copies apply before the forward, in that order. A plan may have no rows.
    """

    req_pool_indices: list[int]
    start_positions: list[int]
    query_lens: list[int]
    num_samples: list[int]
    token_ids: bytes  # packed int32, sum(query_lens) of them
    sampling_metadata: list[SamplingMetadata] = []
    block_table_updates: list[BlockTableUpdate] = []
    block_copies: list[BlockCopy] = []
    # These three are for recurrent models. A step never writes a block that it reads, so it can be redone.
    state_reads: list[int] = []  # per sequence: the block with the state before its first row, or ZERO_STATE
    state_writes: list[tuple[int, int]] = []  # (row of the step, block that gets the state after that row)
    state_replays: dict[int, StateReplay] = {}  # by sequence index, as are all the dicts below
    extras: dict[int, SamplingExtras] = {}
    num_drafts: dict[int, int] = {}  # how many of a sequence's last tokens are drafts to verify
    num_forced: dict[int, int] = {}  # under forced acceptance: how many of those count as accepted
    # These two are for a drafter in the worker, which needs `num_speculative_tokens` more positions.
    num_to_draft: dict[int, int] = {}  # how many drafts to make after this step
    next_token_ids: dict[int, int] = {}  # the token that follows a chunk which samples none
    # If every sequence decodes one token, the worker may go on from the sampled tokens, for up to this many
    # steps in all. It may end sooner, and must end with a step that samples a stop id or FAILED_TOKEN.
    max_steps: int = 1

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) // ID_BYTES


class Logprobs(Struct, frozen=True, array_like=True):
    """The model's own log-probabilities at one position, before temperature and masks."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]
    rank: int | None = None  # how many tokens are at least as likely as this one, so the likeliest has 1


class SampledToken(Struct, frozen=True, array_like=True):
    token: int
    logprobs: Logprobs | None


class ModelRunnerOutput(Struct, frozen=True, kw_only=True):
    """The result of one plan."""

    sampled_token_ids: list[int]  # sum(num_samples) * num_steps of them, sequence by sequence
    num_steps: int = 1  # how many of the plan's `max_steps` were run
    mono: bool = False  # whether the step ran on the mono kernel
    logprobs: dict[int, Logprobs] = {}  # by index into `sampled_token_ids`
    prompt_logprobs: dict[int, list[Logprobs]] = {}  # by sequence index
    # By sequence index: the token with stop tokens masked, and the token with them allowed.
    first_token_pairs: dict[int, tuple[SampledToken, SampledToken]] = {}
    hidden_sums: dict[int, bytes] = {}  # by sequence index: float64 [hidden_size], over its pooled rows
    num_rejected: list[int] = []  # if the plan has drafts: how many last samples of each sequence are void
    draft_token_ids: dict[int, list[int]] = {}  # by sequence index: at least `num_to_draft` new drafts
    draft_confidences: dict[int, list[float]] = {}  # the chance of each, if those before it are accepted
    emulated_instructions: int = 0  # all that the rank's emulator has executed since it started
