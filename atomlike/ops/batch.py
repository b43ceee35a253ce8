"""A step's inputs as the ops see them. All tensors are int32.

In shapes, T is the number of rows (tokens) in the step, and B is the number of sequences.
"""

from dataclasses import dataclass

from torch import Tensor

from atomlike.protocol.cache_spec import CacheKind

# In `RecurrentMetadata.state_reads`: the row continues from the state that the row before it left.
PREVIOUS_ROW = -2
# In `ReplayMetadata.state_lens`: the sequence neither replays nor records, like a prefill chunk or padding.
NO_REPLAY = -1
# In `AttentionMetadata.prefix_lens`: the sequence decodes, and rejected drafts may have moved it back since.
DECODING = -1


@dataclass(frozen=True, eq=False)
class AttentionMetadata:
    """Where a step's rows read and write one paged or windowed KV cache.

    A sequence's entry e is at offset `e % block_size` of block `block_table[req_pool_idx, e // block_size]`.
    Unlike in vLLM, `req_pool_indices` and `seq_lens` have a value for each row, not for each sequence.

    In a compressed cache, with r tokens to an entry, the row at position p sees (p + 1) // r entries, which
    may be none. It has a slot only if it completes an entry, that is, if r divides p + 1.
    """

    block_table: Tensor  # [max_num_seqs, blocks]; entries outside a row's length or window are stale
    req_pool_indices: Tensor  # [T]; a sequence's rows are adjacent, in order of position
    # [T]: the row attends to the entries below this. It is the row's position + 1, except under decode
    # context parallelism (DCP), where it counts only the entries that this rank holds.
    seq_lens: Tensor
    slot_mapping: Tensor  # [T]: block * block_size + offset for the row's key and value; -1: do not store
    query_start_loc: Tensor  # [B + 1]: each sequence's first row, and then T
    # These two are upper bounds that the host knows without reading from the device.
    max_query_len: int  # on the rows of any one sequence
    max_seq_len: int  # an upper bound on `seq_lens`
    # False: all the rows of a sequence have the same `seq_lens`, so each also sees the rows after it.
    causal: bool = True
    # What the host knows of each sequence. Both are empty in a padded batch, and may be if every sequence has
    # one row. A prefix is the tokens before a sequence's first row, on all DCP ranks together.
    query_lens: tuple[int, ...] = ()
    prefix_lens: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class ReplayMetadata:
    """ReplaySSM: a decoding sequence keeps its tokens' inputs to each recurrent op, and no state per token.

    It reads a state that covers only its first `state_len` tokens, and replays the records of the tokens from
    there up to its first row. It then runs its rows, and records their inputs. Its `state_writes` are all -1.

    A sequence's records are a ring of L, which is long enough for all the tokens from `state_len` through its
    last row. The ring's other records are stale, and may hold NaN.

    All tensors are [T]. Except in `positions`, every row of a sequence has the same value.
    """

    req_pool_indices: Tensor  # which ring the sequence has
    positions: Tensor  # the token at position p has record p % L
    state_lens: Tensor  # the number of tokens that the block in `state_reads` covers, or NO_REPLAY
    fold_lens: Tensor  # with a fold, state_len < fold_len <= the first row's position
    fold_writes: Tensor  # the block that gets the state after `fold_len` tokens; -1: none


@dataclass(frozen=True, eq=False)
class RecurrentMetadata:
    """Which blocks of recurrent state the rows read and write. No block is both read and written."""

    state_reads: Tensor  # [T]: a block or ZERO_STATE for a sequence's first row; PREVIOUS_ROW for the others
    state_writes: Tensor  # [T]: the block that gets the state after this row; -1: none
    query_start_loc: Tensor  # [B + 1]: each sequence's first row, and then T
    max_query_len: int  # an upper bound on the rows of any one sequence
    replay: ReplayMetadata | None = None


@dataclass(frozen=True, eq=False)
class ForwardBatch:
    input_ids: Tensor  # [T]
    positions: Tensor  # [T]
    attention: dict[CacheKind, AttentionMetadata]
    recurrent: RecurrentMetadata | None
    logits_indices: Tensor | None = None  # the rows whose hidden states are wanted, ascending; None: all
