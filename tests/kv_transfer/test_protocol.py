"""The protocol that Mooncake really uses, RDMA or TCP, is the one that is reported and compared."""

import logging
import os
import socket

import pytest

from atomlike.config import KVTransferConfig
from atomlike.errors import ConfigError, RequestError
from atomlike.kv_transfer.copy_list import CopyList
from atomlike.kv_transfer.transports import MemoryRegion, TransportError, mooncake
from atomlike.kv_transfer.transports.mooncake import MooncakeTransport, load_engine_class
from atomlike.protocol.kv_connector import Landed
from tests.kv_transfer import rig
from tests.kv_transfer.layouts import Shape, latent
from tests.kv_transfer.rig import Side, prompt_of
from tests.support.mooncake import need_mooncake, need_no_nic
from tests.support.processes import free_port

PROMPT = prompt_of(64)
AUTO = {"protocol": "auto"}


def pretend_nics(monkeypatch, *by_rank):
    """The next ranks report these NICs. Their bytes still travel by TCP, which works on any host."""
    real, answers = MooncakeTransport.__init__, iter(by_rank)

    def start(self, *settings):
        real(self, *settings)
        self.nics = next(answers, [])
        self.protocol = "rdma" if self.nics else "tcp"

    monkeypatch.setattr(MooncakeTransport, "__init__", start)


def test_a_server_that_fell_back_to_tcp_says_so_and_pairs_with_a_tcp_server(caplog):
    need_no_nic()
    caplog.set_level(logging.INFO, "atomlike")
    prefill, decode = Side("kv_producer", "mooncake", transfer=AUTO), Side("kv_consumer", "mooncake")
    assert (prefill.connector.info["protocol"], prefill.connector.info["ib_devices"]) == ("tcp", [[]])
    assert "serving KV over mooncake tcp;" in caplog.text and "receiving KV over mooncake tcp" in caplog.text
    key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
    spans = decode.load(key, PROMPT)
    assert isinstance(decode.wait(key)[0], Landed) and decode.has(spans, PROMPT)


def test_sides_on_different_protocols_are_refused_with_the_cause(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "atomlike")
    pretend_nics(monkeypatch, ["ionic_3"], ["ionic_2"])
    prefill, decode = Side("kv_producer", "mooncake", Shape(tp=2)), Side("kv_consumer", "mooncake")
    assert prefill.connector.info["ib_devices"] == [["ionic_3"], ["ionic_2"]]
    assert "serving KV over mooncake rdma (NICs by rank: ionic_3 ionic_2)" in caplog.text
    held, ticket = prefill.hold(PROMPT)
    with pytest.raises(RequestError, match=r"prefill has 'rdma' and decode has 'tcp'.*no usable RDMA NIC"):
        decode.claim(PROMPT, ticket)
    prefill.wait(held, timeout=20)


def test_ranks_on_different_protocols_stop_start_up(monkeypatch):
    pretend_nics(monkeypatch, ["ionic_0"], [])
    with pytest.raises(ConfigError, match=r"rank 0 on \S+ uses rdma, but rank 1 on \S+ uses tcp"):
        Side("kv_consumer", "mooncake", Shape(tp=2))


def test_a_nic_that_is_gone_when_mooncake_starts_does_not_become_tcp(monkeypatch):
    need_mooncake()
    monkeypatch.setattr(mooncake, "load_engine_class", load_engine_class)
    monkeypatch.setattr(mooncake, "select_nics", lambda *_: ["absent_0"])
    with pytest.raises(ConfigError, match=r"could not start over rdma on 127\.0\.0\.1 with absent_0"):
        MooncakeTransport(KVTransferConfig(kv_role="kv_producer"), "127.0.0.1")
    # Only the ROCm wheel has HIP IPC, so this is as much of that setting as a CPU can check.
    assert os.environ["MC_DISABLE_HIP"] == "1"


def test_a_peer_of_the_other_address_family_is_named():
    need_mooncake()
    transport = MooncakeTransport(KVTransferConfig(kv_role="kv_producer", protocol="tcp"), "127.0.0.1")
    source, _ = transport.buffer(8)
    write = transport.open(MemoryRegion(name=f"[::1]:{free_port()}", token="", address=0, nbytes=8))
    with pytest.raises(TransportError, match="one server has an IPv4 address and the other IPv6"):
        write(source, CopyList.one(0, 0, 8))


@pytest.mark.parametrize(("addresses", "ipv6"), [(["::1"], "1"), (["::1", "127.0.0.1"], None)])
def test_a_host_name_takes_ipv6_only_if_it_has_no_ipv4_address(monkeypatch, addresses, ipv6):
    answers = [answer for address in addresses for answer in socket.getaddrinfo(address, None)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: answers)
    mooncake.choose_address_family("node-1")
    assert os.environ.get("MC_USE_IPV6") == ipv6


def test_blocks_on_both_sides_of_a_gibibyte_arrive_with_the_right_checksum(monkeypatch):
    """Pages that are never touched take no memory, so pools of this size are cheap."""
    block_bytes = 4 * 16 * 576 * 2
    straddling = (1 << 30) // block_bytes
    monkeypatch.setattr(rig, "BLOCKS", straddling + 3)
    options = {"model": [latent(576)] * 4, "transfer": {"checksum": True}}
    prefill, decode = Side("kv_producer", "mooncake", **options), Side("kv_consumer", "mooncake", **options)
    assert decode.layouts[0][0].block_bytes == block_bytes
    for side in (prefill, decode):
        side.free[0] = {0, straddling, straddling + 1, straddling + 2}
    monkeypatch.setattr(MooncakeTransport, "small_bytes", 0)  # Every block goes from pool to pool.
    key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
    spans = decode.load(key, PROMPT)
    assert isinstance(decode.wait(key)[0], Landed) and decode.has(spans, PROMPT)
