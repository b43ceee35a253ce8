"""Which P/D connectors and KV tiers a model's mono config admits, and the reason that it gives."""

import dataclasses

import pytest

from atomlike.config import make_config
from atomlike.models.families import kimi
from atomlike.mono.admission import mono_refusals

HOST = {"kv_connector": "offload", "host_gib": 1}
OWN_TIERS = HOST | {"disk_path": "/kv", "mooncake_master": "127.0.0.1:50051"}
LMCACHE = {"kv_connector": "lmcache_offload"}
DECODE = {"kv_connector": "moriio", "kv_role": "kv_consumer"}
PREFILL = {"kv_connector": "moriio", "kv_role": "kv_producer"}
NO_LMCACHE = "on a GPU the model admits the KV tiers host, disk, mooncake, not lmcache"
NO_PREFILL = "on a GPU the model admits mooncake kv_consumer, moriio kv_consumer, not moriio kv_producer"


def reasons(connectors, device="cuda", mono=kimi.MONO, **settings):
    multi = {"kv_connector": "multi", "connectors": connectors}
    config = make_config(model="m", kv_transfer_config=multi, **settings)
    return [why for refused, why in mono_refusals(mono, config, device, "bfloat16") if refused]


@pytest.mark.parametrize(
    ("connectors", "on_a_gpu"),
    [
        ([DECODE], []),
        ([OWN_TIERS], []),
        ([DECODE, OWN_TIERS], []),
        ([PREFILL, HOST], [NO_PREFILL]),
        ([DECODE, HOST, LMCACHE], [NO_LMCACHE]),
        ([PREFILL, LMCACHE], [NO_PREFILL, NO_LMCACHE]),
    ],
)
def test_a_gpu_admits_a_combination_if_it_admits_each_part_and_a_cpu_admits_all(connectors, on_a_gpu):
    assert (reasons(connectors), reasons(connectors, "cpu")) == (on_a_gpu, [])


def test_a_model_chooses_its_own_tiers():
    def with_tiers(*tiers):
        return reasons([HOST, LMCACHE], mono=dataclasses.replace(kimi.MONO, gpu_tiers=tiers))

    assert with_tiers("host", "lmcache") == []
    assert with_tiers() == ["on a GPU the model admits no KV tier, not host, lmcache"]


def test_dcp_is_refused_only_behind_pd():
    dcp = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    assert reasons([HOST], **dcp) == []
    assert ["DCP" in why for why in reasons([DECODE, HOST], "cpu", **dcp)] == [True]


def test_tiers_are_refused_where_every_copy_is_a_kernel(monkeypatch):
    monkeypatch.setenv("HSA_ENABLE_SDMA", "0")
    assert ["HSA_ENABLE_SDMA=0" in why for why in reasons([HOST])] == [True]
    assert reasons([DECODE]) == reasons([HOST], "cpu") == []
