"""How much scratch memory a GPU takes for `SelectEntries`. Plans need that where Triton is not installed."""

SCORE_BYTES = 1 << 30  # the most that the scores of the rows of one pass take
ALIGNMENT = 16  # Triton compiles a kernel again for a size or an address that is no multiple of this


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def rows_per_pass(num_lists: int, num_runs: int) -> int:
    """How many rows are scored together, before their scores make room for those of the next rows."""
    return max(1, SCORE_BYTES // (4 * num_lists * aligned(num_runs) * ALIGNMENT)) * ALIGNMENT


def scratch_bytes(num_tokens: int, num_lists: int, num_runs: int) -> int:
    """The float32 scores, and a third as much for the candidates of the top-k's later rounds.

    Each round keeps an eighth of its candidates, with an index and a score for each.
    """
    rows = min(num_tokens, rows_per_pass(num_lists, num_runs))
    return rows * num_lists * aligned(num_runs) * 4 * 4 // 3
