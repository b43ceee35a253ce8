"""Sleep and weight updates in real engines, servers and fleets. A fresh engine is the oracle, bit for bit."""

import asyncio
import json
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from safetensors.torch import load_file

from atomlike import LLM, EngineError, RequestError, SamplingParams
from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.processes import wait_until

SETTINGS = {"threads": 1, "num_kv_blocks": 256}
SCORED = SamplingParams(max_tokens=12, seed=3, logprobs=3, ignore_eos=True)
LONG = SamplingParams(max_tokens=600, seed=3, logprobs=0, ignore_eos=True)
BODY = {"prompt": pd.ids(70), "max_tokens": 12, "seed": 3, "logprobs": 3, "ignore_eos": True}
OLD, NEW = (lambda: tiny("llama")), (lambda: tiny("llama", seed=1))


def answer(llm, params=SCORED):
    [output] = llm.generate(pd.ids(70), params)
    return output.token_ids, output.logprobs


@pytest.fixture(scope="module")
def wanted():
    """By parameters' name: the answers of fresh engines on the old and on the new weights."""
    with LLM(OLD(), **SETTINGS) as old, LLM(NEW(), **SETTINGS) as new:
        answers = {"scored": (answer(old), answer(new)), "long": (answer(old, LONG), answer(new, LONG))}
    assert all(old != new for old, new in answers.values())
    return answers


@pytest.fixture(scope="module")
def started():
    with LLM(OLD(), **SETTINGS) as llm:
        yield llm


@pytest.fixture
def llm(started):
    started.wake_up()
    started.update_weights(OLD())
    return started


def mono_steps(llm):
    lines = llm._llm.metrics().splitlines()
    return sum(float(line.split()[-1]) for line in lines if "steps_total" in line and '"mono"' in line)


def test_an_update_drops_cached_prefixes_and_keeps_mono(llm, wanted, monkeypatch):
    old, new = wanted["scored"]
    assert answer(llm) == old
    monkeypatch.chdir(NEW().parent)  # The engine's own working directory is another.
    llm.update_weights(NEW().name)
    before = mono_steps(llm)
    assert answer(llm) == new
    assert mono_steps(llm) - before == SCORED.max_tokens - 1


def test_tensors_are_staged_only_for_as_long_as_they_are_the_weights(llm, wanted):
    for folder, expected in zip((NEW(), OLD()), reversed(wanted["scored"]), strict=True):
        llm.update_weights(pair for pair in load_file(folder / "model.safetensors").items())
        assert answer(llm) == expected
    staging = llm._llm.workers.staging.path
    assert len(list(staging.glob("tensors-*"))) == 1
    llm.update_weights(NEW())
    assert not list(staging.glob("tensors-*"))


def test_no_request_sees_two_versions(llm, wanted):
    engine = llm._llm

    async def whole(stream, first=()):
        parts = [*first, *[part async for part in stream]]
        return [t for part in parts for t in part.token_ids], [s for part in parts for s in part.logprobs]

    async def overlap():
        running = engine.generate(pd.ids(70), LONG)
        first = await anext(running)
        update = asyncio.create_task(engine.update_weights(NEW()))
        while not engine.workers.pending:
            await asyncio.sleep(0)
        update.cancel()  # A caller that leaves does not stop it.
        return await asyncio.gather(whole(running, [first]), whole(engine.generate(pd.ids(70), LONG)))

    assert tuple(llm._wait(overlap())) == wanted["long"]


def test_a_failure_is_logged_if_its_caller_has_left(llm):
    async def leave():
        update = asyncio.create_task(llm._llm.update_weights(tiny("qwen2")))
        while not llm._llm.workers.pending:
            await asyncio.sleep(0)
        update.cancel()

    with mock.patch("atomlike.frontend.worker_control.logger") as logger:
        llm._wait(leave())
        wait_until(lambda: "of another model" in str(logger.warning.call_args), "the warning")


def test_a_command_that_aborts_does_not_wait_behind_one_that_waits(llm):
    engine = llm._llm

    async def finish_reason():
        running = engine.generate(pd.ids(70), LONG)
        await anext(running)
        await asyncio.gather(engine.sleep(), engine.sleep(mode="abort"))
        return [part.finish_reason async for part in running][-1]

    assert llm._wait(finish_reason()) == "abort"


