"""Builds one rank's model runner, and its end of KV transfers."""

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.worker.model_runner import ModelRunner


def make_model_runner(config: EngineConfig, world: ParallelState) -> ModelRunner:
    on_cpu = envs.emulated_arch() or envs.BACKEND.get() == "triton"  # emulated, or interpreted
    if world.device.type == "cuda" or on_cpu:
        from atomlike.worker.gpu import GpuModelRunner

        return GpuModelRunner(config, world)
    return ModelRunner(config, world)


def start_kv_endpoint(runner: ModelRunner) -> bytes:
    """Start moving this rank's KV, if the server has a P/D role. The result describes it to the connector."""
    if runner.config.kv_transfer_config is None:
        return b""
    from atomlike.kv_transfer.pd.endpoint import Endpoint

    pools = runner.pools
    return Endpoint(runner.config, runner.world.rank, runner.info, pools.layouts, pools.memory).description
