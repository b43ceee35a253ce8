"""Plans of random tokens for start-up, when no request owns a request-pool index or a block yet."""

import bisect
from collections.abc import Callable
from functools import partial

import numpy as np

from atomlike.protocol.cache_spec import ZERO_STATE, disjoint_blocks, fit_together
from atomlike.protocol.plan import BlockCopy, BlockTableUpdate, LogitBias, Plan, SamplingMetadata
from atomlike.worker.sizing import PoolSizes

_PREFIX_TOKENS = 300  # enough for attention to split its work


def _random_tokens(count: int, vocab_size: int) -> bytes:
    return np.random.default_rng(count).integers(vocab_size, size=count, dtype=np.int32).tobytes()


def _sampling_metadata(num_seqs: int) -> list[SamplingMetadata]:
    """The options that make sampling take the most memory."""
    return [
        SamplingMetadata(
            req_pool_idx=index,
            prompt_len=1,
            temperature=1.0,
            top_p=0.9,
            logit_bias=LogitBias.pack({0: 1.0}),
            logprobs=20,
        )
        for index in range(num_seqs)
    ]


def largest_step(sizes: PoolSizes, max_num_batched_tokens: int, vocab_size: int, num_drafts: int = 0) -> Plan:
    """A step with the most tokens, sequences and drafts. They all share block 0, so its results are junk."""
    num_seqs = min(sizes.max_num_seqs, max_num_batched_tokens)
    shares = np.array_split(range(max_num_batched_tokens), num_seqs)
    query_lens = [min(len(rows), sizes.max_model_len) for rows in shares]
    return Plan(
        req_pool_indices=list(range(num_seqs)),
        start_positions=[0] * num_seqs,
        query_lens=query_lens,
        num_samples=[min(1 + num_drafts, length) for length in query_lens],
        num_to_draft=dict.fromkeys(range(num_seqs), num_drafts) if num_drafts else {},
        token_ids=_random_tokens(sum(query_lens), vocab_size),
        sampling_metadata=_sampling_metadata(num_seqs),
        state_reads=[ZERO_STATE] * num_seqs,
    )


class SharedPrefixPlans:
    """A prefill of one prefix, and decode steps whose sequences each continue it in a block of their own."""

    def __init__(self, sizes: PoolSizes, max_prefix_len: int, vocab_size: int) -> None:
        self._vocab_size, self._groups, groups = vocab_size, sizes.groups, sizes.groups
        block_tokens = min(group.block_tokens for group in groups)

        def counts(prefix_len: int, num_seqs: int) -> list[int]:
            return [group.blocks_for(prefix_len) + num_seqs for group in groups]

        def most(limit: int, needed: Callable[[int], list[int]]) -> int:
            return bisect.bisect_left(
                range(1, limit + 1), True, key=lambda n: not fit_together(groups, needed(n))
            )

        # The prefix should fill at least one block. Without a prefix a token attends only to itself, and a
        # difference in the last bit of its FP8 value would change the result a lot.
        wanted = min(max(_PREFIX_TOKENS, block_tokens), max_prefix_len, sizes.max_model_len - 1)
        # It leaves each group at least as many blocks as it takes.
        prefix_blocks = most(wanted // block_tokens, lambda n: [2 * c for c in counts(n * block_tokens, 0)])
        self._prefix_len = prefix_blocks * block_tokens
        self._max_query_len = min(block_tokens, sizes.max_model_len - self._prefix_len)
        self.max_num_seqs = most(sizes.max_num_seqs, partial(counts, self._prefix_len))
        blocks = disjoint_blocks(groups, counts(self._prefix_len, self.max_num_seqs))
        # For each group: the blocks of the prefix, and then one block for each sequence.
        self._prefix = [each[: len(each) - self.max_num_seqs] for each in blocks]
        self._own = [each[len(each) - self.max_num_seqs :] for each in blocks]
        self._tables = [index for index, group in enumerate(groups) if group.kind.name != "recurrent"]
        # A model with no recurrent group ignores the states that a plan names.
        self._states = next((index for index in range(len(groups)) if index not in self._tables), 0)

    def prefill(self) -> Plan | None:
        """None if the limits leave no whole block for a prefix."""
        if not self._prefix_len:
            return None
        return Plan(
            req_pool_indices=[0],
            start_positions=[0],
            query_lens=[self._prefix_len],
            num_samples=[1],
            token_ids=_random_tokens(self._prefix_len, self._vocab_size),
            sampling_metadata=_sampling_metadata(1),
            block_table_updates=[
                BlockTableUpdate(group, 0, 0, list(self._prefix[group])) for group in self._tables
            ],
            state_reads=[ZERO_STATE],
            state_writes=[(self._prefix_len - 1, self._prefix[self._states][0])],
        )

    def decode(self, num_seqs: int, query_len: int = 1) -> Plan:
        """`query_len` is cut to what a sequence's own block holds."""
        query_len = min(query_len, self._max_query_len)
        whole = [self._prefix_len // group.block_tokens for group in self._groups]
        own = [(group, seq, self._own[group][seq]) for group in self._tables for seq in range(num_seqs)]
        return Plan(
            req_pool_indices=list(range(num_seqs)),
            start_positions=[self._prefix_len] * num_seqs,
            query_lens=[query_len] * num_seqs,
            num_samples=[query_len] * num_seqs,
            token_ids=_random_tokens(num_seqs * query_len, self._vocab_size),
            sampling_metadata=_sampling_metadata(num_seqs),
            block_table_updates=[
                BlockTableUpdate(group, seq, 0, [*self._prefix[group][: whole[group]], block])
                for group, seq, block in own
            ],
            # The prefix may end inside one of a compressed group's longer blocks.
            block_copies=[
                BlockCopy(group, shared, block)
                for group, _, block in own
                for shared in self._prefix[group][whole[group] :]
            ],
            state_reads=[self._prefix[self._states][0] if self._prefix_len else ZERO_STATE] * num_seqs,
            state_writes=[
                ((seq + 1) * query_len - 1, self._own[self._states][seq]) for seq in range(num_seqs)
            ],
        )
