"""A toy model whose every output depends on every cache entry it reads, and a worker that runs plans on it.

A position's digest hashes its token with all that each cache group shows it, and is what the caches store.
Logprobs are made from digests, so one wrong, stale or missing entry changes them.
"""

import math
from array import array
from collections import deque, namedtuple

from msgspec.structs import replace

from atomlike.engine import loop
from atomlike.protocol.cache_spec import ZERO_STATE, CacheGroup, CacheKind, window_blocks
from atomlike.protocol.executor import MonoInfo, WorkerInfo
from atomlike.protocol.plan import (
    FAILED_TOKEN,
    PLACEHOLDER_TOKEN,
    LogitBias,
    Logprobs,
    ModelRunnerOutput,
    SampledToken,
    SamplingExtras,
    SamplingMetadata,
)

VOCAB = 32
EOS = 2
POISON = 31  # its position, and every later one, is NaN. The model never says it
NAN = -7
StepEnd = namedtuple("StepEnd", "token drafts rejected state")


def groups(kinds, blocks=64, block_tokens=4, window=6):
    """`kinds` has a letter for each group: p, w, r, or c for a paged group with 3 tokens to an entry.

    `blocks` is one number, or one per group. A block of the compressed group has two entries or more.
    """
    named = {"p": CacheKind("paged"), "w": CacheKind("windowed", window), "r": CacheKind("recurrent")}
    named["c"], sizes = CacheKind("paged", tokens_per_entry=3), {"c": 3 * max(block_tokens, 2)}
    counts = [blocks] * len(kinds) if isinstance(blocks, int) else blocks
    return tuple(
        CacheGroup(kind=named[letter], blocks=count, block_tokens=sizes.get(letter, block_tokens))
        for letter, count in zip(kinds, counts, strict=True)
    )


def entry_ends(group, start, end):
    """The positions in that range that store an entry. The toy keeps each in the row of its position."""
    ratio = group.kind.tokens_per_entry
    return range(start + -(start + 1) % ratio, end, ratio)


