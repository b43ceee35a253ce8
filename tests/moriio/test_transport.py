"""The MoRI-IO transport, on a stand-in for MoRI. tests/kv_transfer/test_transfer.py runs its layouts."""

import gc
import json
import os
import socket
import sys

import msgspec
import numpy as np
import pytest
import torch

from atomlike import ConfigError
from atomlike.config import KVTransferConfig
from atomlike.doctor import machine_checks
from atomlike.kv_transfer.copy_list import CopyList
from atomlike.kv_transfer.transports import MemoryRegion, TransportError, moriio
from atomlike.kv_transfer.transports.moriio import MoriTransport
from tests.support import pd, processes
from tests.support.checkpoints import tiny
from tests.support.sysfs import Host

pytestmark = pytest.mark.usefixtures("with_mori")

HOST = "127.0.0.1"
SOURCE = torch.arange(1000).remainder(251).add(1).to(torch.uint8)
ALL = CopyList.one(0, 0, len(SOURCE))


def config_of(**keys):
    return KVTransferConfig(kv_role="kv_producer", kv_connector="moriio", **keys)


def started(gpu=None, **keys):
    return MoriTransport(config_of(**keys), HOST, gpu)


def mori_engine(transport):
    return transport._engine._engine


def receiver():
    """A transport, its memory, and the region as it is after crossing the side channel."""
    transport = started()
    memory, region = transport.buffer(len(SOURCE))
    return transport, memory, msgspec.msgpack.decode(msgspec.msgpack.encode(region), type=MemoryRegion)


def test_pieces_arrive_across_the_parts_of_both_sides_before_the_write_returns(monkeypatch):
    monkeypatch.setattr(moriio, "PART_BYTES", 96)
    monkeypatch.setattr(moriio, "IN_FLIGHT", 5)
    sender, (_alive, memory, region) = started(), receiver()
    sender.register(SOURCE)
    assert len(mori_engine(sender).given_to_nic) == len(region.descriptors) - 1 == 11
    pieces = [(700, 3, 300), (0, 400, 1), (95, 500, 2), (10, 600, 400)]
    sender.open(region)(SOURCE, CopyList(*np.array(pieces).T))
    expected = torch.zeros_like(memory)
    for start, target, size in pieces:
        expected[target : target + size] = SOURCE[start : start + size]
    assert torch.equal(memory, expected)


def test_a_broken_queue_pair_costs_one_pairing_and_leaves_other_peers_alone():
    sender, (_first, memory, region), (_second, other_memory, other_region) = (
        started(),
        receiver(),
        receiver(),
    )
    write, write_other = sender.open(region), sender.open(other_region)
    write(SOURCE, CopyList.one(0, 0, 1))
    mori_engine(sender).pairs[region.token].break_down()
    with pytest.raises(
        TransportError, match=f"could not write to {region.name} from ionic_0: transport retry"
    ):
        write(SOURCE, ALL)
    del write
    sender.open(region)(SOURCE, ALL)
    gc.collect()
    write_other(SOURCE, ALL)
    assert torch.equal(memory, SOURCE) and torch.equal(other_memory, SOURCE)


def test_a_peer_that_cannot_be_reached_or_read_is_named():
    sender, (peer, _, region) = started(), receiver()
    for descriptors, message in [
        ((), "cannot read the descriptors"),
        ((b"\x01",), "cannot read the descriptors"),
        (region.descriptors[:1], "did not register its memory in parts"),
    ]:
        with pytest.raises(TransportError, match=message):
            sender.open(msgspec.structs.replace(region, descriptors=descriptors))
    del peer
    gc.collect()
    with pytest.raises(TransportError, match=f"could not connect to {region.name}"):
        sender.open(region)(SOURCE, ALL)


def test_atoms_keys_reach_mori():
    keys = {"qp_per_transfer": 2, "post_batch_size": 3, "num_worker_threads": 5}
    keys |= {"max_send_wr": 6, "max_cqe_num": 7, "max_msg_sge": 8}
    tuning = mori_engine(started(**keys)).config
    assert {key: getattr(tuning, key) for key in keys} == keys and not tuning.enable_notification


