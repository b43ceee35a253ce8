"""The Python API, `LLM` and `AsyncLLM`, on a tiny model."""

import asyncio
import contextlib
import gc
import logging
import subprocess
import sys

import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import atomlike
from atomlike import LLM, AsyncLLM, ConfigError, EngineError, RequestError, SamplingParams
from atomlike.frontend.output_collector import RequestOutputCollector
from atomlike.frontend.output_processor import OutputProcessor
from tests.server.tools import CONTEXT, HELLO, TOOLS, long_model
from tests.support.checkpoints import EOS, VOCAB_SIZE
from tests.support.processes import environment, wait_until

SETTINGS = {"threads": 1, "num_kv_blocks": 16384}
ENDLESS = SamplingParams(n=3, max_tokens=CONTEXT - 100, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    with LLM(long_model(), **SETTINGS) as started:
        yield started


@pytest.fixture
def run(llm):
    """Run an async test on the `AsyncLLM` inside `llm`, so that no second engine has to start."""
    return lambda test: llm._wait(test(llm._llm))


def metrics(llm):
    families = text_string_to_metric_families(llm.metrics())
    return {
        (s.name.removeprefix("atomlike:"), *s.labels.values()): s.value for f in families for s in f.samples
    }


async def until(llm, name, condition):
    async with asyncio.timeout(60):
        while not condition((metrics(llm))[(name,)]):
            await asyncio.sleep(0.01)


def test_the_error_for_a_batch_names_the_bad_prompt(llm):
    for call, field in [
        (lambda: llm.generate(["a", [5], [VOCAB_SIZE], "b"]), "prompt"),
        (lambda: llm.generate([[5], [5], [5] * CONTEXT]), "prompt"),
        (lambda: llm.chat([HELLO, HELLO, [{"content": "no role"}]]), "messages"),
    ]:
        with pytest.raises(RequestError, match="at index 2 of the batch") as refused:
            call()
        assert refused.value.field.startswith(field)


def test_a_stream_may_name_its_replica(run):
    async def test(llm):
        params = SamplingParams(max_tokens=1)
        for start, prompt in ((llm.generate, "a"), (llm.chat, HELLO)):
            assert [out async for out in start(prompt, params, data_parallel_rank=0)]
            with pytest.raises(RequestError, match="data_parallel_rank: must be from 0 to 0"):
                await anext(start(prompt, params, data_parallel_rank=1))

    run(test)


def test_strings_ids_and_arrays_give_the_same_outputs(llm):
    params = SamplingParams(n=2, max_tokens=8, seed=1, logprobs=1, prompt_logprobs=0, ignore_eos=True)
    outputs = llm.generate(["Hello", "Bye"], params)
    assert [(out.index, len(out.token_ids), out.finish_reason) for out in outputs] == [
        (0, 8, "length"),
        (1, 8, "length"),
    ] * 2
    ids = outputs[0].prompt_token_ids
    assert len(outputs[1].prompt_logprobs) == len(ids) - 1 and len(outputs[1].logprobs) == 8
    for same in ("Hello", ids, [ids], np.array(ids), np.array([ids])):
        assert llm.generate(same, params) == outputs[:2]
    assert llm.generate([]) == []


def test_each_prompt_may_have_its_own_params(llm):
    each = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (1, 3)]
    assert [len(out.token_ids) for out in llm.generate(["a\ud83d", "b"], each)] == [1, 3]


def test_chat_parses_calls_and_binds_answers(llm):
    named = {"type": "function", "function": {"name": "now"}}
    [out] = llm.chat(HELLO, SamplingParams(temperature=0), tools=TOOLS, tool_choice=named)
    assert (out.text, out.tool_calls[0].name, out.finish_reason) == ("", "now", "tool_calls")
    required = llm.chat(HELLO, SamplingParams(n=8, seed=0), tools=TOOLS, tool_choice="required")
    assert [len(out.tool_calls) for out in required] == [1] * 8  # This template does not show tools.
    assert [out.text for out in llm.chat([HELLO, HELLO], choice=["yes"])] == ["yes", "yes"]


@pytest.mark.parametrize(
    ("prompts", "params", "field"),
    [
        (["ok", ""], ENDLESS, "prompt"),
        ([[VOCAB_SIZE]], None, "prompt"),
        ([[1.5]], None, "prompt"),
        ([b"abcd"], None, "prompt"),
        (["ok"], SamplingParams(logit_bias={VOCAB_SIZE: 1}), "logit_bias"),
        (["ok"], [ENDLESS] * 2, "params"),
    ],
)
def test_one_bad_prompt_refuses_the_batch_and_leaves_nothing_running(llm, run, prompts, params, field):
    with pytest.raises(RequestError) as refusal:
        llm.generate(prompts, params)
    assert refusal.value.field == field
    run(lambda inner: until(inner, "kv_cache_blocks_used", lambda used: used == 0))


