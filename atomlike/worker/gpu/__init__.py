"""The worker for a GPU. Only `device.Gpu` needs a card; the rest also runs on CPU tensors."""

from atomlike.worker.gpu.model_runner import GpuModelRunner

__all__ = ["GpuModelRunner"]
