"""Transfers that go well, and tickets that must not be followed."""

import select
import subprocess
import sys
import time
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch

from atomlike.config import KVTransferConfig, make_config
from atomlike.errors import ConfigError, RequestError
from atomlike.kv_transfer import tensor_copy
from atomlike.kv_transfer.copy_list import CopyList
from atomlike.kv_transfer.pd import messages, prefault
from atomlike.kv_transfer.pd.connector import check_transport
from atomlike.kv_transfer.transports import MemoryRegion, TransportError, mooncake
from atomlike.kv_transfer.transports.mooncake import load_engine_class
from atomlike.kv_transfer.transports.registry import TRANSPORTS
from atomlike.kv_transfer.transports.shm import ShmTransport
from atomlike.protocol.kv_connector import Landed, LoadFailed, Released
from tests.kv_transfer.layouts import Shape, attention, delta, latent
from tests.kv_transfer.rig import Side, prompt_of
from tests.support.processes import environment, wait_until

CONNECTORS = pytest.mark.parametrize("connector", TRANSPORTS)
PROMPT = prompt_of(203)


def check_transfer(prefill, decode, prompt=PROMPT, cached=0):
    """Returns the bytes moved, having checked that they are right and that no others were written."""
    before = time.monotonic()
    held, ticket = prefill.hold(prompt)
    key = decode.claim(prompt, ticket)
    spans = decode.load(key, prompt, cached)
    landed, released = decode.wait(key)
    assert isinstance(landed, Landed) and before < landed.at < time.monotonic()
    assert decode.has(spans, prompt)
    assert decode.bytes_written() == released.nbytes
    assert prefill.wait(held) == [Released(held, released.nbytes)]
    return released.nbytes


@CONNECTORS
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (Shape(), Shape()),
        (Shape(block_size=5), Shape(block_size=32)),
        (Shape(pp=3), Shape(tp=4)),
        (Shape(tp=4, block_size=8), Shape(pp=2)),
    ],
)
def test_every_rank_gets_its_part(connector, source, target):
    options = {"transfer": {"checksum": True}} if source.pp > 1 else {}
    check_transfer(Side("kv_producer", connector, source), Side("kv_consumer", connector, target, **options))


@CONNECTORS
def test_a_pipeline_feeds_a_split_latent_cache(connector):
    model = [delta(4, 16), latent(576), delta(4, 16), latent(576)]
    prefill = Side("kv_producer", connector, Shape(pp=2), model)
    check_transfer(prefill, Side("kv_consumer", connector, Shape(tp=2, dcp=2), model), prompt_of(2500))


def test_shm_fills_a_pool_that_it_cannot_map():
    check_transfer(Side("kv_producer", shape=Shape(tp=2)), Side("kv_consumer", mapped=False))


def test_cached_blocks_are_not_sent():
    model = [attention()]
    prefill, prompt = Side("kv_producer", model=model), prompt_of(64)
    sizes = [
        check_transfer(prefill, Side("kv_consumer", model=model), prompt, cached) for cached in (0, 48, 64)
    ]
    assert sizes == [64 * 128, 16 * 128, 0]


def test_memory_just_ahead_of_the_transfers_is_resident_and_unharmed(monkeypatch):
    monkeypatch.setattr(prefault, "PREFAULT_TOKENS", 160)
    model = [latent(512)]
    prefill, decode = Side("kv_producer", model=model), Side("kv_consumer", model=model)
    [[layout]] = decode.layouts

    def resident_blocks():
        return Path(layout.shared_path).stat().st_blocks * 512 / layout.block_bytes

    assert resident_blocks() == 10
    decode.free[0] = set(range(13))
    key = decode.claim(PROMPT, prefill.hold(PROMPT)[1])
    spans = decode.load(key, PROMPT)
    wait_until(lambda: 22 <= resident_blocks() <= 23, "the next blocks to become resident", 20)
    assert decode.has(spans, PROMPT)


def count_writes(monkeypatch):
    writes, real = [], mooncake.MooncakeTransport._attempt
    monkeypatch.setattr(
        mooncake.MooncakeTransport,
        "_attempt",
        lambda self, peer, each: writes.extend(each) or real(self, peer, each),
    )
    return writes


def test_small_pieces_are_staged(monkeypatch):
    writes, model = count_writes(monkeypatch), [attention()] * 4
    prefill = Side("kv_producer", "mooncake", Shape(tp=2), model)
    check_transfer(prefill, Side("kv_consumer", "mooncake", model=model))
    assert len(writes) <= 8  # where a piece per row would be 3,248


def test_a_resident_gpu_is_given_no_device_work(monkeypatch):
    model, real = [attention()], tensor_copy.copy
    decode = Side("kv_consumer", "mooncake", model=model, device="cuda")

    def copy(target, source, pieces):
        assert decode.memory[0][0].data_ptr() not in (target.data_ptr(), source.data_ptr())
        real(target, source, pieces)

    monkeypatch.setattr(tensor_copy, "copy", copy)
    check_transfer(Side("kv_producer", "mooncake", Shape(tp=2), model, transfer={"checksum": True}), decode)
    with pytest.raises(ConfigError, match="the shm connector queues work on the GPU"):
        Side("kv_consumer", "shm", device="cuda")


def test_no_write_spans_two_registrations(monkeypatch):
    monkeypatch.setattr(mooncake, "REGISTRATION_BYTES", 40_000)
    model = [latent(576)] * 4
    check_transfer(Side("kv_producer", "mooncake", model=model), Side("kv_consumer", "mooncake", model=model))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("unit", [1, 2, 8, 40_000])
