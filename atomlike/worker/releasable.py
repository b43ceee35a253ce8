"""Gives the memory of long-lived tensors back while the engine sleeps."""

import ctypes
import mmap
from collections.abc import Iterable

import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None, use_errno=True)


class ReleasableMemory:
    """The tensors stay valid objects throughout, but nothing may touch them while they are released.

    A device's memory is freed by shrinking each storage to nothing, so the tensors come back at other
    addresses. In the host's memory the pages are dropped instead, and the addresses stay.
    """

    def __init__(self, tensors: Iterable[Tensor], may_move: bool) -> None:
        self.is_released = False
        self._in_place: list[Tensor] = []
        storages = {}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if may_move and storage.resizable():
                storages[storage.data_ptr()] = storage, storage.nbytes()
            else:
                self._in_place.append(tensor)
        self._storages = list(storages.values())
        self._saved: dict[int, Tensor] = {}  # copies on the host, by index in `_storages`

    def release(self, keep_values: bool) -> None:
        """Without `keep_values`, the tensors' contents are undefined until they are restored and written."""
        for index, (storage, _) in enumerate(self._storages):
            if keep_values and storage.nbytes():
                self._saved[index] = _bytes_of(storage).to("cpu", copy=True)
        self.is_released = True
        for storage, _ in self._storages:
            storage.resize_(0)
        if not keep_values:
            self._saved.clear()
            for tensor in self._in_place:
                _drop_pages(tensor)

    def restore(self) -> None:
        """If the device runs out of memory, this can be called again later."""
        for index, (storage, nbytes) in enumerate(self._storages):
            if storage.nbytes() != nbytes:
                storage.resize_(nbytes)
                if index in self._saved:
                    _bytes_of(storage).copy_(self._saved.pop(index))
                else:
                    _bytes_of(storage).zero_()
        self._saved.clear()
        self.is_released = False


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _drop_pages(tensor: Tensor) -> None:
    """Frees the whole pages inside a contiguous tensor. They read as zeros afterwards."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0 and _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "madvise failed")
