"""AITER's top-k of each row, for an indexer. Our own kernel makes the scores.

AITER ranks -0.0 below 0.0, but one row never has both: a sum is -0.0 only if all its weights are negative.
"""

from functools import partial

from torch import Tensor

from atomlike.ops import calls
from atomlike.ops.aiter.shared import find
from atomlike.ops.triton.cards import card_of
from atomlike.ops.triton.execute import execute
from atomlike.ops.triton.launch import Launchable
from atomlike.ops.triton.top_k import select_launches

_FEW_ROWS = 64  # AITER gives each row one workgroup, so this many would leave most of the card idle


def takes_select(call: calls.SelectEntries) -> bool:
    """AITER takes one length for each list of scores, and its top-k for decoding does not return them."""
    return call.head_weights is not None and call.scores is None and len(call.q) > _FEW_ROWS


def select(call: calls.SelectEntries) -> None:
    def top_k(rows: range, scores: Tensor) -> Launchable:
        # With one row in each of AITER's sequences, every row has its own length, in prefill too. `stable`
        # lists the entries in order, and gives a tie to the lowest.
        seq_lens, indices = (x[rows.start : rows.stop] for x in (call.metadata.seq_lens, call.indices[:, 0]))
        return partial(
            find("top_k_per_row_decode"), scores[: len(rows), 0], 1, seq_lens, indices, len(rows),
            scores.stride(0), 1, k=indices.shape[1], stable=True,
        )  # fmt: skip

    execute(select_launches(call, card_of(call.q.device), top_k), call.q.device)
