"""Drafts with a smaller model, which has an executor and a KV cache of its own.

For each of the target model's sequences, the proposer keeps a copy with its own blocks and counters. The
copy's computed tokens are real ones, and its planned tokens after those are its drafts. It samples with the
target's settings and random numbers, so the two models agree wherever their distributions do.
"""

from array import array
from itertools import accumulate

from msgspec.structs import replace

from atomlike.config import EngineConfig
from atomlike.engine.batch import ScheduledBatch
from atomlike.engine.kv_cache.manager import KVCacheManager
from atomlike.engine.sampling import token_history
from atomlike.engine.sequence import Sequence, mark_plan_returned
from atomlike.models.loader.checkpoint import read_config
from atomlike.models.registry import read_spec
from atomlike.protocol.executor import Executor, context_length
from atomlike.protocol.plan import FAILED_TOKEN, SamplingExtras

_DEFAULT_CACHE_TOKENS = 65536


def draft_config(config: EngineConfig) -> EngineConfig:
    """The draft model's settings. It has one rank, whatever the target's layout."""
    num_kv_blocks = config.num_kv_blocks or -(-_DEFAULT_CACHE_TOKENS // config.block_size)
    draft = EngineConfig(
        model=config.draft_model or "",
        revision=config.draft_revision,
        device=config.device,
        dtype=config.dtype,
        kv_cache_dtype=config.kv_cache_dtype,
        quantization=config.quantization,
        activation_dtype=config.activation_dtype,
        threads=config.threads,
        data_parallel_size=config.data_parallel_size,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens,
        block_size=config.block_size,
        num_kv_blocks=num_kv_blocks,
        method=config.method,  # so that its model runner, too, has rows and state blocks for drafts
        num_speculative_tokens=config.num_speculative_tokens,
        load_dummy=config.load_dummy,
        enforce_eager=config.enforce_eager,
    )
    if config.max_model_len is None:
        return draft
    # A draft model with a shorter context than the server's just stops drafting there.
    trained = read_spec(read_config(draft)).max_position_embeddings
    return replace(draft, max_model_len=min(config.max_model_len, trained, num_kv_blocks * config.block_size))


class DraftModelProposer:
    is_cheap = False

    def __init__(self, executor: Executor, enable_prefix_caching: bool) -> None:
        self.executor = executor
        self._info = executor.info
        self._max_len = context_length(self._info)
        self.kv_cache = KVCacheManager(self._info.groups, enable_prefix_caching)
        self._free_indices = list(reversed(range(self._info.max_num_seqs)))
        self._copies: dict[Sequence, Sequence] = {}  # by the target's sequence

    def propose(self, sequences: list[Sequence], counts: list[int]) -> list[list[int]]:
        wanted = {}
        for sequence, count in zip(sequences, counts, strict=True):
            count = min(count, self._max_len - sequence.num_tokens)
            if count > 0 and (copy := self._synchronize(sequence)):
                wanted[copy] = count
        # Copies with the least to catch up on get the token budget first. A long prompt is computed over
        # several calls, so that it does not hold up the other sequences for long.
        drafting = sorted(wanted, key=lambda copy: copy.num_tokens - copy.num_planned_tokens)
        while drafting := self._step(drafting):
            drafting = [copy for copy in drafting if len(copy.draft_token_ids) < wanted[copy]]
        copies = [self._copies.get(sequence) for sequence in sequences]
        return [list(copy.draft_token_ids) if copy and copy in wanted else [] for copy in copies]

    def remove(self, sequence: Sequence) -> None:
        if copy := self._copies.pop(sequence, None):
            copy.blocks.free()
            self._free_indices.append(copy.req_pool_idx)

    def reset_prefix_cache(self) -> None:
        self.kv_cache.reset_prefix_cache()

    def close(self) -> None:
        self.executor.close()

    def _synchronize(self, sequence: Sequence) -> Sequence | None:
        """The sequence's copy, with its wrong drafts rolled back. None if it cannot draft now."""
        copy = self._copies.get(sequence) or self._make_copy(sequence)
        if copy is None or copy.num_computed_tokens >= sequence.num_tokens:
            return None
        end = min(copy.num_planned_tokens, sequence.num_tokens - 1)
        real = array("i", sequence.tokens.packed(copy.num_computed_tokens, end))
        num_right = next((i for i, token in enumerate(real) if token != copy.draft_token_ids[i]), len(real))
        copy.follow(sequence)
        copy.mark_computed(copy.num_computed_tokens + num_right, copy.num_planned_tokens)
        copy.draft_token_ids = []
        return copy

    def _make_copy(self, sequence: Sequence) -> Sequence | None:
        if not self._free_indices:
            return None
        num_tokens = sequence.num_tokens
        hit = self.kv_cache.find_hit(sequence.tokens, num_tokens - 1)
        if (blocks := self.kv_cache.allocate(sequence.tokens, num_tokens, hit, len(self._copies))) is None:
            return None
        copy = self._copies[sequence] = Sequence(sequence.seq_group, sequence.index)
        copy.req_pool_idx = self._free_indices.pop()
        copy.start_from(blocks, hit.length)
        return copy

    def _step(self, copies: list[Sequence]) -> list[Sequence]:
        """Run one step of the draft model, and return the copies that got a draft token from it."""
        batch = ScheduledBatch()
        for copy in copies:
            self._add_tokens(batch, copy)
        if not batch.sequences:
            return []
        self.executor.submit(batch.plan())
        token_ids, drafted = self.executor.collect().sampled_token_ids, []
        mark_plan_returned(batch.sequences)
        entries = zip(batch.sequences, batch.num_samples, accumulate(batch.num_samples), strict=True)
        for copy, num_samples, last in entries:
            if copy.num_planned_tokens <= copy.num_tokens:  # the step's input was real tokens, not a draft
                copy.mark_computed(copy.num_planned_tokens, copy.num_planned_tokens)
            if num_samples and (token := token_ids[last - 1]) != FAILED_TOKEN:
                copy.draft_token_ids.append(token)
                drafted.append(copy)
        return drafted

    def _add_tokens(self, batch: ScheduledBatch, copy: Sequence) -> None:
        """Schedule the real tokens that the copy has yet to compute, or else its newest draft."""
        start, drafts = copy.num_planned_tokens, copy.draft_token_ids
        end = min(copy.num_tokens + len(drafts), start + self._info.max_num_batched_tokens - batch.num_tokens)
        if end == start or (end := copy.blocks.allocate(end)) <= start:
            return
        num_samples = int(end >= copy.num_tokens)
        if num_samples and end - start == 2:  # this is usual after a round in which every draft was right
            num_samples = 2  # only a step that samples every row can run on mono
        history = token_history(copy, drafts) if num_samples else None
        token_ids = array("i", drafts[-1:] or copy.tokens.packed(start, end))
        batch.add(copy, token_ids, num_samples, SamplingExtras(token_history=history) if history else None)
        if copy.blocks.states:
            copy.blocks.states.advance([end], batch.num_tokens - 1, batch.cache_updates)
