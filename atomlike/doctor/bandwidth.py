"""Measures each op's memory bandwidth on a GPU, against that of a plain copy."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from atomlike.ops import calls
from atomlike.ops.calls import Call
from atomlike.ops.guard import weights_of
from atomlike.ops.kv_layout import entry_bytes
from atomlike.ops.ops import Ops
from atomlike.ops.probes import CACHES, distinct, probes
from atomlike.ops.record import operands

_COPY_BYTES = 1 << 30  # far more than the last-level cache holds


def bytes_moved(call: Call) -> int:
    """Returns the fewest bytes that a call in a decode step must read and write."""
    caches = [getattr(call, name, None) for name in CACHES]
    total = sum(x.nbytes for x, _ in operands(call) if not any(x is cache for cache in caches))
    weights = sum(weight.nbytes for weight in weights_of(call))
    match call:
        case calls.Embed():
            return total + weights // call.weight.n * len(call.ids)
        case calls.FusedMoE():
            return total + weights // len(call.down.data) * len(call.ids.unique())
        case calls.SelectExperts() if call.table is not None:
            return total - call.table.nbytes + 2 * call.ids.nbytes
        case calls.Compress():  # each row is stored, and one that ends a group reads the group's tails
            tail, entry = call.tails[0, 0].nbytes, call.cache[0, 0].nbytes
            ends = int((call.slot_mapping >= 0).sum())
            return total + call.num_rows * tail + ends * (len(call.position_bias) * tail + entry)
        case calls.SelectEntries():
            return total + call.k_cache[0, 0].nbytes * int(call.metadata.seq_lens.sum())
        case calls.Attend():
            seen = call.metadata.seq_lens - call.oldest_entries(call.metadata.seq_lens)
            return total + entry_bytes(call.k_cache, call.v_cache) * int(seen.sum())
        case calls.AttendSelected():
            seen = call.metadata.seq_lens.clamp(max=call.indices.shape[2] * call.span)
            return total + entry_bytes(call.k_cache, call.v_cache) * int(seen.sum())
        case calls.CausalConv1d() | calls.GatedDeltaRule():
            return total + call.cache[0].nbytes * int(
                (call.metadata.state_reads >= 0).sum() + (call.metadata.state_writes >= 0).sum()
            )
    return total + weights


def speeds_of(
    ops: Ops, recorded: Sequence[Call], seconds: Callable[[Callable[[], object]], float], ceiling: float
) -> dict[str, str]:
    """Describes each op's speed in its decode call that moves the most bytes. `ceiling` is in bytes/s."""
    decodes = sorted((next(probes(call, 1)) for call in distinct(recorded)), key=bytes_moved)
    speeds = {}
    for name, probe in {probe.name: probe for probe in decodes}.items():
        taken = seconds(partial(ops.run, probe))
        rate = bytes_moved(probe) / taken
        speeds[name] = (
            f"{taken * 1e6:.1f} us, {rate / 1e9:.0f} GB/s, {rate / ceiling:.0%} of {ceiling / 1e9:.0f} GB/s"
        )
    return speeds


def time_on_gpu(work: Callable[[], object]) -> float:
    from triton.testing import do_bench  # It flushes the GPU's cache before each run.

    return do_bench(work, return_mode="median") / 1e3


def copy_bandwidth(device: torch.device) -> float:
    """Returns the bytes per second that a plain copy reads and writes."""
    source, target = torch.zeros(2, _COPY_BYTES // 4, device=device)
    return 2 * _COPY_BYTES / time_on_gpu(partial(target.copy_, source))