def shared_groups(kinds, pages, per_page=(1, 1, 1), context=0, **shape):
    """`groups` in one arena, which has `pages` beside the fewest that each group must have reserved.

    Each paged group has pages reserved for `context` tokens.
    """
    alone = groups(kinds, **shape)
    least = {"r": lambda g: 2, "w": lambda g: window_blocks(g.kind, g.block_tokens)}
    reserved = [
        least[letter](group) if letter in least else -(-group.blocks_for(context) // count)
        for letter, group, count in zip(kinds, alone, per_page, strict=False)
    ]
    return tuple(
        replace(
            group,
            blocks=(pages + own) * count,
            shared_pages=pages + sum(reserved),
            blocks_per_page=count,
            reserved_pages=own,
            states_per_sequence=3 * (group.kind.name == "recurrent"),
        )
        for group, own, count in zip(alone, reserved, per_page, strict=False)
    )


def with_records(groups, num_records):
    """The same groups with ReplaySSM."""
    return tuple(replace(g, num_records=num_records) if g.kind.name == "recurrent" else g for g in groups)


def worker_info(
    groups,
    depth=1,
    async_scheduling=True,
    max_num_seqs=8,
    budget=16,
    max_model_len=4096,
    multi_step=False,
    chunk_rule=None,
):
    return WorkerInfo(
        architecture="Toy",
        fingerprint="toy",
        device="cpu",
        dtype="float32",
        kv_cache_dtype="float32",
        threads=1,
        vocab_size=VOCAB,
        eos_token_ids=(EOS,),
        max_model_len=max_model_len,
        max_num_batched_tokens=budget,
        max_num_seqs=max_num_seqs,
        groups=groups,
        depth=depth,
        async_scheduling=async_scheduling,
        ops={},
        mono=MonoInfo(enabled=True, segments=1, max_rows=64),
        multi_step=multi_step,
        chunk_rule=chunk_rule,
    )


def pack(ids):
    return array("i", ids).tobytes()


def digest(token, views):
    return NAN if token == POISON or any(NAN in view for view in views) else hash((token, *views))


def logprobs(value, token, alternatives):
    logprob = math.nan if value == NAN else -(hash((value, token)) % 2**40) / 2**36
    return Logprobs(logprob, list(range(alternatives)), [logprob] * alternatives)


def draw(value, token, position, metadata, history, mask, mask_stops):
    """The token for `position`. Mostly the successor of `token`, so that there is something to predict."""
    if value == NAN:
        return FAILED_TOKEN
    luck = hash((value, metadata.seed, metadata.choice, position) if metadata.temperature else (value,))
    if metadata.presence_penalty:
        assert len(history) == position
        luck = hash((luck, *history))
    first = luck // 8 % POISON if luck % 8 == 0 else 3 + (token - 2) % 5
    bias, stop_ids = metadata.logit_bias, array("i", metadata.stop_ids)
    biases = dict(zip(array("i", bias.token_ids), array("f", bias.biases), strict=True)) if bias else {}
    order = sorted(range(POISON), key=lambda t: (-biases.get(t, 0), (t - first) % POISON))
    for candidate in order:
        if (mask is None or mask >> candidate & 1) and not (mask_stops and candidate in stop_ids):
            return candidate
    return FAILED_TOKEN


def expected(groups, prompt, params, choice):
    """(tokens, logprobs, finish reason, prompt logprobs) by plain decoding, with no cache to get wrong."""
    stops = (*params.stop_token_ids, *(() if params.ignore_eos else (EOS,)))
    metadata = SamplingMetadata(
        req_pool_idx=0,
        prompt_len=len(prompt),
        temperature=params.temperature,
        seed=params.seed or 0,
        choice=choice,
        stop_ids=pack(stops),
        presence_penalty=params.presence_penalty,
        logit_bias=LogitBias.pack(params.logit_bias or {}),
    )
    values, ids, scores = [], list(prompt), []

    def compute(token):
        reach = [1 if g.kind.name == "recurrent" else (g.kind.window or 2**30) - 1 for g in groups]
        seen = [
            entry_ends(g, max(len(values) - back, 0), len(values))
            for g, back in zip(groups, reach, strict=True)
        ]
        values.append(digest(token, [tuple(values[at] for at in each) for each in seen]))

    for token in prompt:
        compute(token)
    scored = [logprobs(v, t, params.prompt_logprobs or 0) for v, t in zip(values, prompt[1:], strict=False)]
    reason = "error" if values[-1] == NAN else "length"
    while reason == "length" and len(scores) < params.max_tokens:
        token = draw(values[-1], ids[-1], len(ids), metadata, ids, None, len(scores) < params.min_tokens)
        scores.append(logprobs(values[-1], token, params.logprobs or 0))
        ids.append(token)
        compute(token)
        reason = "stop" if token in stops else reason
    return ids[len(prompt) :], scores, reason, scored


class PoolMemory(dict):
    """(block, row) -> digest. A state is row 0. Writing to a page wipes what another group had there."""

    def __init__(self, group, owners):
        self.group, self.owners = group, owners if group.shared_pages else {}

    def __setitem__(self, slot, value):
        page = slot[0] // self.group.blocks_per_page
        owner, self.owners[page] = self.owners.get(page, self), self
        if owner is not self:
            for lost in [each for each in owner if each[0] // owner.group.blocks_per_page == page]:
                del owner[lost]
        super().__setitem__(slot, value)

    def update(self, values):
        for slot, value in values.items():
            self[slot] = value


class SimulatedWorker:
    """Runs a plan as late as it may, when the result is collected."""

    def __init__(self, info):
        self.info = info
        owners = {}
        self.memory = [PoolMemory(group, owners) for group in info.groups]
        self.tables = [{} for _ in info.groups]  # (req_pool_idx, entry) -> block
        self.metadata_by_index = {}
        self.last = {}  # req_pool_idx -> how its latest step ended
        self.records = {}  # (req_pool_idx, place in the ring) -> (position, state before, state after)
        self.lookahead = 0
        self.is_drafter_right = lambda position: True
        self.queue = deque()
        self.plans = []
        self.most_in_flight = 0
        self.has_input = lambda: False  # in place of polling `interrupts.descriptors`

    def submit(self, plan):
        assert sum(plan.query_lens) == plan.num_tokens <= self.info.max_num_batched_tokens
        assert len(set(plan.req_pool_indices)) == len(plan.req_pool_indices)
        assert all(0 <= req_pool_idx < self.info.max_num_seqs for req_pool_idx in plan.req_pool_indices)
        self.queue.append(plan)
        self.plans.append(plan)
        self.most_in_flight = max(self.most_in_flight, len(self.queue))
        assert len(self.queue) <= self.info.depth

    def collect(self):
        plan = self.queue.popleft()
        self._prepare(plan)
        steps = [self._step(plan)]
        if plan.max_steps == 1:
            return steps[0]
        assert self.info.multi_step and set(plan.query_lens) == set(plan.num_samples) == {1}
        assert not (plan.extras or plan.state_reads)
        last_ids = [
            [FAILED_TOKEN, *array("i", self.metadata_by_index[i].stop_ids)] for i in plan.req_pool_indices
        ]
        while len(steps) < plan.max_steps:
            tokens = steps[-1].sampled_token_ids
            if any(map(list.__contains__, last_ids, tokens)) or self.has_input():
                break
            if loop.time.monotonic() > self.interrupts.last_start[0]:
                break
            plan = replace(
                plan, token_ids=pack(tokens), start_positions=[p + 1 for p in plan.start_positions]
            )
            steps.append(self._step(plan))
        order = [(step, row) for row in range(plan.num_tokens) for step in steps]
        return ModelRunnerOutput(
            sampled_token_ids=[step.sampled_token_ids[row] for step, row in order],
            logprobs={i: step.logprobs[row] for i, (step, row) in enumerate(order) if row in step.logprobs},
            num_steps=len(steps),
            mono=True,
        )

    def set_interrupts(self, interrupts):
        self.interrupts = interrupts

    def _step(self, plan):
        result = ModelRunnerOutput(sampled_token_ids=[], mono=plan.query_lens == plan.num_samples)
        plan = replace(plan, start_positions=list(plan.start_positions), state_reads=list(plan.state_reads))
        all_ids, row = array("i", plan.token_ids), 0
        for index, count in enumerate(plan.query_lens):
            ids, req_pool_idx = all_ids[row : row + count].tolist(), plan.req_pool_indices[index]
            if ids[0] == PLACEHOLDER_TOKEN:
                assert self.info.async_scheduling and set(ids) == {PLACEHOLDER_TOKEN}
                last = self.last[req_pool_idx]
                ids = [max(last.token, 0), *last.drafts][:count]
                plan.start_positions[index] -= last.rejected
                if last.rejected and last.state is not None:
                    plan.state_reads[index] = last.state
            assert len(ids) == count and PLACEHOLDER_TOKEN not in ids
            self._run(plan, index, ids, row, result)
            row += count
            if plan.num_samples[index]:
                self.last[req_pool_idx] = self._verify_and_draft(plan, index, ids, row - 1, result)
            elif plan.num_drafts:
                result.num_rejected.append(0)
        return result

    def _verify_and_draft(self, plan, index, ids, last_row, result):
        count, sampled = plan.num_drafts.get(index, 0), result.sampled_token_ids
        drafts, first = ids[len(ids) - count :], len(sampled) - count - 1
        accepted = next((i for i, draft in enumerate(drafts) if draft != sampled[first + i]), count)
        accepted = plan.num_forced.get(index, accepted)
        sampled[first : first + accepted] = drafts[:accepted]
        rejected, token, new = count - accepted, sampled[first + accepted], []
        if plan.num_drafts:
            result.num_rejected.append(rejected)
        if index in plan.num_to_draft:
            anchor = plan.start_positions[index] + len(ids) - rejected
            for position in range(anchor, anchor + self.lookahead):
                successor = 3 + ([token, *new][-1] - 2) % 5
                new.append(successor if self.is_drafter_right(position) else POISON)
                for g, group in enumerate(self.info.groups):  # its scratch space
                    if group.kind.name == "paged":
                        self.memory[g][self._slot(g, plan.req_pool_indices[index], position)] = NAN
            result.draft_token_ids[index] = new
            result.draft_confidences[index] = [0.01 if draft == POISON else 0.9 for draft in new]
        return StepEnd(token, new, rejected, dict(plan.state_writes).get(last_row - rejected))

    def _replayed(self, plan, index, memory, ring):
        """The state that a sequence's first row starts from."""
        read, replay = plan.state_reads[index], plan.state_replays.get(index)
        state = None if read == ZERO_STATE else memory[read, 0]
        for position in range(replay.state_len, plan.start_positions[index]) if replay else ():
            recorded_at, before, after = self.records[plan.req_pool_indices[index], position % ring]
            assert (recorded_at, before) == (position, state)
            state = after
            if position + 1 == replay.fold_len:
                memory[replay.fold_block, 0] = state
        return state

    def check(self):
        pass

    def close(self):
        pass

    def _prepare(self, plan):
        for metadata in plan.sampling_metadata:
            self.metadata_by_index[metadata.req_pool_idx] = metadata
            self.last.pop(metadata.req_pool_idx, None)
            self.tables = [
                {at: b for at, b in table.items() if at[0] != metadata.req_pool_idx} for table in self.tables
            ]
        for write in plan.block_table_updates:
            for entry, block in enumerate(write.blocks, write.first):
                assert 0 <= block < self.info.groups[write.group].addressable_blocks
                self.tables[write.group][write.req_pool_idx, entry] = block
        for copy in plan.block_copies:
            memory = self.memory[copy.group]
            for row in range(self.info.groups[copy.group].block_tokens):
                memory[copy.target, row] = memory.get((copy.source, row))
        written = [block for _, block in plan.state_writes]
        written += [replay.fold_block for replay in plan.state_replays.values() if replay.fold_block >= 0]
        assert len(set(written)) == len(written) and not set(written) & set(plan.state_reads)

    def _slot(self, group, req_pool_idx, position):
        entry, row = divmod(position, self.info.groups[group].block_tokens)
        return self.tables[group][req_pool_idx, entry], row

    def _compute(self, plan, index, position, token, row, before):
        req_pool_idx, views = plan.req_pool_indices[index], []
        for g, (group, memory) in enumerate(zip(self.info.groups, self.memory, strict=True)):
            if group.kind.name != "recurrent":
                first = max(position - group.kind.window + 1, 0) if group.kind.window else 0
                views.append(
                    tuple(
                        memory[self._slot(g, req_pool_idx, at)] for at in entry_ends(group, first, position)
                    )
                )
            else:
                before = self._replayed(plan, index, memory, group.num_records) if before is None else before
                views.append(() if before is None else (before,))
        value = digest(token, views)
        for g, (group, memory) in enumerate(zip(self.info.groups, self.memory, strict=True)):
            if group.kind.name != "recurrent":
                for at in entry_ends(group, position, position + 1):
                    memory[self._slot(g, req_pool_idx, at)] = value
            elif index in plan.state_replays:
                assert position - plan.state_replays[index].state_len < group.num_records
                self.records[req_pool_idx, position % group.num_records] = position, before, value
            else:
                memory.update({(block, 0): value for at, block in plan.state_writes if at == row})
        return value

    def _run(self, plan, index, ids, first_row, result):
        req_pool_idx, extra, value = (
            plan.req_pool_indices[index],
            plan.extras.get(index, SamplingExtras()),
            None,
        )
        metadata, targets = self.metadata_by_index[req_pool_idx], array("i", extra.prompt_logprob_ids or b"")
        for offset, token in enumerate(ids):
            position = plan.start_positions[index] + offset
            value = self._compute(plan, index, position, token, first_row + offset, value)
            if offset < len(targets):
                score = logprobs(value, targets[offset], extra.num_prompt_logprobs)
                result.prompt_logprobs.setdefault(index, []).append(score)
            if (sample := offset - len(ids) + plan.num_samples[index]) < 0:
                continue
            history = array("i", extra.token_history or b"")[: position + 1]
            mask = (
                int.from_bytes(extra.grammar_bitmasks[sample], "little") if extra.grammar_bitmasks else None
            )
            masked, allowed = (
                SampledToken(
                    drawn, None if metadata.logprobs is None else logprobs(value, drawn, metadata.logprobs)
                )
                for drawn in (
                    draw(value, token, position + 1, metadata, history, mask, m) for m in (True, False)
                )
            )
            sampled = masked if position + 1 < metadata.stops_allowed_from else allowed
            if sampled.logprobs:
                result.logprobs[len(result.sampled_token_ids)] = sampled.logprobs
            result.sampled_token_ids.append(sampled.token)
            if extra.first_token_pair:
                result.first_token_pairs[index] = (masked, allowed)
