"""A rank's place among the others. Rank = stage * tp + tensor rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.errors import ConfigError
from atomlike.ops.calls import ProcessGroup


class ParallelState:
    """A rank on its own. `ConnectedWorld` adds the others."""

    def __init__(
        self,
        config: EngineConfig,
        replica: int = 0,
        rank: int = 0,
        local: tuple[int, int] = (0, 1),
        gpu: int | None = None,
    ) -> None:
        """`local` is this rank's place among the replica's ranks on this host, and their number.

        The rank's GPU follows from that place, unless `gpu` gives its index.
        """
        local_rank, local_ranks = local
        self.rank = rank
        self.name = f"replica{replica}.rank{rank}"
        self.stage = rank // config.tensor_parallel_size
        self.is_last_stage = self.stage == config.pipeline_parallel_size - 1
        self.neighbours = local_ranks * config.data_parallel_size  # ranks that share this host
        self.device = _device(config, replica * local_ranks + local_rank if gpu is None else gpu)
        self.tensor: ProcessGroup | None = None
        self.context: ProcessGroup | None = None

    def share(self, value: Any, kind: Any) -> list[Any]:
        """Every rank's value, decoded as `kind`."""
        return [value]

    def reserve_carries(self, incoming: Tensor) -> int:
        """Allocate the buffers that `send_carry` needs. All ranks call this together.

        `incoming` is this rank's own carry at its largest: [tensors, rows, hidden]. The result is how many
        tensors the next stage takes.
        """
        return 0

    def send_carry(self, carry: Sequence[Tensor]) -> None:
        raise AssertionError("a lone rank has no next stage")

    def receive_carry(self, carry: Tensor) -> None:
        raise AssertionError("a lone rank has no stage before it")


def _device(config: EngineConfig, index: int) -> torch.device:
    if envs.emulated_arch():  # whatever --device says, so that a GPU's launch line works as it is
        return torch.device("cpu")
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if index >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise ConfigError(f"this layout needs GPU {index}, but torch {torch.__version__} sees {found} GPU(s)")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
