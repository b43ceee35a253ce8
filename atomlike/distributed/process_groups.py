"""Joins ranks with torch.distributed. Messages use gloo. Tensors use RCCL on GPUs, and gloo on CPUs."""

import logging
import re
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _set_pg_timeout

from atomlike import envs
from atomlike.config import EngineConfig
from atomlike.distributed.network import interface_towards
from atomlike.distributed.parallel_state import ParallelState
from atomlike.distributed.peer_memory import connect_peers
from atomlike.distributed.pipeline import IntermediateSender, Packing, receive_intermediates
from atomlike.ops.calls import COLLECTIVE_LIMIT_S, PeerMemory

_RENDEZVOUS_LIMIT = timedelta(minutes=15)  # for all ranks to arrive
_COLLECTIVE_LIMIT = timedelta(seconds=COLLECTIVE_LIMIT_S)  # only after start-up, which may take longer
# An idle rank may wait for any length of time. A dead peer needs no time-out, because its connections close.
_FOREVER = timedelta(days=3650)
_LARGEST_MESSAGE = 1 << 30
_REDUCE_SCATTER_BYTES = 8 << 20  # the least; only RCCL gains by it
_HIP_OF_ROCM_7_2_1 = (7, 2, 53211)  # ROCm 7.2.0 has HIP 7.2.26015
# Newer versions of torch deprecate the second name in favour of the first.
_reduce_scatter_tensor = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather_into_tensor = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
logger = logging.getLogger(__name__)


def uses_reduce_scatter(x: Tensor, ranks: int) -> bool:
    """torch's all-reduce works only in place. A reduce-scatter and an all-gather move as much over the links,
    and need no copy of `x` first. For a large message, that is worth the second launch."""
    return x.nbytes >= _REDUCE_SCATTER_BYTES and x.is_contiguous() and x.numel() % ranks == 0


class TorchGroup:
    """The collectives that ops use, over one torch process group."""

    def __init__(self, group: Any, messages: Any = None) -> None:
        """`messages` is a gloo group of the same ranks, if `group` is not one itself."""
        self._group, self._messages = group, messages or group
        self._on_rccl = messages is not None
        self.peers: PeerMemory | None = None  # `connect` sets this
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def all_reduce(self, x: Tensor, out: Tensor) -> None:
        if self._on_rccl and uses_reduce_scatter(x, self.size):
            own = out.view(self.size, -1)[self.rank]
            _reduce_scatter_tensor(own, x.view(-1), group=self._group)
            _all_gather_into_tensor(out.view(-1), own, group=self._group)
        else:
            dist.all_reduce(out.copy_(x), group=self._group)

    def all_gather(self, x: Tensor, out: Tensor) -> None:
        """`x` is [T, ...], and `out` is [T, ranks, ...]."""
        by_rank = x.new_empty(self.size, *x.shape)
        _all_gather_into_tensor(by_rank.flatten(0, 1), x.contiguous(), group=self._group)
        out.copy_(by_rank.transpose(0, 1))

    def all_to_all(self, x: Tensor, out: Tensor) -> None:
        """`x` is [T, target rank, ...], and `out` is [T, source rank, ...]."""
        # torch wants the ranks on the first axis. Until the result arrives, `out` holds that copy of x.
        by_target = out.view(x.transpose(0, 1).shape).copy_(x.transpose(0, 1))
        by_source = torch.empty_like(by_target)
        dist.all_to_all_single(by_source, by_target, group=self._group)
        out.copy_(by_source.transpose(0, 1))

    def connect(self, device: torch.device) -> None:
        dist.all_reduce(torch.zeros(1, device=device), group=self._group)
        self.peers = connect_peers(self.rank, partial(_share, self._messages), device)

    def limit(self, timeout: timedelta) -> None:
        _set_pg_timeout(timeout, self._group)


class MessageQueue:
    """Ordered messages of bytes between any two ranks. Each takes two sends: its length, and its bytes.

    Up to `backlog` sends may be unfinished before `send` waits, so that a stage can run ahead of the next.
    """

    def __init__(self, backlog: int) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_FOREVER)
        self._sending: deque[tuple[Any, Tensor]] = deque()
        self._backlog = backlog

    def _send_tensor(self, tensor: Tensor, to: int) -> None:
        self._sending.append((dist.isend(tensor, to, self._group), tensor))
        while len(self._sending) > self._backlog:
            self._sending.popleft()[0].wait()

    def _receive_tensor(self, tensor: Tensor, source: int) -> Tensor:
        dist.recv(tensor, source, self._group)
        return tensor

    def send(self, message: bytes, to: int) -> None:
        self._send_tensor(torch.tensor([len(message)]), to)
        self._send_tensor(torch.frombuffer(bytearray(message), dtype=torch.uint8), to)

    def receive(self, source: int) -> bytes:
        size = int(self._receive_tensor(torch.tensor([0]), source))
        if not 0 < size <= _LARGEST_MESSAGE:
            raise RuntimeError(f"rank {source} announced a message of {size} bytes")
        return self._receive_tensor(torch.empty(size, dtype=torch.uint8), source).numpy().tobytes()


