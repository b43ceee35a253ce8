"""`--kv-transfer-config` names a P/D connector, KV tiers or both, and `make_config` splits it."""

import math
from pathlib import Path

import msgspec
import pytest

from atomlike import ConfigError
from atomlike.config import KVOffloadConfig, KVTransferConfig, make_config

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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"enable_prefix_caching": False}, "--no-enable-prefix-caching"),
        ({"kv_offload_config": {"disk_path": "/kv"}}, "both name KV tiers"),
    ],
)
def test_tiers_are_refused_beside_a_setting_that_contradicts_them(settings, message):
    with pytest.raises(ConfigError, match=message):
        config_of(HOST, **settings)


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
