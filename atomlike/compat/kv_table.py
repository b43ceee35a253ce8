"""The table's rows for P/D transfers and KV tiers.

`connectors.py` first takes `--kv-transfer-config` apart, so these rules meet one connector's keys at a time.
"""

from typing import Any

from atomlike.compat import absent, kv_rewrites
from atomlike.compat.rules import Ignored, JsonObject, Keep, Rewrite, Rule, Same, Sets

_USUAL = Sets({})
_TRANSFERS = Ignored("atomlike's servers and router arrange KV transfers among themselves")
_TIERS = Ignored("it tunes how another engine copies and lays out offloaded KV")


def _extra(spellings: str) -> str:
    """The spellings of these keys of vLLM's kv_connector_extra_config."""
    return " ".join(f"kv-transfer-config.kv-connector-extra-config.{key}" for key in spellings.split())


def _described(meaning: str, settings: dict[str, Any]) -> Rewrite:
    return Rewrite(meaning, lambda *_: Sets(settings))


OFFLOAD = _described("`--kv-offload-config`, from the connector's keys", {})
LMCACHE = _described("LMCache as a tier, with its `lmcache.<field>` keys", {"kv_offload_config.lmcache": {}})
MULTI = _described("each of its `connectors`, of which at most one is for P/D", {})
CONNECTOR = Rule(
    "kv-transfer-config.kv-connector=",
    Keep(),
    {
        "mooncakeconnector": Sets({"kv_transfer_config.kv_connector": "mooncake"}),
        "moriioconnector": Sets({"kv_transfer_config.kv_connector": "moriio"}),
        "nixlconnector p2pncclconnector": absent.TRANSPORTS,
        "offload offloadingconnector simplecpuoffloadconnector": OFFLOAD,
        "lmcache_offload lmcacheconnectorv1": LMCACHE,
        "multi multiconnector": MULTI,
        "lmcachempconnector mooncakestoreconnector sharedstorageconnector": absent.KV_STORES,
    },
)

_PREFILL_DECODE = [
    Rule("kv-transfer-config=", JsonObject(Keep())),
    CONNECTOR,
    Rule("kv-transfer-config.kv-role=", Keep(), {"kv_both": absent.BOTH_ROLES}),
    Rule("kv-transfer-config.kv-connector-module-path:", absent.PLUGINS),
    Rule("kv-transfer-config.kv-connector-extra-config=", JsonObject(absent.TRANSPORTS)),
    Rule(_extra("mooncake-protocol="), Same("kv_transfer_config.protocol")),
    Rule(_extra("handshake-port="), kv_rewrites.number("handshake_port")),
    Rule(_extra("qp-per-transfer="), kv_rewrites.number("qp_per_transfer")),
    Rule(_extra("post-batch-size="), kv_rewrites.number("post_batch_size")),
    Rule(_extra("backend="), absent.TRANSPORTS, {"rdma": _USUAL}),
    Rule(
        "disaggregation-mode=",
        Same("kv_transfer_config.kv_role"),
        {
            "prefill": kv_rewrites.role("kv_producer"),
            "decode": kv_rewrites.role("kv_consumer"),
            "null": _USUAL,
        },
    ),
    Rule(
        "disaggregation-transfer-backend=",
        absent.TRANSPORTS,
        {"mooncake mori": _described("the connector that `--disaggregation-mode` takes", {})},
    ),
    Rule("disaggregation-ib-device=", Same("kv_transfer_config.ib_device")),
    Rule("disaggregation-bootstrap-port=", Same("kv_transfer_config.handshake_port")),
    Rule(
        """kv-transfer-config.proxy-ip: kv-transfer-config.proxy-ping-port= kv-transfer-config.http-port=
        kv-transfer-config.engine-id: kv-transfer-config.enable-notification kv-transfer-config.kv-ip:
        kv-transfer-config.kv-port= kv-transfer-config.kv-rank= kv-transfer-config.kv-parallel-size=
        kv-transfer-config.kv-buffer-device= kv-transfer-config.kv-buffer-size= """
        + _extra("num-workers= proxy-ip: proxy-ping-port= http-port= notify-port= read-mode="),
        _TRANSFERS,
    ),
    Rule(
        "kv-transfer-config.kv-load-failure-policy=",
        Ignored("KV that fails to load is always computed again"),
        {"recompute": _USUAL},
    ),
]

_OFFLOAD = [
    Rule(
        _extra("cpu-bytes-to-use="),
        Rewrite("`host_gib`, with that many bytes for each replica", kv_rewrites.host_bytes),
    ),
    Rule(
        _extra("cpu-bytes-to-use-per-rank="),
        Rewrite("`host_gib`, with that many bytes for each rank", kv_rewrites.host_bytes_per_rank),
    ),
    Rule(_extra("num-cpu-blocks="), absent.RELATIVE_TIERS),
    Rule(
        _extra("secondary-tiers="),
        Rewrite(
            "`disk_path`, from the `root_dir` of one tier of the type `fs`",
            kv_rewrites.secondary_tiers,
            (absent.KV_STORES,),
        ),
    ),
    Rule(_extra("spec-name="), absent.KV_STORES, {"cpuoffloadingspec tieringoffloadingspec": _USUAL}),
    Rule(_extra("spec-module-path: cache-policy-module-path:"), absent.PLUGINS),
    Rule(
        "kv-offloading-size=",
        Rewrite("that many GiB for each replica, in host memory or in LMCache", kv_rewrites.offloading_size),
    ),
    Rule(
        "kv-offloading-backend=",
        absent.KV_STORES,
        {"native lmcache": _described("the tier that `--kv-offloading-size` sizes", {})},
    ),
    Rule(
        "enable-hierarchical-cache",
        Rewrite(
            "`host_gib`, with `--hicache-size` GB for each rank, but refused without that flag",
            kv_rewrites.hierarchical_cache,
            (absent.RELATIVE_TIERS,),
        ),
    ),
    Rule("hicache-size=", Rewrite("the size for `--enable-hierarchical-cache`", kv_rewrites.hicache_size)),
    Rule(
        "hicache-storage-backend=",
        absent.KV_STORES,
        {
            "mooncake": Rewrite(
                "`mooncake_master` and `mooncake_gib`, from `master_server_address` and "
                "`global_segment_size` in `--hicache-storage-backend-extra-config`",
                kv_rewrites.mooncake_storage,
            )
        },
    ),
    Rule(
        "hicache-storage-backend-extra-config=",
        _described("the settings of `--hicache-storage-backend mooncake`", {}),
    ),
    Rule("enable-lmcache", Sets({"kv_offload_config.lmcache": {}})),
    Rule("lmcache-config-file:", absent.KV_STORES),
    Rule(
        """hicache-ratio= hicache-write-policy= hicache-io-backend= hicache-mem-layout=
        hicache-storage-prefetch-policy= kv-transfer-config.offload-layout=
        kv-transfer-config.max-pending-saves= kv-transfer-config.slot-sidecar-staging-slots=
        kv-transfer-config.committed-sidecar-index-capacity= """
        + _extra(
            "block-size= blocks-per-chunk= eviction-policy= store-threshold= max-tracker-size= "
            "offload-prompt-only= lazy-offload= discard-partial-chunks= lmcache-rpc-port= use-native="
        ),
        _TIERS,
    ),
]

KV_RULES = (*_PREFILL_DECODE, *_OFFLOAD)
