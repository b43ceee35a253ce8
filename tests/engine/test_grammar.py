import contextlib
import json
import re
import sys
import threading
from typing import ClassVar
from unittest import mock

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from atomlike.engine.spec_decode.ngram import NgramProposer
from atomlike.engine.structured_output import compiler, trial
from atomlike.engine.structured_output.compiler import GrammarCompiler
from atomlike.engine.structured_output.grammar import GrammarMatcher
from atomlike.protocol import metrics
from atomlike.protocol.engine_messages import Grammar
from tests.engine.rig import Rig
from tests.engine.simulation import EOS, POISON, groups
from tests.support.processes import wait_until

LETTERS = '~|\0abcde{}":, truflsn01234567[]'


class Letters:
    eos_token_id, bos_token_id = EOS, None
    special_token_ids: ClassVar = [EOS]
    tokens: ClassVar = [b"<eos>" if letter == "\0" else letter.encode() for letter in LETTERS] + [b"!"]

    def __call__(self, text):
        return [LETTERS.index(letter) for letter in text.decode() if letter in LETTERS]


TOKENIZER = LLTokenizer(TokenizerWrapper(Letters()), slices=[])
OBJECT = {"type": "object", "properties": {"a": {"type": "boolean"}}, "additionalProperties": False}
WIDE = {"type": "object", "properties": {f"a{i}": {"type": "boolean"} for i in range(8000)}}


GRAMMARS = GrammarCompiler(lambda: TOKENIZER)


def teardown_module():
    GRAMMARS.close()


def regex(pattern):
    return Grammar(source=LLMatcher.grammar_from_regex(pattern), field="regex")


def schema(value):
    source = LLMatcher.grammar_from_json_schema(value, {"whitespace_flexible": False})
    return Grammar(source=source, field="response_format")


def text(answer, index=0):
    return "".join(LETTERS[token] for token in answer.tokens(index))


def engine(**settings):
    return Rig(groups("pr"), grammars=GRAMMARS, **settings)


def test_each_choice_follows_the_grammar_at_depth_two():
    answer = engine(depth=2).run([3, 4], grammar=regex("[a-e]{3}[0-7]{1,9}"), n=4, max_tokens=20)
    assert all(re.fullmatch("[a-e]{3}[0-7]{1,9}\0", text(answer, index)) for index in range(4))
    assert {answer.reason(index) for index in range(4)} == {"stop"}


def test_no_stop_id_ends_a_value_early():
    answer = engine().run(
        [3],
        grammar=regex('"[a-e~]{9}"'),
        stop_token_ids=[0],
        logit_bias={0: 9, EOS: 8},
        max_tokens=20,
    )
    assert re.fullmatch('"[a-e]{9}"~', text(answer))


def test_min_tokens_holds_while_the_grammar_can_go_on_and_no_longer():
    rig, eager = engine(), {"min_tokens": 8, "max_tokens": 20, "logit_bias": {EOS: 9}}
    assert text(rig.run([3], grammar=regex("a*"), **eager)) == "a" * 8 + "\0"
    assert text(rig.run([3], grammar=schema({"type": "boolean"}), **eager)) in ("true\0", "false\0")


def test_a_resumed_answer_goes_on_inside_its_value():
    rig, params = engine(), {"grammar": schema({**OBJECT, "required": ["a"]}), "max_tokens": 30}
    whole = rig.run([3], **params)
    assert set(json.loads(text(whole)[:-1])) == {"a"}
    for cut in range(len(whole.tokens()) + 1):
        rest = rig.run([3], resume=[whole.tokens()[:cut]], **params)
        assert (rest.tokens(), rest.reason()) == (whole.tokens()[cut:], "stop")
    assert rig.run([3], resume=[[3]], **params).reply.refusal[0] == "resume_token_ids"
    rig.assert_empty()


def test_speculation_changes_nothing_under_a_grammar():
    params = {"grammar": regex("([a-e]{7},){6}[0-7]*"), "max_tokens": 70, "min_tokens": 60, "n": 2}
    plain, rig = engine().run([3, 4], **params), engine(proposer=NgramProposer())
    drafted = rig.run([3, 4], **params)
    assert [text(drafted, index) for index in (0, 1)] == [text(plain, index) for index in (0, 1)]
    assert rig.metric(metrics.ACCEPTED_TOKENS) > 0


@pytest.mark.parametrize("floor", [0, 1])
@pytest.mark.parametrize("pattern", ["a*", "", "[0-7]{2}[a-e]{3}"])
def test_t0_obeys_the_grammar_through_pd(network, pattern, floor):
    params = {"grammar": regex(pattern), "logit_bias": {EOS: 9}, "n": 2}
    prefill, decode = engine(connector=network.producer), engine(connector=network.consumer)
    leg = prefill.run([3, 4], transfer={"do_remote_decode": True}, max_tokens=1, min_tokens=1, **params)
    answer = decode.run([3, 4], transfer=leg.ticket, min_tokens=floor, **params)
    network.land_all()
    decode.run_until_idle()
    local = engine().run([3, 4], min_tokens=floor, **params)
    assert [text(answer, index) for index in (0, 1)] == [text(local, index) for index in (0, 1)]
    assert answer.done and decode.metric(metrics.PREFILL_TOKENS) == 0


def test_a_t0_that_the_grammar_forbids_is_not_used(network):
    prefill, decode = engine(connector=network.producer), engine(connector=network.consumer)
    leg = prefill.run([3, 4], transfer={"do_remote_decode": True}, max_tokens=1)
    assert text(decode.run([3, 4], transfer=leg.ticket, grammar=regex("07"))) == "07\0"


