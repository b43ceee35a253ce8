"""Checks whether a model's mono config allows a deployment. It loads no torch, so planning can use it."""

from collections.abc import Iterator

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.models.spec import MonoConfig


def mono_refusals(
    mono: MonoConfig, config: EngineConfig, device: str, dtype: str
) -> Iterator[tuple[bool, str]]:
    """Yields (refused, reason) for each rule."""
    yield dtype not in mono.dtypes, f"the model admits {', '.join(mono.dtypes)} weights, not {dtype}"
    if transfer := config.kv_transfer_config:
        yield (
            config.decode_context_parallel_size > 1,
            "decode context parallelism (DCP) behind a KV connector is not admitted",
        )
        admitted = ", ".join(" ".join(pair) for pair in mono.gpu_connectors) or "no connector"
        yield (
            device == "cuda" and (transfer.kv_connector, transfer.kv_role) not in mono.gpu_connectors,
            f"on a GPU the model admits {admitted}, not {transfer.kv_connector} {transfer.kv_role}",
        )
        yield device == "cuda" and transfer.checksum, "KV checksums run on the GPU beside the grid"
    if device == "cuda" and (offload := config.kv_offload_config):
        admitted = f"the KV tiers {', '.join(mono.gpu_tiers)}" if mono.gpu_tiers else "no KV tier"
        others = [tier for tier in offload.tiers if tier not in mono.gpu_tiers]
        yield bool(others), f"on a GPU the model admits {admitted}, not {', '.join(others)}"
        yield (
            envs.foreign("HSA_ENABLE_SDMA") == "0",
            "with HSA_ENABLE_SDMA=0, every copy to or from a KV tier is a kernel beside the grid",
        )


def mono_may_run(mono: MonoConfig, config: EngineConfig, device: str, dtype: str) -> bool:
    """Whether neither the switch nor a rule refuses mono. It can still fail its checks at start-up."""
    refusals = mono_refusals(mono, config, device, dtype)
    return envs.MONO_ENABLE.get() != "0" and not any(refused for refused, _ in refusals)