def test_steps_that_pile_up_reach_a_late_reader_once_and_in_order(llm, run, caplog):
    params = SamplingParams(n=2, max_tokens=400, ignore_eos=True, logprobs=1, seed=2)

    async def read_late(inner):
        before = metrics(inner)
        stream = inner.generate([5, 6], params)
        deltas = [await anext(stream)]
        await until(
            inner,
            "generation_tokens_total",
            lambda count: count == before[("generation_tokens_total",)] + 800,
        )
        await asyncio.sleep(0.1)
        deltas += [delta async for delta in stream]
        assert (metrics(inner))[("stream_deltas_merged_total",)] > before[("stream_deltas_merged_total",)]
        return deltas

    with caplog.at_level(logging.WARNING):
        deltas = run(read_late)
    assert len(deltas) < 400 and caplog.text.count("back-pressure") == 1
    for whole in llm.generate([5, 6], params):
        own = [delta for delta in deltas if delta.index == whole.index]
        assert [token for delta in own for token in delta.token_ids] == whole.token_ids
        assert [entry for delta in own for entry in delta.logprobs] == whole.logprobs
        assert "".join(delta.text for delta in own) == whole.text
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + ["length"]


def test_a_stop_inside_a_merged_chunk_cuts_ids_and_logprobs(run):
    async def read_late(inner):
        stream = inner.generate(
            [5], SamplingParams(stop="!", logprobs=0), choice=["#" * 300 + "!" + "#" * 50]
        )
        deltas = [await anext(stream)]
        await until(inner, "kv_cache_blocks_used", lambda used: used == 0)
        return deltas + [delta async for delta in stream]

    deltas = run(read_late)
    assert "".join(delta.text for delta in deltas) == "#" * 300 and deltas[-1].finish_reason == "stop"
    assert (
        sum(len(delta.token_ids) for delta in deltas) == sum(len(delta.logprobs) for delta in deltas) == 301
    )


@pytest.mark.parametrize("prompt", ["text", [5, 6]])
@pytest.mark.parametrize("how", ["close", "cancel"])
def test_closing_or_cancelling_aborts_every_choice_and_keeps_nothing(run, prompt, how):
    async def leave(inner):
        series, stream, begun = (
            (metrics(inner)).keys(),
            inner.generate(prompt, ENDLESS),
            asyncio.Event(),
        )

        async def read():
            async for _ in stream:
                begun.set()

        if how == "close":
            await anext(stream)
            await stream.aclose()
        else:
            reading = asyncio.create_task(read())
            await begun.wait()
            reading.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await reading
        await until(inner, "kv_cache_blocks_used", lambda used: used == 0)
        assert (metrics(inner)).keys() == series

    run(leave)
    gc.collect()
    assert not [
        thing for thing in gc.get_objects() if type(thing) in (OutputProcessor, RequestOutputCollector)
    ]


def test_every_prompt_of_a_batch_is_checked_before_any_is_submitted(llm):
    before = metrics(llm._llm)["requests_total", "0"]
    with pytest.raises(RequestError, match="max_tokens"):
        llm.generate([[5], [5] * 200], ENDLESS)
    assert metrics(llm._llm)["requests_total", "0"] == before


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_abort_ends_every_choice_of_the_named_request_only(run, method):
    async def abort_one(inner):
        prompt = "text" if method == "generate" else HELLO
        named, other = (getattr(inner, method)(prompt, ENDLESS, request_id=name) for name in ("a", "b"))
        async with contextlib.aclosing(other):
            outputs = [await anext(named)]
            assert (await anext(other)).request_id == "b"
            with pytest.raises(RequestError, match=r"request_id: 'a'.*still open"):
                await anext(inner.generate([5], request_id="a"))
            await inner.abort("a")
            await inner.abort("unknown")
            outputs += [output async for output in named]
            await until(inner, "requests_running", lambda running: running == 3)
            assert (await anext(other)).finish_reason is None
        again = [output async for output in inner.generate([5], SamplingParams(max_tokens=1), request_id="a")]
        return outputs, again

    outputs, again = run(abort_one)
    assert {output.request_id for output in outputs + again} == {"a"}
    endings = sorted((output.index, output.finish_reason) for output in outputs if output.finish_reason)
    assert endings == [(0, "abort"), (1, "abort"), (2, "abort")]


def test_abort_reaches_a_request_that_is_still_being_tokenized(run):
    async def abort_early(inner):
        async with contextlib.aclosing(inner.generate("text", ENDLESS, request_id="early")) as stream:
            first = asyncio.ensure_future(anext(stream))
            await asyncio.sleep(0)
            await inner.abort("early")
            return await first

    output = run(abort_early)
    assert (output.token_ids, output.finish_reason) == ([], "abort")


def test_abort_reaches_a_stream_that_nobody_has_read_yet(run):
    async def abort_at_once(inner):
        inner.generate([5], ENDLESS, request_id="a")  # a stream that is dropped unread gives its id back
        stream = inner.generate([5], SamplingParams(max_tokens=50, ignore_eos=True), request_id="a")
        await inner.abort("a")
        return [output.finish_reason async for output in stream]

    assert run(abort_at_once) == ["abort"]


