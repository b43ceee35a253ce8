"""Real servers on a host with no RDMA NIC, and on IPv6."""

import json
import socket

import pytest

from tests.support import pd, processes
from tests.support.checkpoints import tiny
from tests.support.mooncake import need_no_nic


def transfer(role, **settings):
    return "--kv-transfer-config", json.dumps({"kv_role": role, "kv_connector": "mooncake", **settings})


def test_rdma_without_a_nic_stops_start_up_with_the_cause_and_the_fix():
    need_no_nic()
    flags = transfer("kv_producer", protocol="rdma")
    done = processes.run("serve", tiny("llama"), "--port", processes.free_port(), *flags, timeout=90)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    assert "lists no RDMA device (fix: " in done.stderr and '"protocol": "tcp"' in done.stderr


def test_servers_that_name_no_protocol_fall_back_to_tcp_and_pair_over_ipv6():
    need_no_nic()
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    model, env = tiny("llama"), {"ATOMLIKE_HOST_IP": "::1"}
    # A lone rank runs in the engine's process, and several run in their own, so this covers both.
    pair = (
        pd.server(model, *transfer("kv_producer"), "-pp", 2, env=env),
        pd.server(model, *transfer("kv_consumer"), env=env),
    )
    with pd.running(*pair) as (prefill, decode):
        for server in pair:
            assert "WARNING no RDMA NIC is usable, so KV moves over TCP" in server.log
            assert server.json("/kv_transfer_info")["protocol"] == "tcp"
        body = {"prompt": pd.ids(80), "seed": 1, "max_tokens": 8, "logprobs": 1}
        leg = body | {"kv_transfer_params": {"do_remote_decode": True}}
        ticket = prefill.json("/v1/completions", leg)["kv_transfer_params"]
        assert ticket["remote_host"] == "::1"
        reply = decode.json("/v1/completions", body | {"kv_transfer_params": ticket})
        assert reply["choices"] == prefill.json("/v1/completions", body)["choices"]
        pd.assert_only_decoded(decode)