def test_a_generator_of_tensors_runs_on_the_callers_thread_and_raises_there(llm, wanted):
    def tensors():  # A trainer's device, stream and `no_grad` all belong to its thread.
        assert threading.current_thread() is threading.main_thread()
        yield from load_file(NEW() / "model.safetensors").items()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(tensors())
    assert answer(llm) == wanted["scored"][0]
    assert not list(llm._llm.workers.staging.path.glob("tensors-*"))


def test_a_folder_whose_name_is_not_unicode_is_refused(llm, tmp_path):
    with pytest.raises(RequestError, match="not valid Unicode"):
        llm.update_weights(shutil.copytree(NEW(), tmp_path / "step\udcff"))


def test_tensors_go_to_a_temporary_folder_of_any_length_and_a_lost_engine_says_so(tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 20)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with LLM(OLD(), **SETTINGS) as llm:
        llm.update_weights(load_file(NEW() / "model.safetensors"))
        assert list(folder.glob("*/tensors-*"))
        engine = llm._llm._parts.engine
        monkeypatch.setattr(engine._replicas[0]._child, "send", mock.Mock(side_effect=MemoryError))
        # A RequestError would promise that the old weights are serving.
        with pytest.raises(EngineError, match="could not be sent"):
            llm._wait(asyncio.wait_for(llm._llm.update_weights(OLD()), 30))
    with pytest.raises(EngineError, match="closed"):
        llm.sleep()


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ("/no/such/folder", "is not a folder"),
        ("", "is empty"),
        (lambda: tiny("qwen2"), "of another model"),
        ({"model.norm.weight": [1.0]}, "has shape"),
        ({"model.norm.weight": "text"}, "is not a whole tensor"),
        ([("a", [1.0]), ("a", [1.0])], "twice"),
        ({}, "has no tensors"),
        ({"a\ud800": [1.0]}, "not valid Unicode"),
        (7, "must be a folder"),
    ],
)
def test_after_a_refusal_the_old_weights_and_their_prefixes_serve(llm, wanted, weights, cause):
    answer(llm)
    with pytest.raises(RequestError, match=cause):
        llm.update_weights(weights() if callable(weights) else weights)
    [output] = llm.generate(pd.ids(70), SCORED)
    assert (output.token_ids, output.logprobs, output.cached_tokens) == (*wanted["scored"][0], 64)


@pytest.mark.parametrize("level", [1, 2])
def test_an_engine_refuses_requests_only_while_it_sleeps(llm, wanted, level):
    old, new = wanted["scored"]
    assert answer(llm) == old
    for update, expected in ((False, old), (True, new)):
        llm.sleep(level)
        llm._wait(llm._llm.check_health())
        llm.wake_up(tags=["weights"])
        if update:
            llm.update_weights(NEW())
        with pytest.raises(RequestError, match="asleep") as refused:
            answer(llm)
        assert refused.value.status == 503 and llm.is_sleeping()
        llm.wake_up(tags=["kv_cache"])
        assert answer(llm) == expected and not llm.is_sleeping()


def test_an_engine_that_has_lost_its_weights_says_so(llm, wanted, tmp_path):
    llm.update_weights(shutil.copytree(OLD(), tmp_path / "step-1"))
    llm.sleep(2)
    shutil.rmtree(tmp_path / "step-1")
    llm.wake_up()
    with pytest.raises(RequestError, match=r"cannot serve until its weights are updated.*step-1"):
        answer(llm)
    with pytest.raises(EngineError, match="cannot serve"):
        llm._wait(llm._llm.check_health())
    with pytest.raises(EngineError, match=r"has shape.*cannot serve"):
        llm.update_weights({"model.norm.weight": [1.0]})
    llm.update_weights(NEW())
    assert answer(llm) == wanted["scored"][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        (
            "qwen3_next",
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": True},
        ),
        ("llama", {"data_parallel_size": 2, "method": "draft", "draft_model": OLD}),
    ],
    ids=["tp-pp", "dp-draft"],
)
def test_every_rank_and_replica_follows(family, layout):
    layout = {name: value() if callable(value) else value for name, value in layout.items()}
    old, new = tiny(family), tiny(family, seed=1)

    def answers(llm):  # With two replicas, these go to both.
        return [
            (out.token_ids, out.logprobs) for out in llm.generate([pd.ids(70, i) for i in range(4)], SCORED)
        ]

    with LLM(new, **SETTINGS, **layout) as fresh:
        after = answers(fresh)
    with LLM(old, **SETTINGS, **layout) as llm:
        before, tensors = answers(llm), load_file(new / "model.safetensors")
        with pytest.raises(RequestError, match="has shape"):  # Only the last stage can tell.
            llm.update_weights(tensors | {"model.norm.weight": [1.0]})
        assert answers(llm) == before != after
        names, steps = sorted(tensors), mono_steps(llm)
        for half in (names[::2], names[1::2]):
            llm.update_weights({name: tensors[name] for name in half})
        assert answers(llm) == after and mono_steps(llm) > steps
        llm.sleep(2)
        llm.update_weights(old)
        llm.wake_up()
        assert answers(llm) == before


