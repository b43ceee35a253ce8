"""The facts about a step that its tensors' values would give, which the meta device does not have."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from atomlike.protocol.cache_spec import CacheKind
from atomlike.protocol.plan import Plan


@dataclass(frozen=True)
class Step:
    """A batch of equal sequences. The launches may have more rows than it, which are then padding."""

    num_seqs: int
    query_len: int  # the rows of each sequence
    context: int  # the tokens of each sequence, this step's included
    decoding: bool = True
    itemsize: int = 2  # of the model's activations
    dcp_size: int = 1
    block_size: int = 16
    expert_fraction: float = 0.0  # top_k / num_experts: the chance that a token chooses a given expert
    # Under MLA, the width of a head's key without its RoPE part, and of its value, once they are expanded.
    expanded_dims: tuple[int, int] = (0, 0)
    replayed: int = 0  # under ReplaySSM, how many records a decoding sequence replays and folds in
    tokens_per_entry: int = 1  # of the cache that a call reads; `block_size` counts that cache's entries

    @property
    def num_tokens(self) -> int:
        return self.num_seqs * self.query_len

    def plan(self) -> Plan:
        """The scheduler's plan for it, without blocks. A prompt's chunk samples from only its last row."""
        count = self.num_seqs
        return Plan(
            req_pool_indices=list(range(count)),
            start_positions=[self.context - self.query_len] * count,
            query_lens=[self.query_len] * count,
            num_samples=[self.query_len if self.decoding else 1] * count,
            token_ids=bytes(4 * self.num_tokens),
            state_reads=[0] * count,
        )

    def over(self, kind: CacheKind) -> "Step":
        """The step as a call on a cache of this kind sees it."""
        return replace(
            self, tokens_per_entry=kind.tokens_per_entry, block_size=kind.block_entries(self.block_size)
        )

    @property
    def _lengths(self) -> NDArray[np.int64]:
        """[query_len]: the position of each row of a sequence, plus one."""
        return np.arange(self.context - self.query_len, self.context) + 1

    @property
    def seq_lens(self) -> NDArray[np.int64]:
        """[query_len]: how many cache entries each row of a sequence sees, on the first rank of DCP."""
        blocks, rest = np.divmod(self._lengths // self.tokens_per_entry, self.block_size * self.dcp_size)
        return blocks * self.block_size + np.minimum(rest, self.block_size)

    def oldest_entries(self, window: int = 0, chunked: bool = False) -> NDArray[np.int64]:
        """[query_len]: the first cache entry that each row of a sequence sees."""
        lengths = self.seq_lens
        return (lengths - 1) // window * window if chunked else np.maximum(lengths - (window or lengths), 0)

    def entries(self, window: int = 0, chunked: bool = False) -> int:
        """How many distinct cache entries the rows of one sequence attend to."""
        return int(self.seq_lens[-1] - self.oldest_entries(window, chunked)[0])

    def selected(self, top_k: int, span: int) -> NDArray[np.int64]:
        """[query_len]: how many entries each row attends to, if it selects `top_k` runs of `span`.

        A row's last run is taken to be among them. Under DCP, each rank is taken to hold an equal share.
        """
        runs = -(-self.seq_lens // span)
        return self.seq_lens - span * np.maximum(runs - top_k // self.dcp_size, 0)

    def selected_entries(self, top_k: int, span: int) -> float:
        """The expected number of distinct entries that a sequence's rows attend to, if they choose evenly."""
        missed_by_row = 1 - self.selected(top_k, span) / np.maximum(self.seq_lens, 1)
        missed_from_row_on = np.cumprod(missed_by_row[::-1])[::-1]
        return float(np.diff(self.seq_lens, prepend=0) @ (1 - missed_from_row_on))

    def ends_group(self, ratio: int) -> NDArray[np.bool_]:
        """[query_len]: whether each row of a sequence is the last of a group of `ratio` tokens."""
        return self._lengths % ratio == 0

    def pooled_earlier(self, ratio: int, groups: int) -> int:
        """How many tokens of earlier steps a sequence's new entries pool, if each covers so many `groups`.

        A token counts once for each entry, since each takes other features of it.
        """
        ends, earlier = self._lengths[self.ends_group(ratio)], self.context - self.query_len
        return int(np.maximum(earlier - np.maximum(ends - groups * ratio, 0), 0).sum())

    def expert_tiles(self, num_tokens: int, tile_rows: int | None = None) -> float:
        """The expected number of tiles of `tile_rows` rows that one expert fills, under uniform routing.

        Without `tile_rows`, it is the chance that the expert gets any row.
        """
        tokens, chance = min(num_tokens, self.num_tokens), self.expert_fraction
        if chance >= 1:
            return math.ceil(tokens / (tile_rows or tokens))
        loads = np.arange(1, tokens + 1)
        log_choices = np.cumsum(np.log((tokens + 1 - loads) / loads))
        binomial = np.exp(log_choices + loads * math.log(chance) + (tokens - loads) * math.log1p(-chance))
        return float(binomial @ np.ceil(loads / (tile_rows or tokens)))

    def expert_rows(self, num_tokens: int) -> float:
        """The expected number of rows that one expert gets."""
        return min(num_tokens, self.num_tokens) * self.expert_fraction