def test_requests_with_different_salts_share_no_cached_blocks(run):
    async def cached(inner):
        prompt, params = list(range(200, 265)), SamplingParams(max_tokens=1)
        return [
            output.cached_tokens
            for salt in ("a", "a", "b", None)
            async for output in inner.generate(prompt, params, cache_salt=salt)
        ]

    assert run(cached) == [0, 64, 0, 0]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("kv_transfer_params", bad) for bad in ({"x": 2**70}, {"x": "\ud83d"}, {1: 2}, "ticket")),
        ("kv_transfer_params", {"do_remote_decode": True}),  # This engine has no P/D role.
        ("cache_salt", 5),
        ("cache_salt", "\ud83d"),
        ("request_id", 5),
    ],
    ids=ascii,
)
def test_a_bad_request_keyword_is_refused_and_the_engine_stays_healthy(run, field, value):
    async def refuse(inner):
        with pytest.raises(RequestError) as refusal:
            await anext(inner.generate([5], **{field: value}))
        assert (await anext(inner.generate([5], SamplingParams(max_tokens=1)))).finish_reason
        await inner.check_health()
        return refusal.value.field

    assert run(refuse) == field


def test_a_ticket_takes_a_request_from_prefill_to_decode(llm):
    prompt, params = list(range(5, 90)), SamplingParams(n=2, min_tokens=3, max_tokens=9, seed=3)

    async def disaggregate():
        prefill, decode = (
            AsyncLLM(
                long_model(),
                threads=1,
                num_kv_blocks=64,
                max_model_len=512,
                kv_transfer_config={"kv_role": role},
            )
            for role in ("kv_producer", "kv_consumer")
        )
        async with prefill, decode:
            stream = prefill.generate(prompt, params, kv_transfer_params={"do_remote_decode": True})
            first, last = [output async for output in stream]
            assert (len(first.token_ids), first.kv_transfer_params) == (1, None)
            ids = [[], []]
            async for output in decode.generate(prompt, params, kv_transfer_params=last.kv_transfer_params):
                ids[output.index] += output.token_ids
            assert metrics(decode)[("prefill_tokens_computed_total",)] == 0
            return ids

    assert asyncio.run(disaggregate()) == [output.token_ids for output in llm.generate(prompt, params)]


def test_waiting_for_tokens_sets_no_timer(run):
    async def count_timers(inner):
        loop, timers = asyncio.get_running_loop(), []
        call_at = loop.call_at
        loop.call_at = lambda when, callback, *args, **kw: (
            timers.append(callback) or call_at(when, callback, *args, **kw)
        )
        try:
            async for _ in inner.generate([5], SamplingParams(max_tokens=200, ignore_eos=True)):
                pass
        finally:
            del loop.call_at
        return [timer for timer in timers if timer.__name__ != "_tick"]  # That one measures the loop's lag.

    assert run(count_timers) == []


def test_a_worker_with_no_tokenizer_until_its_engine_dies():
    async def embed():
        others = set(psutil.Process().children())
        async with AsyncLLM(long_model(), skip_tokenizer_init=True, **SETTINGS) as llm:
            ids = [[], []]
            async for delta in llm.generate(
                [1, 2, 3], SamplingParams(n=2, min_tokens=4, logit_bias={EOS: 100})
            ):
                ids[delta.index] += delta.token_ids
            assert [choice[4:] for choice in ids] == [[EOS], [EOS]]
            with pytest.raises(RequestError, match="stop"):
                await anext(llm.generate([1], SamplingParams(stop=".")))
            stream = llm.generate([1], ENDLESS)
            await anext(stream)
            [engine] = set(psutil.Process().children()) - others
            await llm.check_health()
            engine.kill()
            with pytest.raises(EngineError):
                async for delta in stream:
                    assert delta.finish_reason is None
            with pytest.raises(EngineError, match="signal 9"):
                await llm.check_health()
        with pytest.raises(EngineError, match="not running"):
            await anext(llm.generate([1]))

    asyncio.run(embed())


def test_a_start_that_fails_says_why_and_leaves_no_process(tmp_path):
    with pytest.raises(ConfigError, match="max_model_len"):
        LLM(long_model(), max_model_length=9)
    others = set(psutil.Process().children())
    with pytest.raises(ConfigError, match="chat template"):
        LLM(long_model(), chat_template=str(tmp_path / "absent.jinja"))
    wait_until(lambda: set(psutil.Process().children()) <= others, "the engine to exit")


def test_the_package_imports_nothing_until_asked_and_never_torch():
    code = (
        "import sys, atomlike; assert 'msgspec' not in sys.modules\n"
        "from atomlike import *; assert LLM and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=environment())
    assert not hasattr(atomlike, "OutputProcessor")


def test_nothing_slow_is_imported_before_the_engine_is_launched():
    code = (
        "import sys, atomlike.cli.serve, atomlike.frontend.llm\n"
        "early = {'fastapi', 'uvicorn', 'jinja2', 'llguidance', 'tokenizers'} & set(sys.modules)\n"
        "assert not early, early"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=environment())