class DistributedParallelState(ParallelState):
    """The state of one rank among several. Making it waits until all have arrived."""

    def __init__(
        self, config: EngineConfig, replica: int, rank: int, local: tuple[int, int], store: str | None
    ) -> None:
        """`store` is a file that all ranks see. Without one, they meet at MASTER_ADDR and MASTER_PORT."""
        super().__init__(config, replica, rank, local)
        self.size, self._tp = config.ranks, config.tensor_parallel_size
        if interface := "lo" if store else interface_towards(envs.foreign("MASTER_ADDR") or ""):
            envs.offer("GLOO_SOCKET_IFNAME", interface)
        method = f"file://{store}" if store else "env://"
        dist.init_process_group("gloo", method, _RENDEZVOUS_LIMIT, self.size, rank)
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        if backend == "nccl" and not config.enforce_eager:
            _make_capture_safe(torch.version.hip)
        self._all_ranks = dist.new_group(backend="gloo", timeout=_FOREVER)
        groups = [
            self._group_of_adjacent_ranks(n, backend) for n in (self._tp, config.decode_context_parallel_size)
        ]
        self.tp_group, self.dcp_group = groups
        self._groups = [group for group in groups if group]
        self._pipeline = dist.new_group(backend=backend, timeout=_FOREVER)
        # This is more sends than the commands for all the plans in flight can take.
        backlog = 2 * (self._tp + 1) * (config.pipeline_parallel_size + 2)
        self.command_queue = MessageQueue(backlog)
        self.monitor_queue = MessageQueue(0)  # between rank 0 and each other rank; see `PeerMonitor`
        self._connect()

    def _connect(self) -> None:
        """Use each group once, while the ranks are still together.

        RCCL connects a group on its first use, under the rendezvous's time limit. In the first step, a rank
        could spend all of that time waiting for another to compile its kernels.
        """
        for group in self._groups:
            group.connect(self.device)
        dummy = torch.zeros(1, device=self.device)
        if self.stage:
            dist.recv(dummy, self.upstream, self._pipeline)
        if not self.is_last_stage:
            dist.send(dummy, self.rank + self._tp, self._pipeline)

    def limit_collectives(self) -> None:
        """Start-up is over, so from now on a collective that hangs ends its rank."""
        for group in self._groups:
            group.limit(_COLLECTIVE_LIMIT)

    def _group_of_adjacent_ranks(self, size: int, backend: str) -> TorchGroup | None:
        if size == 1:
            return None
        members = [list(range(first, first + size)) for first in range(0, self.size, size)]

        def own_group(backend: str) -> Any:
            groups = [dist.new_group(ranks, backend=backend, timeout=_FOREVER) for ranks in members]
            return groups[self.rank // size]

        return TorchGroup(own_group(backend), None if backend == "gloo" else own_group("gloo"))

    @property
    def upstream(self) -> int:
        """The rank that this one receives commands from, and after the first stage intermediate tensors.

        Rank 0 sends a command to the first stage's other ranks, and each sends it to its peer in the next.
        """
        return max(0, self.rank - self._tp)

    @property
    def downstream(self) -> list[int]:
        """The ranks that this one passes commands on to."""
        return [rank for rank in range(1, self.size) if max(0, rank - self._tp) == self.rank]

    def share(self, value: Any, kind: Any) -> list[Any]:
        return _share(self._all_ranks, value, kind)

    def reserve_send_buffers(self, incoming: Sequence[Tensor]) -> int:
        packings, to = self.share(Packing.of(incoming), Packing), self.rank + self._tp
        if self.is_last_stage:
            return 0
        self._sender = IntermediateSender(self._pipeline, to, packings[to], self.device)
        return self._sender.buffer_bytes

    def send_intermediate_tensors(self, tensors: Sequence[Tensor]) -> None:
        self._sender.send(tensors)

    def receive_intermediate_tensors(self, tensors: Sequence[Tensor]) -> None:
        receive_intermediates(self._pipeline, self.upstream, tensors)


def _share(group: Any, value: Any, kind: Any) -> list[Any]:
    """An all-gather of objects over a gloo group."""
    ranks = dist.get_world_size(group)
    own = bytearray(msgspec.msgpack.encode(value))
    sizes = torch.zeros(ranks, 1, dtype=torch.int64)
    dist.all_gather(list(sizes), torch.tensor([len(own)]), group=group)
    values = torch.zeros(ranks, int(sizes.max()), dtype=torch.uint8)
    padded = torch.frombuffer(own.ljust(values.shape[1]), dtype=torch.uint8)
    dist.all_gather(list(values), padded, group=group)
    return [
        msgspec.msgpack.decode(row[:size].numpy().tobytes(), type=kind)
        for row, [size] in zip(values, sizes.tolist(), strict=True)
    ]


def _make_capture_safe(hip_version: str | None) -> None:
    """Call this before any RCCL group is made.

    torch's watchdog thread polls each collective's event. Up to ROCm 7.2.0, HIP refuses that while another
    thread captures a graph, and the process aborts. With blocking waits, torch starts no watchdog.
    """
    if hip_version and tuple(map(int, re.findall(r"\d+", hip_version)[:3])) < _HIP_OF_ROCM_7_2_1:
        envs.offer("TORCH_NCCL_BLOCKING_WAIT", "1")
        logger.warning(
            "HIP %s can abort a graph capture beside collectives, so TORCH_NCCL_BLOCKING_WAIT defaults to 1; "
            "ROCm 7.2.1 and later do not need that",
            hip_version,
        )
