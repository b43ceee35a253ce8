"""Scripts that were written for vLLM's `LLM` and `AsyncLLM`."""

import copy
import pickle

import pytest

from atomlike import LLM, RequestError, SamplingParams
from tests.server.tools import HELLO, long_model

SAMPLED = SamplingParams(n=3, max_tokens=6, seed=1, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    with LLM(model=long_model(), threads=1, num_kv_blocks=512, max_model_len=512, seed=0) as started:
        yield started


def test_with_vllms_keyword_each_prompt_has_one_result_that_holds_its_choices(llm):
    ours = llm.generate(["the sea", [5, 6, 7]], SAMPLED)
    theirs = llm.generate([{"prompt": "the sea"}, {"prompt_token_ids": [5, 6, 7]}], sampling_params=SAMPLED)
    assert [(each.prompt, each.finished) for each in theirs] == [("the sea", True), (None, True)]
    assert theirs[1].prompt_token_ids == [5, 6, 7] and theirs[1].text == ours[3].text
    choices = [choice for result in theirs for choice in result.outputs]
    assert choices == [choice for result in ours for choice in result.outputs]
    for choice, own in zip(choices, ours, strict=True):
        assert (choice.index, choice.text, choice.token_ids) == (own.index, own.text, own.token_ids)
        assert choice.cumulative_logprob == sum(score.logprob for score in own.logprobs)
        for token, by_token, score in zip(choice.token_ids, choice.logprobs, own.logprobs, strict=True):
            assert list(by_token) == list(dict.fromkeys([token, *score.top_ids]))
            assert (by_token[token].logprob, by_token[score.top_ids[1]].rank) == (score.logprob, 2)
            assert by_token[token].decoded_token
    for sent in (pickle.loads(pickle.dumps(theirs[0])), copy.copy(theirs[0])):
        assert (sent, sent.outputs, sent.prompt) == (theirs[0], theirs[0].outputs, "the sea")


def test_a_stop_reason_is_the_string_or_the_token(llm):
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    [whole] = llm.chat(HELLO, sampling_params=SamplingParams(**greedy))
    token, letter = whole.token_ids[3], whole.text[-1]
    params = [SamplingParams(stop_token_ids=[token], **greedy), SamplingParams(stop=letter, **greedy)]
    results = [whole, *llm.chat([HELLO, HELLO], sampling_params=params)]
    assert [result.outputs[0].stop_reason for result in results] == [None, token, letter]


def test_an_async_callers_last_output_has_the_whole_answer(llm):
    async def outputs():
        stream = llm._llm.generate({"prompt": "the sea"}, sampling_params=SAMPLED, request_id="a")
        return [output async for output in stream]

    *earlier, last = llm._wait(outputs())
    [whole] = llm.generate("the sea", sampling_params=SAMPLED)
    assert last.finished and not any(output.finished for output in earlier)
    assert (last.prompt, last.prompt_token_ids) == ("the sea", whole.prompt_token_ids)
    for streamed, wanted in zip(last.outputs, whole.outputs, strict=True):
        assert streamed.cumulative_logprob == pytest.approx(wanted.cumulative_logprob)
        streamed.cumulative_logprob = wanted.cumulative_logprob
        assert streamed == wanted


def test_a_prompts_salt_and_a_reset_each_give_a_cache_miss(llm):
    def cached(**extra):
        prompt = {"prompt_token_ids": list(range(40, 100)), **extra}
        return llm.generate(prompt, SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="mine"), cached(multi_modal_data={})] == [0, 48, 0, 48]
    assert llm.reset_prefix_cache() and cached() == 0
    assert llm.embed({"prompt_token_ids": [5, 6]})[0].embedding == llm.embed([5, 6])[0].embedding


def test_a_prompt_that_cannot_be_honoured_is_refused(llm):
    with pytest.raises(RequestError, match=r"'multi_modal_data'.*at index 1"):
        llm.generate(["a", {"prompt": "a", "multi_modal_data": {"image": b""}}])
    with pytest.raises(RequestError, match="needs the key"):
        llm.generate({})
    with pytest.raises(TypeError, match="must be a SamplingParams, not dict"):
        llm.generate(["a"], sampling_params=[{"max_tokens": 1}])
    with pytest.raises(TypeError, match="only one"):
        llm.generate("a", SAMPLED, sampling_params=SAMPLED)


@pytest.mark.parametrize(
    ("use_tqdm", "terminal", "shown"),
    [(True, "0", True), (None, "1", True), (None, "0", False), (False, "1", False)],
)
def test_the_progress_bar_counts_prompts_on_standard_error(
    llm, capsys, monkeypatch, use_tqdm, terminal, shown
):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal == "1")
    llm.generate(["a", "b"], SAMPLED, use_tqdm=use_tqdm)
    llm.embed(["a", "b", "c"], use_tqdm=use_tqdm)
    out, err = capsys.readouterr()
    assert (out, "2/2" in err, "3/3" in err, "tokens/s" in err) == ("", shown, shown, shown)
