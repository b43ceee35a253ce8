"""`--kv-transfer-config` names a P/D connector, KV tiers or both, and `make_config` splits it."""

import json
import math
import shlex
from pathlib import Path

import msgspec
import pytest

from atomlike import ConfigError
from atomlike.config import KVEventsConfig, KVOffloadConfig, KVTransferConfig, make_config
from tests.compat.test_launch_lines import read

HOST = {"kv_connector": "offload", "host_gib": 2}
LMCACHE = {"kv_connector": "lmcache_offload", "kv_role": "offload"}
PREFILL = {"kv_connector": "mooncake", "kv_role": "kv_producer", "handshake_port": 6301}


def multi(*connectors):
    return {"kv_connector": "multi", "connectors": list(connectors)}


def config_of(connector, **settings):
    return make_config(model="m", kv_transfer_config=connector, **settings)


@pytest.mark.parametrize(
    ("connector", "transfer", "tiers"),
    [
        (PREFILL, PREFILL, None),
        (HOST, None, {"host_gib": 2}),
        (HOST | {"kv_role": "kv_both", "disk_path": None}, None, {"host_gib": 2}),
        (HOST | {"kv_role": "kv_producer"}, None, {"host_gib": 2, "load": False}),
        (HOST | {"kv_role": "kv_consumer"}, None, {"host_gib": 2, "save": False}),
        (HOST | {"save": False}, None, {"host_gib": 2, "save": False}),
        (
            {"kv_connector": "offload", "disk-path": "/kv", "disk_gib": 8, "mooncake_master": "[::1]:50051"},
            None,
            {"disk_path": "/kv", "disk_gib": 8, "mooncake_master": "[::1]:50051"},
        ),
        (LMCACHE, None, {"lmcache": {}}),
        (LMCACHE | {"lmcache.chunk_size": 64}, None, {"lmcache": {"chunk_size": 64}}),
        (
            LMCACHE | {"kv_connector_extra_config": {"lmcache.local_cpu": False, "max_pending_saves": 2}},
            None,
            {"lmcache": {"local_cpu": False}},
        ),
        (
            LMCACHE | {"lmcache": {"chunk_size": 64}, "lmcache.local_cpu": False},
            None,
            {"lmcache": {"chunk_size": 64, "local_cpu": False}},
        ),
        (multi(PREFILL), PREFILL, None),
        (multi(HOST, PREFILL, LMCACHE), PREFILL, {"host_gib": 2, "lmcache": {}}),
    ],
)
def test_the_connectors_are_split_and_a_second_pass_changes_nothing(connector, transfer, tiers):
    config = config_of(connector)
    assert config.kv_transfer_config == (transfer and KVTransferConfig(**transfer))
    assert config.kv_offload_config == (tiers and KVOffloadConfig(**tiers))
    assert config_of(msgspec.json.encode(connector).decode()) == config
    assert make_config(**msgspec.structs.asdict(config)) == config
    assert make_config(**msgspec.json.decode(msgspec.json.encode(config))) == config


