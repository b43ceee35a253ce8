"""What a grammar may cost the engine, in memory and on the step loop."""

import contextlib
from unittest import mock

import pytest

from atomlike.engine.structured_output import compiler, grammar
from atomlike.engine.structured_output.compiler import GrammarCompiler
from atomlike.engine.structured_output.grammar import GrammarMatcher
from tests.engine.rig import Rig
from tests.engine.simulation import groups
from tests.engine.test_grammar import LETTERS, TOKENIZER, regex, text

A = LETTERS.index("a")


@pytest.fixture(scope="module")
def grammars():
    with contextlib.closing(GrammarCompiler(lambda: TOKENIZER)) as started:
        yield started


def forced(letter):
    """A grammar of a few bytes that compiles to about 8 MiB."""
    return regex(f"{letter}{{20000}}")


def test_a_grammar_that_takes_too_much_memory_is_refused_by_field(grammars, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_COMPILED_BYTES", 4 << 20)
    rig = Rig(groups("pr"), grammars=grammars)
    refusal = rig.run([3], grammar=forced("e")).reply.refusal
    assert refusal and refusal[::2] == ("regex", 400) and "the limit is 4 MiB" in refusal[1]
    assert text(rig.run([3], grammar=regex("e{3}"))) == "eee\0"


def test_grammars_in_use_share_a_total_and_idle_ones_make_room(grammars, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_TOTAL_BYTES", 20 << 20)
    held = [grammars.compile(forced(letter)).result(60) for letter in "ab"]
    rig = Rig(groups("pr"), grammars=grammars)
    refusal = rig.run([3], grammar=forced("c")).reply.refusal
    assert refusal and refusal[::2] == (None, 429)
    sharing = [rig.add([3], grammar=forced("a"), n=4, max_tokens=2) for _ in range(20)]
    rig.run_until_idle()
    assert {text(answer, 3) for answer in sharing} == {"aa"}
    held.clear()
    for letter in "cdab":  # each fits only if the requests before it have let go of theirs
        assert text(rig.run([3], grammar=forced(letter))) == letter * 8
    rig.assert_empty()


def test_a_grammar_in_use_is_not_compiled_again_after_it_has_left_the_cache(monkeypatch):
    monkeypatch.setattr(compiler, "_CACHED_GRAMMARS", 0)
    with contextlib.closing(GrammarCompiler(lambda: TOKENIZER)) as uncached:
        held = uncached.compile(regex("dd")).result(60)
        assert uncached.compile(regex("dd")).result(60) is held


def test_an_answer_that_passes_a_limit_of_one_step_fails_alone(grammars):
    rig, risky = Rig(groups("pr"), grammars=grammars), regex("ab|bc{200000}")
    failed = rig.run([3], grammar=risky, logit_bias={LETTERS.index("b"): 50})
    assert failed.reason() == "error" and "too many expressions" in failed.deltas[0][-1].error
    assert text(rig.run([3], grammar=risky, logit_bias={A: 50})) == "ab\0"


def test_stop_ids_become_bits_without_a_large_integer_for_each():
    class Id(int):
        def __rlshift__(self, other):
            shifts.append(int(self))
            return other << int(self)

    shifts, ids = [], [0, 7, 8, *range(150_000, 151_000)]
    assert grammar._as_bits(frozenset(map(Id, ids))) == sum(1 << token for token in ids)
    assert sum(shifts) <= max(ids)
    assert grammar._as_bits(frozenset()) == 0


def long_rig(grammars):
    return Rig(groups("pr", blocks=20_000), grammars=grammars, max_model_len=70_000)


def test_a_long_resumed_answer_is_replayed_over_many_steps_and_may_be_aborted(grammars):
    rig, letters = long_rig(grammars), regex("a*")
    grammars.compile(letters).result(60)
    with mock.patch.object(
        GrammarMatcher, "advance", autospec=True, side_effect=GrammarMatcher.advance
    ) as spy:
        resumed = rig.add([3], grammar=letters, resume=[[A] * 1000] * 60, n=60, max_tokens=2000)
        other = rig.add([4], max_tokens=2)
        while not other.done:
            rig.step()
        rig.abort(resumed)
        rig.run_until_idle()
    assert 0 < spy.call_count < 30_000
    rig.assert_empty()


def test_a_long_resumed_answer_is_not_held_to_the_limits_of_one_step(grammars):
    rig, sent = long_rig(grammars), [A] * 60_000
    answer = rig.run([3], grammar=regex("[a-e]{60000}"), resume=[sent], max_tokens=60_000)
    assert (answer.reply.refusal, answer.reason()) == (None, "length")
