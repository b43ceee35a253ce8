"""Prefill, decode and router processes for tests, and what to ask them."""

import contextlib
import json
import subprocess
import sys
import tempfile

import numpy as np

from tests.support.mooncake import need_mooncake
from tests.support.processes import Service, free_port, wait_until

SWITCHES = {
    "b64": {"ATOMLIKE_PD_PROMPT_IDS_B64": "1"},
    "fresh": {"ATOMLIKE_KV_POLL_FRESH_WAIT_MS": "20"},
    "early": {"ATOMLIKE_PD_EARLY_T0": "1"},
}
ALL_ON = {name: value for switch in SWITCHES.values() for name, value in switch.items()}
CHAT = [{"role": "user", "content": "Tell me about the lighthouse keeper and his lamp."}]


def server(model, *flags, env=None, port=None):
    return Service("serve", model, "--threads", 1, "--num-kv-blocks", 512, *flags, env=env, port=port)


def in_role(role, model, connector, *flags, **options):
    if connector == "mooncake":
        need_mooncake()
    transfer = {"kv_role": role, "kv_connector": connector, "protocol": "tcp"}
    return server(model, "--kv-transfer-config", json.dumps(transfer), *flags, **options)


def prefill(model, connector="shm", *flags, **options):
    return in_role("kv_producer", model, connector, *flags, **options)


def decode(model, connector="shm", *flags, **options):
    return in_role("kv_consumer", model, connector, *flags, **options)


def router(prefills, decodes, *flags, env=None):
    urls = ["--prefill", *(each.url for each in prefills), "--decode", *(each.url for each in decodes)]
    return Service("route", *urls, *flags, env=env)


class VllmRouter(Service):
    """PyPI's router, in its default P/D mode."""

    def __init__(self, prefill_server, decode_server):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        line = (
            f"--vllm-pd-disaggregation --prefill {prefill_server.url} --decode {decode_server.url} "
            f"--host 127.0.0.1 --port {self.port} --prometheus-host 127.0.0.1 "
            f"--prometheus-port {free_port()} --worker-startup-check-interval 1"
        )
        words = [sys.executable, "-m", "vllm_router.launch_router", *line.split()]
        self.process = subprocess.Popen(words, stdout=self._log, stderr=self._log)


@contextlib.contextmanager
def running(*services):
    """Wait for services that are starting side by side, and stop them all afterwards."""
    with contextlib.ExitStack() as stack:
        for service in services:
            stack.callback(service.kill)
        yield [service.__enter__() for service in services]


@contextlib.contextmanager
def deployment(model, connector, prefill_flags=(), decode_flags=(), env=None):
    """(prefill, decode, router)"""
    pair = (
        prefill(model, connector, *prefill_flags, env=env),
        decode(model, connector, *decode_flags, env=env),
    )
    with running(*pair), router(pair[:1], pair[1:], env=env) as front:
        yield *pair, front


def ids(length, seed=0):
    return [(seed * 53 + position * position * 7 + position) % 320 + 5 for position in range(length)]


def fold(events):
    """What a client makes of a stream, on any route: by choice, each field's pieces joined."""
    choices = {}
    for event in events:
        if "type" in event:  # /v1/messages
            ending = lasting(event.get("usage", {}))
            _join(choices.setdefault(0, {}), {"events": [] if "delta" in event else [event["type"]]} | ending)
            _join(
                choices[0], {name: value for name, value in event.get("delta", {}).items() if name != "type"}
            )
        elif "meta_info" in event:  # /generate
            choices[event["index"]] = lasting(event)
        else:
            assert "error" not in event, event
            for choice in event["choices"]:
                _join(choices.setdefault(choice["index"], {}), choice | {"index": None})
            _join(choices.setdefault("reply", {}), lasting(event) | {"choices": None, "object": None})
    return choices


def _join(whole, part):
    for name, value in part.items():
        if name == "tool_calls":
            for call in value:
                _join(whole.setdefault(f"call {call['index']}", {}), lasting(call) | {"index": None})
        elif isinstance(value, dict):
            _join(whole.setdefault(name, {}), value)
        elif value is not None:
            whole[name] = whole[name] + value if name in whole else value


def prompt_tokens(usage):
    """Add up the three counts of input in a usage of /v1/messages."""
    return usage["input_tokens"] + usage["cache_creation_input_tokens"] + usage["cache_read_input_tokens"]


def lasting(value):
    """A reply without what differs from one run to the next."""
    passing = ("id", "created", "model", "cached_tokens", "e2e_latency")
    if isinstance(value, dict) and "cache_read_input_tokens" in value:
        return {"input_tokens": prompt_tokens(value), "output_tokens": value["output_tokens"]}
    if isinstance(value, dict):
        return {name: lasting(part) for name, part in value.items() if name not in passing}
    return list(map(lasting, value)) if isinstance(value, list) else value


def answer(service, path, body, stream):
    reply = fold(service.stream(path, body)) if stream else lasting(service.json(path, body))
    return as_float32(reply)


def as_float32(reply):
    """Logprobs are float32. vllm-router re-encodes them as doubles, and can change the last of 53 bits."""
    return json.loads(json.dumps(reply), parse_float=np.float32)


def wait_for_idle(*servers, timeout=20):
    """The default timeout is under the lease, so a hold that had to expire fails the test."""
    for each in servers:
        for gauge in ("kv_cache_blocks_used", "kv_cache_blocks_quarantined", "requests_parked_kv_load"):
            wait_until(lambda: each.metric(gauge) == 0, f"{gauge} to reach 0 at {each.url}", timeout)  # noqa: B023


def assert_only_decoded(decode_server, mono=True):
    assert decode_server.metric("prefill_tokens_computed_total") == 0, decode_server.log
    assert decode_server.metric("kv_transfer_bytes_total") > 0
    steps = {path: decode_server.metric("decode_steps_total", path=path) for path in ("mono", "standard")}
    assert steps["standard" if mono else "mono"] == 0 < steps["mono" if mono else "standard"]