@pytest.mark.parametrize(
    ("connector", "message"),
    [
        ({"kv_connector": "offload"}, "needs a tier"),
        (HOST | {"host_gib": 0}, "needs a tier"),
        (HOST | {"disk_gib": 64}, "disk_gib needs disk_path"),
        (HOST | {"disk_path": "/kv", "disk_gib": 0}, "disk_gib must be above 0"),
        (HOST | {"disk_path": ""}, "kv_transfer_config.disk_path"),
        (HOST | {"mooncake_gib": 1}, "mooncake_gib needs mooncake_master"),
        (HOST | {"host_gb": 1}, "'kv_transfer_config.host_gb'; did you mean 'host_gib'"),
        (HOST | {"protocol": "tcp"}, "unknown setting 'kv_transfer_config.protocol'"),
        (HOST | {"kv_role": "both"}, "kv_role cannot be 'both'; expected one of offload, kv_both"),
        (HOST | {"kv_role": "kv_producer", "save": False}, "both save and load are false"),
        (HOST | {"kv_role": "kv_producer", "load": True}, "kv_role and kv_transfer_config.load give"),
        (HOST | {"kv_connector": "ofload"}, "cannot be 'ofload'; expected one of .*offload"),
        (PREFILL | {"host_gib": 1}, "host_gib is a key of the connector offload, not of mooncake"),
        *((HOST | {"host_gib": size}, "`kv_transfer_config.host_gib`") for size in (-1, math.nan, "8G")),
        *(
            (HOST | {"mooncake_master": address}, "must be host:port")
            for address in ("", "host", ":1", "host:0", "host:65536", "http://host:1", "a b:1")
        ),
        (multi(), "a list of one or more connectors"),
        ({"kv_connector": "multi"}, "a list of one or more connectors"),
        (multi("offload"), r"connectors\[0\] must be a JSON object"),
        (multi(HOST, multi(PREFILL)), r"connectors\[1\]: multi cannot hold another"),
        (multi(PREFILL, HOST, PREFILL), r"connectors\[0\] and .*connectors\[2\] are P/D connectors"),
        (multi(HOST, PREFILL | {"protocl": "tcp"}), r"connectors\[1\].protocl'; did you mean 'protocol'"),
        (multi(PREFILL, HOST | {"host_gib": -1}), r"connectors\[1\].host_gib`"),
        (multi(HOST, HOST | {"host_gib": 3}), r"\[0\].host_gib and .*\[1\].host_gib give"),
        (multi(HOST, LMCACHE | {"kv_role": "kv_consumer"}), r"\[0\].kv_role and .*\[1\].kv_role give"),
        (multi(PREFILL) | {"host_gib": 1}, "unknown setting 'kv_transfer_config.host_gib'"),
    ],
)
def test_a_connector_that_cannot_work_names_the_cause(connector, message):
    with pytest.raises(ConfigError, match=message):
        config_of(connector)


def test_tiers_are_named_by_only_one_of_the_two_flags():
    with pytest.raises(ConfigError, match="both name KV tiers"):
        config_of(HOST, kv_offload_config={"disk_path": "/kv"})


def test_tiers_keep_the_prefix_cache_on_as_atoms_offload_lines_need(caplog):
    assert not config_of(PREFILL, enable_prefix_caching=False).enable_prefix_caching
    assert not caplog.messages
    line = f"--model m {flag(multi(PREFILL, LMCACHE))}"
    assert read(f"{line} --no-enable_prefix_caching") == read(line)
    [warning] = caplog.messages
    assert warning.startswith("--no-enable-prefix-caching has no effect")