@pytest.fixture(scope="module")
def fleet():
    flags = ("--enable-admin-routes", "--served-model-name", "tiny", "--num-kv-blocks", 4096)
    flags += ("--hf-overrides", '{"max_position_embeddings": 65536}')  # An answer can then outlast a test.
    with pd.deployment(OLD(), "shm", flags, flags) as services:
        yield services


def completion(service, **fields):
    [choice] = service.json("/v1/completions", BODY | {"return_token_ids": True} | fields)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def update(service, folder, **fields):
    status, reply = service.request("/update_weights_from_disk", {"model_path": str(folder), **fields})
    return status, json.loads(reply)


@pytest.mark.slow
def test_a_fleet_is_updated_through_its_router_and_never_mixes_weights(fleet, wanted):
    prefill, decode, router = fleet
    old, new = ((ids, [score.logprob for score in scores]) for ids, scores in wanted["scored"])

    def check(expected, *, transferred):
        before = decode.metric("kv_transfer_bytes_total")
        assert completion(router) == expected
        assert (decode.metric("kv_transfer_bytes_total") > before) == transferred

    check(old, transferred=True)
    early = prefill.json("/v1/completions", BODY | {"kv_transfer_params": {"do_remote_decode": True}})
    assert update(prefill, NEW())[1]["success"]
    check(old, transferred=False)
    assert update(router, NEW())[1]["success"]
    assert completion(decode, kv_transfer_params=early["kv_transfer_params"]) == new
    check(new, transferred=True)
    assert prefill.json("/kv_transfer_info")["model"] == decode.json("/server_info")["fingerprint"]
    for service in (decode, router):
        status, reply = update(service, tiny("qwen2"))
        assert (status, reply["success"]) == (400, False) and "another model" in reply["error"]["message"]

    assert router.request("/sleep?level=3", b"")[0] == 400
    assert router.request("/sleep", b"", {"Origin": "https://elsewhere.example"})[0] == 403
    router.json("/sleep?level=2", b"")
    assert router.json("/is_sleeping") == {"is_sleeping": True} and decode.request("/health")[0] == 200
    status, reply = router.request("/v1/completions", {"prompt": [5]})
    assert status == 503 and b"asleep" in reply
    router.json("/wake_up?tags=weights", b"")
    assert update(router, OLD())[0] == 200 and prefill.json("/is_sleeping")["is_sleeping"]
    router.json("/wake_up", {"tags": ["kv_cache"]})
    check(old, transferred=True)


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        ("/v1/chat/completions", {"messages": pd.CHAT}, b'"finish_reason":"abort"'),
        (
            "/generate",
            {"text": "a", "sampling_params": {"max_new_tokens": 60000, "ignore_eos": True}},
            b'"abort"',
        ),
        ("/v1/messages", {"messages": pd.CHAT, "max_tokens": 60000}, b'"stop_reason":"pause_turn"'),
        ("/v1/responses", {"input": "a"}, b'"status":"incomplete"'),
    ],
)
def test_an_update_can_abort_the_requests_that_run(fleet, path, body, ending, stream):
    _, decode, router = fleet
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(router.request, path, body | {"ignore_eos": True, "stream": stream})
        wait_until(lambda: decode.metric("requests_running"), "the request to run")
        assert update(decode, OLD(), abort_all_requests=True)[0] == 200
    status, text = reply.result()
    assert status == 200 and ending in text, text[-600:]
