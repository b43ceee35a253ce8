"""A rank's place in the TP and PP layout. Its number is `stage * tensor_parallel_size + TP rank`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.ops.calls import ProcessGroup


class ParallelState:
    """The state of a model's only rank. `DistributedParallelState` extends it to several."""

    def __init__(
        self,
        config: EngineConfig,
        replica: int = 0,
        rank: int = 0,
        local: tuple[int, int] = (0, 1),
        gpu: int | None = None,
    ) -> None:
        """`local` is this rank's index among the replica's ranks on this host, and their number.

        The rank's GPU follows from that index, unless `gpu` names one.
        """
        local_rank, local_ranks = local
        self.rank = rank
        self.name = f"replica{replica}.rank{rank}"
        self.stage = rank // config.tensor_parallel_size
        self.is_last_stage = self.stage == config.pipeline_parallel_size - 1
        self.ranks_on_host = local_ranks * config.data_parallel_size  # of all replicas
        self.rank_on_host = replica * local_ranks + local_rank
        self.device = _device(config, self.rank_on_host if gpu is None else gpu)
        self.tp_group: ProcessGroup | None = None  # None stands for a group of one
        self.dcp_group: ProcessGroup | None = None  # the TP ranks that split an MLA cache with this one

    def share(self, value: Any, kind: Any) -> list[Any]:
        """An all-gather of objects: every rank's `value` in rank order, decoded as the type `kind`."""
        return [value]

    def reserve_send_buffers(self, incoming: Sequence[Tensor]) -> int:
        """Allocate the buffers for sending intermediate tensors. All ranks call this together.

        `incoming` is this stage's own input at its largest. The result is the bytes of the next stage's.
        """
        return 0

    def send_intermediate_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Send the next stage its intermediate tensors, each of which has a row for each token."""
        raise AssertionError("a lone rank has no next stage")

    def receive_intermediate_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Receive the previous stage's intermediate tensors into `tensors`."""
        raise AssertionError("a lone rank has no stage before it")


def _device(config: EngineConfig, index: int) -> torch.device:
    if envs.emulated_arch():  # this overrides --device, so that a GPU's command line works unchanged
        return torch.device("cpu")
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise ConfigError(f"this layout needs GPU {index}, but torch {torch.__version__} sees {found} GPU(s)")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