@pytest.mark.parametrize("path", ["~/kv", "kv", "./a/../kv/", Path("kv")])
def test_the_disk_path_is_made_absolute(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    config = config_of(multi({"kv_connector": "offload", "disk_path": path}))
    assert config.kv_offload_config.disk_path == str(tmp_path / "kv")


def test_atoms_variable_sets_the_smallest_load_of_lmcache_unless_a_key_does(monkeypatch):
    monkeypatch.setenv("OFFLOAD_MIN_LOAD_TOKENS", "512")
    connectors = LMCACHE, LMCACHE | {"min_load_tokens": 0}, HOST
    assert [config_of(each).kv_offload_config.min_load_tokens for each in connectors] == [512, 0, None]
    monkeypatch.setenv("OFFLOAD_MIN_LOAD_TOKENS", "lots")
    with pytest.raises(ConfigError, match="OFFLOAD_MIN_LOAD_TOKENS='lots' is not valid"):
        config_of(LMCACHE)


def flag(connector):
    return f"--kv-transfer-config {shlex.quote(json.dumps(connector))}"


def vllm(connector, role="kv_both", **extra):
    return {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}


def offload(**keys):
    return flag({"kv_connector": "offload", **keys})


MORI = {"kv_connector": "moriio", "kv_role": "kv_producer", "handshake_port": 6301}
HICACHE = "--enable-hierarchical-cache --hicache-size 8"
HICACHE_GIB = 8e9 / 2**30
STORE = """--hicache-storage-backend mooncake --hicache-storage-backend-extra-config \
'{"master_server_address": "10.0.0.1:50051", "global_segment_size": %s}'"""


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        # ATOM
        (flag(MORI | {"proxy_ip": "10.0.0.1", "enable_notification": True}), flag(MORI)),
        (
            flag(multi(PREFILL | {"proxy_ping_port": 36367}, LMCACHE | {"offload_layout": "dense"})),
            flag(multi(PREFILL, LMCACHE)),
        ),
        # vLLM
        (
            flag(
                vllm(
                    "MoRIIOConnector",
                    "kv_producer",
                    handshake_port="6301",
                    notify_port="1",
                    qp_per_transfer=2,
                )
            ),
            flag(MORI | {"qp_per_transfer": 2}),
        ),
        (
            "-tp 4 -dp 2 " + flag(vllm("OffloadingConnector", cpu_bytes_to_use=3 << 30, block_size=64)),
            "-tp 4 -dp 2 " + offload(host_gib=6),
        ),
        (
            flag(
                vllm(
                    "OffloadingConnector",
                    spec_name="TieringOffloadingSpec",
                    cpu_bytes_to_use=1 << 30,
                    secondary_tiers=[{"type": "fs", "root_dir": "/kv", "n_read_threads": 32}],
                )
            ),
            offload(host_gib=1, disk_path="/kv"),
        ),
        (
            "-tp 2 -dp 3 "
            + flag(vllm("SimpleCPUOffloadConnector", cpu_bytes_to_use_per_rank=1 << 30, lazy_offload=True)),
            "-tp 2 -dp 3 " + offload(host_gib=6),
        ),
        (flag({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}), flag(LMCACHE)),
        (
            flag(
                vllm("LMCacheConnectorV1", discard_partial_chunks=False, lmcache_rpc_port="a", use_native=1)
            ),
            flag(LMCACHE),
        ),
        (
            flag(
                vllm(
                    "MultiConnector",
                    connectors=[
                        vllm("MooncakeConnector", "kv_producer", handshake_port=6301),
                        vllm("OffloadingConnector", cpu_bytes_to_use=2 << 30),
                    ],
                )
                | {"kv_load_failure_policy": "fail"}
            ),
            flag(multi(PREFILL, HOST)),
        ),
        ("--kv-transfer-config.kv_connector offload --kv-transfer-config.host-gib 2", flag(HOST)),
        (
            "--kv-offloading-size 2 --kv-offloading-backend native " + flag(PREFILL),
            flag(multi(PREFILL, HOST)),
        ),
        ("--kv-offloading-size 2 --kv-offload-config.disk_path /kv", offload(host_gib=2, disk_path="/kv")),
        (
            "--kv-offloading-size 8 --kv-offloading-backend lmcache --tp 2 --pp 2",
            "-tp 2 -pp 2 " + flag(LMCACHE | {"lmcache.local_cpu": True, "lmcache.max_local_cpu_size": 2}),
        ),
        ("--kv-offloading-backend native --kv-offloading-size 0 --kv-offload-config null", ""),
        # SGLang
        (
            f"{HICACHE} --hicache-ratio 2 --hicache-write-policy write_back --tp-size 4 --dp-size 2",
            "-tp 4 -dp 2 " + offload(host_gib=8 * HICACHE_GIB),
        ),
        *(
            (
                f"{HICACHE} {STORE % lent}",
                offload(host_gib=HICACHE_GIB, mooncake_master="10.0.0.1:50051", mooncake_gib=16),
            )
            for lent in ('"16gb"', 16 << 30)
        ),
        ("--hicache-size 8 --no-enable-hierarchical-cache " + STORE % 0, ""),
        ("--enable-lmcache", flag(LMCACHE)),
        (
            "--enable-lmcache --kv-offload-config.lmcache '{\"chunk_size\": 64}'",
            offload(lmcache={"chunk_size": 64}),
        ),
        (
            "--disaggregation-mode prefill --disaggregation-transfer-backend mori "
            "--disaggregation-bootstrap-port 6301",
            flag(MORI),
        ),
    ],
)
def test_their_tiers_and_transports_mean_the_same_as_ours(theirs, ours):
    assert read(f"m {theirs}") == read(f"m {ours}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--enable-hierarchical-cache --hicache-ratio 2", "a multiple of the KV cache. Give its size"),
        (flag(vllm("OffloadingConnector", num_cpu_blocks=9)), "num_cpu_blocks: atomlike lacks a host tier"),
        (flag(vllm("OffloadingConnector")), "needs a tier"),
        (flag(vllm("OffloadingConnector", secondary_tiers=[{"type": "obj"}])), "lacks other stores of KV"),
        (flag(vllm("LMCacheMPConnector")), "LMCacheMPConnector: atomlike lacks other stores of KV"),
        (flag({"kv_connector": "Mine", "kv_connector_module_path": "my"}), "atomlike lacks plugins"),
        (flag(vllm("MoRIIOConnector")), "kv_both: atomlike lacks servers that are both"),
        (flag(vllm("MoRIIOConnector", "kv_producer", backend="xgmi")), "backend xgmi: atomlike lacks"),
        (flag(multi(HOST, vllm("NixlConnector"))), r"connectors\[1\].kv_connector NixlConnector: atomlike"),
        (f"{HICACHE} --hicache-storage-backend file", "backend file: atomlike lacks .*`disk_path`"),
        (f"{HICACHE} --hicache-storage-backend mooncake", "give master_server_address"),
        ("--enable-hierarchical-cache --hicache-size lots", "--hicache-size: expected a size"),
        ("--kv-offloading-size NaN", "--kv-offloading-size: expected a size"),
        (f"--kv-offloading-size 3 {flag(HOST)}", "give kv_offload_config.host_gib different values"),
        ("""--kv-offloading-size 3 --kv-offload-config '{"host_gib": 2}'""", "host_gib different values"),
    ],
)
def test_their_flags_that_have_no_faithful_meaning_are_refused(line, message):
    with pytest.raises(ConfigError, match=message):
        read(f"m {line}")


