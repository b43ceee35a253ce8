"""Any interleaving of arrivals, aborts, loads and steps gives plain decoding's answers, and leaks nothing."""

from itertools import cycle

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from atomlike.engine.spec_decode.draft_model import DraftModelProposer
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.protocol.cache_spec import ZERO_STATE
from atomlike.protocol.chunking import ChunkRule
from atomlike.protocol.executor import context_length
from tests.engine.network import GARBAGE, Network
from tests.engine.rig import Rig
from tests.engine.simulation import (
    POISON,
    SimulatedWorker,
    expected,
    groups,
    shared_groups,
    with_records,
    worker_info,
)
from tests.engine.store import Store
from tests.engine.test_transfers import prefill_leg

KINDS = st.sampled_from(["p", "w", "r", "pw", "pr", "pwr", "wr", "cw", "pcw", "cpw"])
DRAFTERS = {
    "mtp": {"method": "mtp"},
    "dspark": {"method": "dspark", "draft_model": "toy", "dspark_config": {"confidence_schedule": True}},
}
TRUNKS = {"cycle": [3 + i % 5 for i in range(24)], "mixed": [i * 7 % 29 for i in range(24)]}


class Engine(RuleBasedStateMachine):
    rig = None

    @initialize(
        kinds=KINDS,
        blocks=st.lists(st.sampled_from([2, 3, 5, 8, 13, 40]), min_size=3, max_size=3),
        per_page=st.sampled_from([None, (1, 1, 1), (4, 1, 1), (3, 2, 1), (1, 3, 2)]),
        block_tokens=st.sampled_from([1, 3, 4]),
        window=st.sampled_from([2, 5, 9]),
        flight=st.sampled_from([(1, True), (2, True), (2, False), (4, False)]),
        max_num_seqs=st.sampled_from([1, 3, 8]),
        budget=st.sampled_from([1, 5, 64]),
        chunk_rule=st.sampled_from([None, None, ChunkRule(stages=2, min_tokens=1, max_tokens=3)]),
        caching=st.sampled_from([True, True, False]),
        method=st.sampled_from([None, "ngram", "twin", "stranger", "mtp", "dspark"]),
        num_records=st.sampled_from([0, 0, 2, 7, 24]),
        draft_blocks=st.sampled_from([3, 12, 60]),
    )
    def start(self, **settings):
        self.build(**settings)

    def build(
        self,
        kinds,
        blocks,
        per_page,
        block_tokens,
        window,
        flight,
        caching,
        method,
        draft_blocks,
        num_records=0,
        **limits,
    ):
        """With `per_page` the groups share an arena, and the audit of each step finds any overlap in it."""
        self.proposer = NgramProposer() if method == "ngram" else None
        if method in DRAFTERS:
            limits["speculation"] = DRAFTERS[method]
        if method in ("twin", "stranger"):
            drafts = groups(kinds if method == "twin" else "wr", draft_blocks, block_tokens, window)
            self.proposer = DraftModelProposer(
                SimulatedWorker(worker_info(drafts, max_num_seqs=2, budget=7)), caching
            )
        caches = groups(kinds, blocks[: len(kinds)], block_tokens, window)
        if per_page:
            context = 3 * blocks[2] + 2 if {"p", "c"} <= set(kinds) else 0  # as `size_pools` does
            limits["max_model_len"] = context or 4096
            caches = shared_groups(
                kinds, blocks[0], per_page, context, block_tokens=block_tokens, window=window
            )
            if kinds[0] == "p":  # as --num-kv-blocks does
                caches = replace(caches[0], blocks=min(caches[0].blocks, 4 * blocks[1])), *caches[1:]
        self.network = network = Network()
        self.prefill = Rig(groups(kinds, 200, window=window), connector=network.producer, budget=64)
        limits |= {"depth": flight[0], "async_scheduling": flight[1]}
        self.rig = Rig(with_records(caches, num_records), caching, self.proposer, network.consumer, **limits)
        self.rig.worker.is_drafter_right = lambda position: position % 7 > 0
        for pool in self.rig.core.scheduler.kv_cache.pools:
            pool._arena._batch = 1 + blocks[2] % 3  # large arenas move several pages at a time

    @rule(
        trunk=st.sampled_from(sorted(TRUNKS)),
        shared=st.integers(0, 24),
        tail=st.lists(st.sampled_from([0, 4, 5, 6, 7, 8, 9, POISON]), min_size=1, max_size=3),
        wanted=st.integers(0, 20),
        floor=st.integers(0, 4),
        resumed=st.sampled_from([0, 0, 0, 1, 5]),
        params=st.fixed_dictionaries(
            {},
            optional={
                "n": st.integers(1, 4),
                "temperature": st.just(0),
                "stop_token_ids": st.just([6]),
                "ignore_eos": st.just(False),
                "presence_penalty": st.just(1),
                "prompt_logprobs": st.just(2),
                "logprobs": st.none(),
                "salt": st.just("other"),
                "priority": st.sampled_from([-1, 1]),
            },
        ),
    )
    def add(self, trunk, shared, tail, wanted, floor, resumed, params):
        room = context_length(self.rig.info)
        prompt = (TRUNKS[trunk][:shared] + tail)[: room - 1]
        wanted = min(max(wanted, int("prompt_logprobs" not in params)), room - len(prompt))
        params = {**params, "max_tokens": wanted, "min_tokens": min(floor, wanted)}
        first = self.rig.add(prompt, **params)
        if resumed:
            answers = [expected(self.rig.info.groups, prompt, first.params, i) for i in range(first.params.n)]
            self.rig.add(prompt, resume=[a[0][: resumed * i] for i, a in enumerate(answers, 1)], **params)

    @rule(trunk=st.sampled_from(sorted(TRUNKS)), length=st.integers(1, 24), n=st.integers(1, 2))
    def load(self, trunk, length, n):
        """The load starts at once if it can, whatever plans are in flight."""
        room = context_length(self.rig.info)
        prompt = TRUNKS[trunk][: min(length, room - 1)]
        leg = prefill_leg(self.prefill, prompt, n=n)
        self.prefill.run_until_idle()
        self.rig.add(prompt, transfer=leg.ticket, n=n, max_tokens=min(6, room - len(prompt)))
        self.rig.loop.take_input_mid_step()

    @precondition(lambda self: self.network.loads)
    @rule()
    def land(self):
        self.network.land(next(iter(self.network.loads)))

    @invariant()
    def no_plan_writes_what_a_load_may_write(self):
        """A load fills its blocks with garbage when it starts, so a plan that read them goes wrong too."""
        for spans in self.network.loads.values():
            for memory, span in zip(self.rig.worker.memory, spans, strict=True):
                rows = range(memory.group.block_tokens)
                assert all(memory[block, row] == GARBAGE for block in span.blocks for row in rows)

    @invariant()
    def no_plan_in_flight_touches_a_free_block(self):
        """A load may be given any free block, at any time."""
        kv_cache = self.rig.core.scheduler.kv_cache
        for batch in self.rig.loop._in_flight:
            updates = batch.cache_updates
            touched = [
                (kv_cache.pools[c.group], b) for c in updates.block_copies for b in (c.source, c.target)
            ]
            states = [*updates.state_reads, *(block for _, block in updates.state_writes)]
            states += [replay.fold_block for replay in updates.state_replays.values()]
            touched += [(kv_cache.state_pool, block) for block in states if block != ZERO_STATE]
            for sequence, start in zip(batch.sequences, batch.start_positions, strict=True):
                for table in sequence.blocks.tables:
                    first = table.pool.window_start(start) // table.pool.block_tokens
                    touched += [(table.pool, block) for block in table.blocks[first:]]
            assert all(pool.ref_count[block] for pool, block in touched)

    @precondition(lambda self: self.rig.answers)
    @rule(data=st.data())
    def abort(self, data):
        answer = self.rig.answers[data.draw(st.sampled_from(sorted(self.rig.answers)[-4:]))]
        self.rig.abort(answer, data.draw(st.none() | st.integers(0, answer.params.n - 1)))

    @rule(turns=st.integers(1, 8))
    def step(self, turns):
        for _ in range(turns):
            self.rig.step()
            self.no_plan_in_flight_touches_a_free_block()

    def teardown(self):
        if self.rig is None:
            return
        self.rig.run_until_idle()
        while self.network.loads or self.network.consumer.events:
            self.no_plan_writes_what_a_load_may_write()
            self.network.land_all()
            self.rig.run_until_idle()
        self.network.close()
        for answer in self.rig.answers.values():
            self.rig.check(answer)
        self.rig.assert_empty()
        if isinstance(self.proposer, DraftModelProposer):
            assert self.proposer.kv_cache.num_used_blocks == 0


