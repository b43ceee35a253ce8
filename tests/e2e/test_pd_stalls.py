"""A transfer that stalls, or the code behind it failing, never leaves a request hanging."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.processes import patched, wait_until

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"


def ticketed(prefill, length):
    body = {"prompt": pd.ids(length, length), "max_tokens": 4, "temperature": 0}
    leg = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    return body | {"kv_transfer_params": prefill.json(COMPLETIONS, leg)["kv_transfer_params"]}


def test_a_frozen_prefill_costs_a_retryable_refusal_and_short_prompts_pass(tmp_path):
    env = patched(tmp_path, "from atomlike.kv_transfer import channel\nchannel.SILENCE_S = 3\n")
    model = tiny("llama")
    pair = pd.prefill(model), pd.decode(model, "shm", "--num-kv-blocks", 64, env=env)
    with pd.running(*pair) as (prefill, decode), ThreadPoolExecutor(2) as clients:
        decode.json(COMPLETIONS, ticketed(prefill, 5))
        long = ticketed(prefill, 40 * 16)
        for process in prefill.family():
            process.send_signal(signal.SIGSTOP)
        stalled = clients.submit(decode.request, COMPLETIONS, long)
        wait_until(lambda: decode.metric("kv_cache_blocks_quarantined") == 40, "the quarantine")
        decode.json(COMPLETIONS, {"prompt": pd.ids(5), "max_tokens": 1})
        status, reply = stalled.result()
        assert status == 503 and b"silent prefill" in reply
        for process in prefill.family():
            process.send_signal(signal.SIGCONT)
        pd.wait_for_idle(prefill, decode)
        decode.json(COMPLETIONS, ticketed(prefill, 40 * 16))


@pytest.mark.parametrize("broken", ["Consumer.load", "_PrefillPeer._on_done"])
def test_a_bug_in_the_transfer_thread_ends_the_server(tmp_path, broken):
    env = patched(
        tmp_path, f"from atomlike.kv_transfer.pd import consumer\nconsumer.{broken} = lambda *_: 1 / 0\n"
    )
    model = tiny("llama")
    with pd.running(pd.prefill(model), pd.decode(model, env=env)) as (prefill, decode):
        assert decode.request(COMPLETIONS, ticketed(prefill, 20))[0] == 503
        assert decode.process.wait(60) and "ZeroDivisionError" in decode.log