@pytest.mark.parametrize(
    ("keys", "is_on", "warning"),
    [
        ({"publisher": "zmq", "topic": "kv-events"}, True, ""),  # SGLang has no switch beside the publisher.
        ({"publisher": "zmq", "enable_kv_cache_events": False}, False, ""),
        ({"publisher": "null"}, False, ""),
        ({"endpoint": "tcp://*:5557"}, False, "--kv-events-config has no effect"),
    ],
)
def test_events_are_never_left_off_in_silence(keys, is_on, warning, caplog):
    config = make_config(model="m", kv_events_config=keys)
    assert config.kv_events_config.enable_kv_cache_events == is_on
    assert make_config(**msgspec.structs.asdict(config)) == config
    assert "".join(caplog.messages).partition(":")[0] == warning


def test_atoms_variables_turn_events_on_unless_the_flag_is_given(monkeypatch):
    def events(**settings):
        return make_config(model="m", **settings).kv_events_config

    for name, value in {"TOPIC": "kv", "HWM": "0", "BUFFER_STEPS": "50"}.items():
        monkeypatch.setenv(f"ATOM_KV_EVENTS_{name}", value)
    assert events() is None
    monkeypatch.setenv("ATOM_KV_EVENTS_ENABLE", "1")
    assert events() == KVEventsConfig(
        enable_kv_cache_events=True, endpoint="tcp://127.0.0.1:5557", bind=True, topic="kv", max_queue_size=50
    )
    monkeypatch.setenv("ATOM_KV_EVENTS_REPLAY_ENDPOINT", "tcp://*:5573")
    assert events().replay_endpoint == "tcp://*:5573"
    assert events(kv_events_config={"enable_kv_cache_events": False}) == KVEventsConfig()
    monkeypatch.setenv("ATOM_KV_EVENTS_PUBLISHER", "kafka")
    with pytest.raises(ConfigError, match="ATOM_KV_EVENTS_PUBLISHER='kafka' is not valid"):
        events()
