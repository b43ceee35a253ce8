"""A digest of every weight of a replica, which names the KV that outlives the process.

The checkpoint's fingerprint reads only a sample, so it misses a fine-tune that changes a few rows. This reads
the weights as the ranks hold them, and adds the arithmetic that each rank applies to them, because the KV's
bits depend on both. It guards against accidents, and not against weights that were made to collide.
"""

import hashlib
import json
import platform
from collections.abc import Iterable

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor

from atomlike.distributed.parallel_state import ParallelState
from atomlike.models.decoder import Decoder
from atomlike.models.loader.load_drafter import LoadedDrafter
from atomlike.ops.calls import Linear
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.device import architecture
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight

_ROW_BYTES = 1 << 18  # a device reduces this many bytes to 8
_ROWS_AT_ONCE = 128  # their products take 64 MiB


class WeightsDigest:
    """All ranks make this together. Unless it is `wanted`, it reads nothing and its `value` is empty."""

    def __init__(
        self,
        decoder: Decoder,
        drafter: LoadedDrafter | None,
        arithmetic: bytes,
        parallel: ParallelState,
        wanted: bool,
    ) -> None:
        self.value = ""
        self._arithmetic, self._parallel, self._wanted = arithmetic, parallel, wanted
        self._parts = {name: list(weights) for name, weights in decoder.weights.items()}
        if drafter:
            self._parts["drafter"] = [
                *drafter.weights,
                *([drafter.model.target_ids] if drafter.model else []),
            ]
        self._by_part: dict[str, bytes] = {}
        self.read(self._parts)
        self.combine()

    def read(self, parts: Iterable[str]) -> None:
        """Read these parts of this rank's weights, which have been written."""
        if self._wanted:
            self._by_part |= {part: digest_of(self._parts[part]) for part in parts}

    def combine(self) -> None:
        """Update `value`. All ranks call this together."""
        if self._wanted:
            own = self._arithmetic + b"".join(self._by_part[part] for part in self._parts)
            self.value = xxhash.xxh3_128_hexdigest(b"".join(self._parallel.share(own, bytes)))


def describe_arithmetic(ops: Ops, activation_dtype: str) -> bytes:
    """What the machine and the switches decide about a rank's results. No setting or weight shows these."""
    backends = ops.choices[Linear]
    names = [each.name for each in backends]
    described: list[object] = [architecture(ops.device), names, dict(ops.input_formats)]
    if isinstance(cpu := backends[0], CpuBackend):  # Its kernels take exp and log from the C library.
        rounds_inputs = activation_dtype == "bfloat16" and cpu.native.has_bf16_dot
        described.append([cpu.isa, platform.libc_ver(), rounds_inputs])
    return json.dumps(described, sort_keys=True).encode()


def digest_of(weights: Iterable[Weight | Tensor]) -> bytes:
    digest, keys = xxhash.xxh3_128(), None
    for weight in weights:
        for tensor in [weight] if isinstance(weight, Tensor) else weight.contents():
            digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
            if not tensor.numel():
                continue
            data = tensor.reshape(-1).view(torch.uint8)
            if not data.is_cpu:
                keys = row_keys().to(data.device) if keys is None else keys
                data = reduce_rows(data, keys).cpu()
            digest.update(data.numpy().data)
    return digest.digest()


def row_keys() -> Tensor:
    """int64: a random odd number for each 32-bit word of a row. No release of torch can change them."""
    random_bytes = hashlib.shake_128(b"atomlike weights").digest(2 * _ROW_BYTES)
    return torch.frombuffer(bytearray(random_bytes), dtype=torch.int64) | 1


def reduce_rows(data: Tensor, keys: Tensor) -> Tensor:
    """uint8 [n] -> int64 [rows], on the device: the sum of each word times its key, modulo 2^64.

    This is multilinear hashing. A change to one word always changes its row's sum, and any other change does
    with a probability of at least 1 - 2^-32. Sums of integers do not depend on the order of summation.
    """
    sums = []
    for some in data.split(_ROWS_AT_ONCE * _ROW_BYTES):
        if (spare := -len(some) % _ROW_BYTES) or some.storage_offset() % 4:  # the copy is aligned
            some = F.pad(some, (0, spare))
        sums.append((some.view(torch.int32).view(-1, len(keys)) * keys).sum(dim=1))
    return torch.cat(sums)