class MultiStepEngine(Engine):
    """Plans run several steps, and end after any of them."""

    @initialize(
        kinds=st.sampled_from(["p", "w", "pw", "cw", "pcw"]),
        blocks=st.lists(st.sampled_from([3, 5, 8, 13, 40]), min_size=3, max_size=3),
        per_page=st.sampled_from([None, (1, 1, 1), (4, 1, 2), (3, 2, 1), (1, 3, 1)]),
        block_tokens=st.sampled_from([1, 3, 4]),
        window=st.sampled_from([2, 5, 9]),
        max_num_seqs=st.sampled_from([1, 3, 8]),
        budget=st.sampled_from([5, 64]),
        caching=st.sampled_from([True, True, False]),
        end_every=st.sampled_from([2, 5, 100]),
        method=st.sampled_from([None, None, "ngram", "twin", "mtp"]),
    )
    def start(self, end_every, **settings):
        self.build(flight=(1, False), draft_blocks=12, multi_step_s=1e6, **settings)
        self.rig.worker.has_input = cycle([False] * (end_every - 1) + [True]).__next__


class OffloadingEngine(Engine):
    """Lookups, loads and saves end at any time, and the tiers lose blocks without a word."""

    def build(self, **settings):
        size = settings["draft_blocks"] * 4
        self.store = Store(host=size, disk=200 * (settings["window"] == 5), min_load_tokens=0)
        super().build(**settings | {"caching": True, "store": self.store})

    @rule(trunk=st.sampled_from(sorted(TRUNKS)), length=st.integers(2, 24), n=st.integers(1, 2))
    def evict_and_ask_again(self, trunk, length, n):
        room = context_length(self.rig.info)
        prompt = TRUNKS[trunk][: min(length, room - 1)]
        self.rig.add(prompt, max_tokens=1)
        self.settle()
        self.rig.core.reset_prefix_cache()
        self.rig.add(prompt, n=n, max_tokens=min(6, room - len(prompt)))
        self.rig.step()

    @precondition(lambda self: self.store.calls)
    @rule(data=st.data())
    def end_a_call(self, data):
        self.store.end(data.draw(st.sampled_from(sorted(self.store.calls))))

    @precondition(lambda self: self.store.tiers["host"])
    @rule(data=st.data())
    def lose_a_block(self, data):
        self.store.lose(data.draw(st.sampled_from(list(self.store.tiers["host"]))))

    def settle(self):
        self.rig.run_until_idle()
        while self.store.calls or self.network.loads or self.network.consumer.events:
            self.store.end_all()
            self.network.land_all()
            self.rig.run_until_idle()

    def teardown(self):
        if self.rig:
            self.settle()
            self.store.close()
        super().teardown()


TestEngine, TestMultiStepEngine = Engine.TestCase, MultiStepEngine.TestCase
TestOffloadingEngine = OffloadingEngine.TestCase
TestEngine.settings = settings(
    max_examples=150,
    stateful_step_count=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestMultiStepEngine.settings = settings(TestEngine.settings, max_examples=60)
TestOffloadingEngine.settings = settings(TestEngine.settings, max_examples=100)
