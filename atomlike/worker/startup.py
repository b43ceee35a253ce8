"""Builds one rank's model runner, and its end of KV transfers."""

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.distributed.parallel_state import ParallelState
from atomlike.worker.cpu_model_runner import CpuModelRunner
from atomlike.worker.model_runner import ModelRunner


def make_model_runner(config: EngineConfig, parallel: ParallelState) -> ModelRunner:
    # Under the emulator or Triton's interpreter, the GPU's model runner works on CPU tensors.
    simulated = envs.emulated_arch() or envs.BACKEND.get() == "triton"
    if parallel.device.type == "cuda" or simulated:
        from atomlike.worker.gpu import GpuModelRunner

        return GpuModelRunner(config, parallel)
    return CpuModelRunner(config, parallel)


def start_kv_endpoint(runner: ModelRunner) -> bytes:
    """If the server has a P/D role, start this rank's KV endpoint and return its encoded description."""
    if runner.config.kv_transfer_config is None:
        return b""
    from atomlike.kv_transfer.pd.endpoint import Endpoint

    pools = runner.pools
    return Endpoint(runner.config, runner.parallel.rank, runner.info, pools.layouts, pools.memory).description


def start_offload_endpoint(runner: ModelRunner) -> bytes:
    """If the server has offload tiers, open this rank's and return its endpoint's encoded description.

    All of a replica's ranks call this together.
    """
    if runner.config.kv_offload_config is None:
        return b""
    from atomlike.kv_transfer.channel import network_id
    from atomlike.kv_transfer.offload.endpoint import OffloadEndpoint
    from atomlike.kv_transfer.offload.tiers.registry import open_tiers
    from atomlike.kv_transfer.rdma.topology import gpu_address

    parallel, pools = runner.parallel, runner.pools
    is_remote = parallel.share(network_id(), str)[0] != network_id()  # the engine is beside rank 0
    tiers = open_tiers(runner.config, gpu_address(parallel.device))
    return OffloadEndpoint(tiers, pools.layouts, pools.memory, is_remote).description