@pytest.mark.parametrize(
    ("ib_device", "variable", "nic"),
    [
        ("", "", "ionic_6"),
        ("", "ionic_2, ionic_6", "ionic_6"),
        ("", "^" + ",".join(f"ionic_{number}" for number in range(8)), "mlx5_0"),
        ("ionic_3", "ionic_6", "ionic_3"),
        ({"1": "ionic_1"}, "", "ionic_1"),
    ],
)
def test_a_rank_gives_mori_the_one_allowed_nic_that_is_nearest(ib_device, variable, nic, monkeypatch):
    monkeypatch.setenv("MORI_RDMA_DEVICES", variable)
    assert started("0000:15:00.0", ib_device=ib_device).nics == [nic] == [os.environ["MORI_RDMA_DEVICES"]]


def test_what_cannot_work_is_refused_before_the_weights_load(monkeypatch, tmp_path):
    def refusal(host=HOST, **keys):
        with pytest.raises(ConfigError) as caught:
            MoriTransport.check(config_of(**keys), host)
        return str(caught.value)

    assert "only over RDMA" in refusal(protocol="tcp")
    assert "needs an IPv4 address of this host" in refusal("::1")
    assert "name one of ionic_0" in refusal(ib_device="rdma0")
    monkeypatch.setattr(moriio, "ROOT", tmp_path)
    assert "lists no RDMA device" in refusal()
    Host(tmp_path).add_nic("ionic_0", state="1: DOWN")
    assert "ionic_0: the port is DOWN" in refusal()
    monkeypatch.setenv("MORI_RDMA_DEVICES", "^ionic_0")
    assert "leaves out every NIC" in refusal()
    monkeypatch.setitem(sys.modules, "mori", None)
    assert "pip install amd-mori" in refusal()
    with pytest.raises(ConfigError, match=r"cannot load MoRI .*pip install amd-mori"):
        moriio.load_mori()


def test_a_host_name_that_is_loopback_here_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(socket, "gethostbyname", lambda name: "127.0.1.1")
    MoriTransport.check(config_of(), "node7")
    assert "node7 is 127.0.1.1 here, which other hosts cannot reach" in caplog.text


def test_the_doctor_reports_mori_its_nics_and_the_other_extras(monkeypatch, tmp_path):
    def findings():
        return {each.subject: each for each in machine_checks._check_extras(torch.device("cpu"), tmp_path)}

    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    monkeypatch.setattr(machine_checks, "_version", {"lmcache": "0.5.6"}.get)
    Host(tmp_path).add_nic("ionic_0")
    found = findings()
    assert (found["MoRI"].status, found["MoRI's NICs"].detail) == ("ok", "ionic_0")
    assert found["LMCache"].detail == "0.5.6 is installed" and "atomlike[dynamo]" in found["Dynamo"].fix
    monkeypatch.setitem(sys.modules, "mori.io", None)
    found = findings()
    assert "pip install amd-mori" in found["MoRI"].fix and "MoRI's NICs" not in found


@pytest.mark.slow
def test_real_servers_pair_over_it_and_answer_as_one_server_does(mori_folder):
    env = {"PYTHONPATH": os.pathsep.join([str(mori_folder), processes.environment()["PYTHONPATH"]])}

    def server(role, *flags):
        keys = {"kv_connector": "moriio", "kv_role": role, "proxy_ip": HOST, "qp_per_transfer": 2}
        return pd.server(tiny("qwen3_next"), "--kv-transfer-config", json.dumps(keys), *flags, env=env)

    body = {"prompt": pd.ids(150), "max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True}
    with pd.running(server("kv_producer", "-pp", 2), server("kv_consumer")) as (prefill, decode):
        leg = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        ticket = prefill.json("/v1/completions", leg)["kv_transfer_params"]
        moved = decode.json("/v1/completions", body | {"kv_transfer_params": ticket})
        pd.assert_only_decoded(decode)
        alone = decode.json("/v1/completions", body | {"cache_salt": "computed here"})
        assert decode.metric("prefill_tokens_computed_total") > 0 and moved["choices"] == alone["choices"]
        assert "moriio rdma (NICs by rank: ionic_0 ionic_0)" in prefill.log
        assert all("has never run against MoRI" in each.log for each in (prefill, decode))
