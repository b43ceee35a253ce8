"""Mono on a GPU, where a segment is one persistent launch.

lower.py turns the segment's calls into stages, each of which is a Triton function and the tiles to run it on.
schedule.py makes each tile a task in one workgroup's queue, and works out which tasks wait for which.
segment.py encodes that as tables on the device, and kernel.py is the kernel that reads them.
"""

from atomlike.mono.gpu.runtime import GpuRuntime, compile_ahead

__all__ = ["GpuRuntime", "compile_ahead"]
