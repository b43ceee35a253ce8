"""How much scratch memory a GPU takes for `SelectEntries`. Plans need that where Triton is not installed."""

from collections.abc import Sequence

from atomlike.protocol.cache_spec import INDEX_KEY, CachePart

SCORE_BYTES = 1 << 30  # the most that the scores of the rows of one pass take
SHRINK = 8  # a round of the top-k keeps one in so many of its candidates
ALIGNMENT = 16  # Triton compiles a kernel again for a size or an address that is no multiple of this


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def rows_per_pass(num_lists: int, num_runs: int) -> int:
    """How many rows are scored together, before their scores make room for those of the next rows."""
    return max(1, SCORE_BYTES // (4 * num_lists * aligned(num_runs) * ALIGNMENT)) * ALIGNMENT


def scratch_bytes(num_tokens: int, num_lists: int, num_runs: int) -> int:
    """The float32 scores of a pass, and a score and an index for each candidate of the top-k's later rounds.

    The rounds' candidates would add up to 1 / (SHRINK - 1) of the runs, but for their last chunks.
    """
    scores = min(num_tokens, rows_per_pass(num_lists, num_runs)) * num_lists * aligned(num_runs)
    return 4 * scores + 8 * scores // (SHRINK - 2)


def reserved_bytes(parts: Sequence[CachePart], num_tokens: int, mono_rows: int, max_model_len: int) -> int:
    """What to keep free for a model with these caches. Launched steps, graphs and mono each have their own.

    This takes a row to have a score for each entry. With runs it has fewer, even in several lists.
    """
    entries = [max_model_len // part.kind.tokens_per_entry for part in parts if part.name == INDEX_KEY]
    if not any(entries):
        return 0
    return sum(scratch_bytes(rows, 1, max(entries)) for rows in (num_tokens, num_tokens, mono_rows))
