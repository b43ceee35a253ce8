"""Any interleaving of arrivals, aborts and steps gives plain decoding's answers, and leaks nothing."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from atomlike.engine.spec_decode.draft_model import DraftModelProposer
from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.protocol.executor import context_length
from tests.engine.rig import Rig
from tests.engine.simulation import POISON, SimulatedWorker, expected, groups, worker_info

KINDS = st.sampled_from(["p", "w", "r", "pw", "pr", "pwr"])
TRUNKS = {"cycle": [3 + i % 5 for i in range(24)], "mixed": [i * 7 % 29 for i in range(24)]}


class Engine(RuleBasedStateMachine):
    rig = None

    @initialize(
        kinds=KINDS,
        blocks=st.lists(st.sampled_from([2, 3, 5, 8, 13, 40]), min_size=3, max_size=3),
        block_tokens=st.sampled_from([1, 3, 4]),
        window=st.sampled_from([2, 5, 9]),
        flight=st.sampled_from([(1, True), (2, True), (2, False), (4, False)]),
        max_num_seqs=st.sampled_from([1, 3, 8]),
        budget=st.sampled_from([1, 5, 64]),
        caching=st.sampled_from([True, True, False]),
        method=st.sampled_from([None, None, "ngram", "twin", "stranger"]),
        draft_blocks=st.sampled_from([3, 12, 60]),
    )
    def start(self, kinds, blocks, block_tokens, window, flight, caching, method, draft_blocks, **limits):
        self.proposer = NgramProposer() if method else None
        if method in ("twin", "stranger"):
            drafts = groups(kinds if method == "twin" else "wr", draft_blocks, block_tokens, window)
            self.proposer = DraftModelProposer(
                SimulatedWorker(worker_info(drafts, max_num_seqs=2, budget=7)), caching
            )
        caches = groups(kinds, blocks[: len(kinds)], block_tokens, window)
        self.rig = Rig(caches, caching, self.proposer, depth=flight[0], async_scheduling=flight[1], **limits)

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

    @precondition(lambda self: self.rig.answers)
    @rule(data=st.data())
    def abort(self, data):
        answer = self.rig.answers[data.draw(st.sampled_from(sorted(self.rig.answers)[-4:]))]
        self.rig.abort(answer, data.draw(st.none() | st.integers(0, answer.params.n - 1)))

    @rule(turns=st.integers(1, 8))
    def step(self, turns):
        for _ in range(turns):
            self.rig.step()

    def teardown(self):
        if self.rig is None:
            return
        self.rig.run_until_idle()
        for answer in self.rig.answers.values():
            self.rig.check(answer)
        self.rig.assert_empty()
        if isinstance(self.proposer, DraftModelProposer):
            assert self.proposer.kv_cache.num_used_blocks == 0


TestEngine = Engine.TestCase
TestEngine.settings = settings(
    max_examples=150,
    stateful_step_count=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