def test_copy_moves_just_the_pieces(device, unit):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    random = np.random.default_rng(unit)
    starts = [random.permutation(40) * 3 * unit for _ in range(2)]
    pieces = CopyList(*starts, random.integers(1, 4, 40) * unit)
    source = torch.from_numpy(random.integers(1, 256, 120 * unit + 1, np.uint8))
    target, expected = torch.zeros_like(source, device=device), torch.zeros_like(source)
    for begin, into, length in zip(pieces.sources, pieces.targets, pieces.lengths, strict=True):
        expected[into : into + length] = source[begin : begin + length]
    tensor_copy.copy(target, source, pieces)
    assert torch.equal(target.cpu(), expected)


@pytest.fixture
def pair():
    return Side("kv_producer"), Side("kv_consumer")


def test_the_wake_up_is_readable_just_while_there_are_events(pair):
    prefill, _ = pair
    key, _ = prefill.hold(PROMPT)
    assert select.select([prefill.connector], [], [], 0.05)[0] == []
    prefill.connector.cancel(key)
    assert select.select([prefill.connector], [], [], 60)[0]
    assert prefill.pump() == [Released(key)]
    assert select.select([prefill.connector], [], [], 0)[0] == []


def test_a_ticket_works_once(pair):
    prefill, decode = pair
    _, ticket = prefill.hold(PROMPT)
    keys = [decode.claim(PROMPT, ticket) for _ in range(2)]
    for key in keys:
        decode.load(key, PROMPT)
    assert [type(decode.wait(key)[0]) for key in keys] == [Landed, LoadFailed]


def test_a_ticket_for_another_prompt_is_declined(pair):
    prefill, decode = pair
    held, ticket = prefill.hold(PROMPT)
    assert decode.connector.claim(-1, prompt_of(203, seed=1), ticket) is None
    prefill.wait(held, timeout=20)


def refusal(decode, ticket):
    with pytest.raises(RequestError) as caught:
        decode.connector.claim(-1, PROMPT, ticket)
    return caught.value.field.removeprefix("kv_transfer_params")


@pytest.mark.parametrize(
    ("field", "options"),
    [
        ("model", {"fingerprint": "other"}),
        ("dtype", {"dtype": "float16", "fingerprint": "other"}),
        ("kv_cache_dtype", {"kv_cache_dtype": "float32"}),
        ("kv_connector", {"connector": "mooncake"}),
    ],
)
def test_a_peer_that_differs_is_refused_by_name(pair, field, options):
    prefill, decode = pair[0], Side("kv_consumer", **options)
    held, ticket = prefill.hold(PROMPT)
    assert refusal(decode, ticket) == f".{field}"
    prefill.wait(held, timeout=20)
    # The handshake compares the identities again, even if the ticket was edited to match.
    _, ticket = prefill.hold(PROMPT)
    key = decode.claim(
        PROMPT,
        ticket | {name: decode.connector.info[name] for name in messages.PeerIdentity.__struct_fields__},
    )
    decode.load(key, PROMPT)
    assert f".{field}: prefill has" in decode.wait(key)[0].reason


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("layout_version", 2),
        ("remote_host", "192.0.2.1"),
        ("remote_host", "localhost.example"),
        ("remote_handshake_port", 70000),
        ("transfer_id", 5),
        ("first_token_id", 3),
        ("handoff", "AAAA"),
        ("handoff", "!"),
        ("handoff", "kpGSkszIwJLMyMDA"),  # token 200 of 100
    ],
)
def test_a_bad_ticket_is_refused_by_name(pair, field, value):
    prefill, decode = pair
    held, ticket = prefill.hold(prompt_of(1))
    assert refusal(decode, ticket | {field: value}) == f".{field}"
    prefill.connector.cancel(held)


def test_with_a_secret_no_field_can_be_changed(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_PD_SECRET", "open sesame")
    prefill, decode = Side("kv_producer"), Side("kv_consumer")
    _, ticket = prefill.hold(PROMPT)
    for change in (
        {"signature": None},
        {"signature": "é"},
        {"remote_handshake_port": 1},
        {"prompt_sha256": "0"},
    ):
        assert refusal(decode, ticket | change) == ".signature"
    assert "sesame" not in str(ticket)
    check_transfer(prefill, decode)


def test_shm_opens_no_file_but_a_pool(tmp_path):
    (other := tmp_path / "notes").write_bytes(bytes(64))
    token = f"{other.stat().st_dev}:{other.stat().st_ino}"
    with pytest.raises(TransportError, match="not a KV pool"):
        ShmTransport(KVTransferConfig(kv_role="kv_producer"), "127.0.0.1").open(
            MemoryRegion(name=str(other), token=token, address=0, nbytes=64)
        )


def test_every_connector_name_has_a_transport():
    assert set(get_args(get_type_hints(KVTransferConfig)["kv_connector"])) == TRANSPORTS.keys()


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("transports.registry", "atomlike.kv_transfer.pd"), ("pd.connector", "torch")],
)
def test_transports_do_not_load_pd_and_the_connector_does_not_load_torch(module, unwanted):
    code = f"import sys, atomlike.kv_transfer.{module}; print({unwanted!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True) == "False\n"


def test_without_mooncake_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(mooncake, "load_engine_class", load_engine_class)
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    config = make_config(model="m", kv_transfer_config={"kv_role": "kv_producer", "kv_connector": "mooncake"})
    with pytest.raises(ConfigError, match="pip install mooncake-transfer-engine-rocm"):
        check_transport(config)