def test_a_grammar_that_does_not_compile_is_refused_by_field():
    rig = engine()
    answer = rig.run([3], grammar=regex("(a"))
    assert answer.reply.refusal[0] == "regex" and not answer.deltas[0]
    rig.assert_empty()


@pytest.fixture
def grammars(monkeypatch):
    """A compiler of the test's own, which gives up soon."""
    monkeypatch.setattr(compiler, "QUICK_CPU_SECONDS", 0.1)
    monkeypatch.setattr(compiler, "CPU_SECONDS", 0.5)
    with contextlib.closing(GrammarCompiler(lambda: TOKENIZER)) as started:
        yield started


def test_a_grammar_that_would_crash_or_hog_the_compiler_is_refused_once_and_for_all(grammars):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(5000)} | {"a5000": {"type": "boolean"}}
    rig = Rig(groups("pr"), grammars=grammars)
    for hostile in (schema({"$defs": links, "$ref": "#/$defs/a0"}), schema(WIDE), regex("(a")):
        field, reason, status = rig.run([3], grammar=hostile).reply.refusal
        assert (field, status) == (hostile.field, 400) and ("too large" in reason or field == "regex")
        again = grammars.compile(Grammar(source=hostile.source, field="other"))
        assert str(again.exception(timeout=0)) == f"other: {reason}"
    assert text(rig.run([3], grammar=regex("cab"))) == "cab\0"


def test_a_slow_grammar_holds_up_neither_a_cached_one_nor_a_cheap_one(monkeypatch):
    monkeypatch.setattr(compiler, "CPU_SECONDS", 600)
    with contextlib.closing(GrammarCompiler(lambda: TOKENIZER)) as grammars:
        rig = Rig(groups("pr"), grammars=grammars)
        rig.run([3], grammar=regex("ab"))
        slow = rig.add([3], grammar=schema(WIDE))
        cached, cheap = rig.add([3], grammar=regex("ab")), rig.add([3], grammar=regex("ba"))
        rig.step()
        assert cached.reply is not None
        wait_until(lambda: rig.step() is False and cheap.done, "the cheap grammar")
        assert (text(cached), text(cheap), slow.reply) == ("ab\0", "ba\0", None)


def test_requests_for_one_grammar_share_its_compilation_and_may_leave_it(grammars, monkeypatch):
    gate, tried = threading.Event(), []
    monkeypatch.setattr(trial.GrammarTrial, "run", lambda _, source, size: tried.append(gate.wait(60)) or 0)
    left, first, second = (grammars.compile(regex("abc")) for _ in range(3))
    assert left.cancel()
    gate.set()
    assert first.result(60) is second.result(60) and tried == [True]


def test_an_unexpected_error_in_the_compiler_fails_only_its_request(grammars, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    rig = Rig(groups("pr"), grammars=grammars)
    with monkeypatch.context() as patch:
        patch.setattr(trial.ipc.Child, "receive", no_memory)
        assert rig.run([3], grammar=regex("cc")).reply.refusal[2] == 500
    assert text(rig.run([3], grammar=regex("cc"))) == "cc\0"


def test_choices_copy_their_grammar_only_when_they_run():
    compiled = mock.Mock(parser=mock.Mock(wraps=GRAMMARS.compile(regex("ab")).result(60).parser))
    matchers = [GrammarMatcher(compiled, frozenset([EOS]), 0) for _ in range(128)]
    assert matchers[0].allows(LETTERS.index("a")) and compiled.parser.deep_copy.call_count == 1


@pytest.mark.parametrize("speculate", [False, True])
def test_a_grammar_that_fails_in_an_answer_leaves_the_prefix_cache_alone(speculate):
    rig, prompt = engine(proposer=NgramProposer() if speculate else None), [3, 4, 5] * 7
    rig.run(prompt)
    answer = rig.run(prompt, grammar=regex("[ab]{40}[xy]"), max_tokens=50)  # no token spells x or y
    assert (len(answer.tokens()), answer.reason(), answer.deltas[0][-1].error_field) == (40, "error", "regex")
    assert rig.run(prompt).cached == 20


def test_a_nan_under_a_grammar_still_evicts_its_prefixes():
    rig = engine()
    answer = rig.run([5, POISON, *[3] * 20], grammar=regex("a*"))
    assert "not finite" in answer.deltas[0][-1].error
    assert not any(pool._block_by_hash for pool in rig.core.scheduler.kv_cache.pools)


def test_a_grammar_that_nothing_matches_says_so():
    assert engine().run([3], grammar=regex(r"[^\s\S]")).reply.refusal == (
        "regex",
        "allows no token here",
        400,
    )


def test_a_trial_that_cannot_start_fails_only_its_request(grammars, monkeypatch, tmp_path):
    rig = Rig(groups("pr"), grammars=grammars)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "gone"))
        assert rig.run([3], grammar=regex("bac")).reply.refusal[2] == 503
    assert text(rig.run([3], grammar=regex("bac"))) == "bac\0"


def test_others_run_and_an_abort_works_while_a_grammar_compiles():
    gate = threading.Event()
    grammars = GrammarCompiler(lambda: gate.wait(60) and TOKENIZER)
    rig = Rig(groups("pr"), grammars=grammars)
    slow, left, other = rig.add([3], grammar=regex("ab")), rig.add([3], grammar=regex("a")), rig.add([4])
    while rig.step():
        pass
    assert other.done and slow.reply is None and rig.metric(metrics.WAITING) == 2
    rig.abort(left)
    gate.set()
    rig.run_until_idle()
    grammars.close()
    assert (text(slow), text(left)) == ("ab\0", "")
    rig.assert_empty()
