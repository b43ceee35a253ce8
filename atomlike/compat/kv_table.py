"""The table's rows for P/D transfers and KV tiers.

`connectors.py` first takes `--kv-transfer-config` apart, so these rules meet one connector's keys at a time.
"""

from typing import Any

from atomlike.compat import absent
from atomlike.compat.rules import Ignored, JsonObject, Keep, Rewrite, Rule, Same, Sets

_USUAL = Sets({})
_TRANSFERS = Ignored("atomlike's servers and router arrange KV transfers among themselves")
_TIERS = Ignored("it tunes how another engine copies and lays out offloaded KV")
_MOONCAKE = {"kv_transfer_config.kv_connector": "mooncake"}


def _described(meaning: str, settings: dict[str, Any]) -> Rewrite:
    return Rewrite(meaning, lambda *_: Sets(settings))


OFFLOAD = _described("`--kv-offload-config`, from the connector's keys", {})
LMCACHE = _described("LMCache as a tier, with its `lmcache.<field>` keys", {"kv_offload_config.lmcache": {}})
MULTI = _described("each of its `connectors`, of which at most one is for P/D", {})
CONNECTOR = Rule(
    "kv-transfer-config.kv-connector=",
    Keep(),
    {
        "mooncakeconnector": Sets(_MOONCAKE),
        "moriioconnector": Sets({"kv_transfer_config.kv_connector": "moriio"}),
        "nixlconnector p2pncclconnector": absent.TRANSPORTS,
        "offload": OFFLOAD,
        "lmcache_offload lmcacheconnectorv1": LMCACHE,
        "multi multiconnector": MULTI,
        "lmcachempconnector offloadingconnector": absent.KV_OFFLOAD,
    },
)

KV_RULES = [
    Rule("kv-transfer-config=", JsonObject(Keep())),
    CONNECTOR,
    Rule("kv-transfer-config.kv-role=", Keep(), {"kv_both": absent.BOTH_ROLES}),
    Rule("kv-transfer-config.kv-connector-extra-config=", JsonObject(absent.TRANSPORTS)),
    Rule(
        "kv-transfer-config.kv-connector-extra-config.mooncake-protocol=", Same("kv_transfer_config.protocol")
    ),
    Rule(
        "disaggregation-mode=",
        Same("kv_transfer_config.kv_role"),
        {
            "prefill": Sets({"kv_transfer_config.kv_role": "kv_producer"} | _MOONCAKE),
            "decode": Sets({"kv_transfer_config.kv_role": "kv_consumer"} | _MOONCAKE),
            "null": _USUAL,
        },
    ),
    Rule("disaggregation-transfer-backend=", absent.TRANSPORTS, {"mooncake": _USUAL}),
    Rule("disaggregation-ib-device=", Same("kv_transfer_config.ib_device")),
    Rule("disaggregation-bootstrap-port=", Same("kv_transfer_config.handshake_port")),
    Rule(
        """kv-transfer-config.proxy-ip: kv-transfer-config.proxy-ping-port= kv-transfer-config.http-port=
        kv-transfer-config.engine-id: kv-transfer-config.kv-connector-extra-config.num-workers=""",
        _TRANSFERS,
    ),
    Rule(
        """kv-transfer-config.offload-layout= kv-transfer-config.max-pending-saves=
        kv-transfer-config.slot-sidecar-staging-slots=
        kv-transfer-config.committed-sidecar-index-capacity=""",
        _TIERS,
    ),
]
