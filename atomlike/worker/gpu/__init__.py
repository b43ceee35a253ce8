"""The model runner for a GPU. Only `device.Gpu` needs a real one; the rest also runs on CPU tensors."""

from atomlike.worker.gpu.model_runner import GpuModelRunner

__all__ = ["GpuModelRunner"]
