"""Writes the tensors of a weight update to a file, which every rank then maps."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from atomlike.errors import RequestError
from atomlike.folders import make_folder, remove_folder
from atomlike.protocol.worker_control import LoadTensors, StagedTensor

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_ALIGNMENT = 64
_EXPECTED = "must be a folder, a hub id, or tensors with their names"


class StagingFolder:
    """Holds each update's file for as long as the workers may read it again."""

    def __init__(self) -> None:
        self.path: Path | None = None  # It is made for the first file.
        self._making = threading.Lock()
        self._numbers = itertools.count()
        self._loaded: set[Path] = set()

    @contextmanager
    def new_file(self) -> Iterator[Path]:
        """Yields a path, and removes its file if the block fails. Any thread may call this."""
        with self._making:
            self.path = self.path or make_folder(for_sockets=False)
        path = self.path / f"tensors-{next(self._numbers)}"
        try:
            yield path
        except BaseException as error:
            path.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise RequestError("weights", f"could not be copied to {path}: {error}") from error
            raise

    def mark_loaded(self, path: Path) -> None:
        """The workers have been sent this file, so they now say whether it is in use."""
        self._loaded.add(path)

    def remove_unused(self, in_use: set[Path]) -> None:
        for path in self._loaded - in_use:
            path.unlink(missing_ok=True)
        self._loaded &= in_use

    def close(self) -> None:
        if self.path:
            remove_folder(self.path)


def check_unicode(name: str) -> None:
    """A message to the engine cannot hold a lone surrogate."""
    try:
        name.encode()
    except UnicodeError:
        raise RequestError("weights", f"{name!r:.200} is not valid Unicode") from None


def stage_tensors(tensors: NamedTensors, path: Path) -> LoadTensors:
    """The tensors are copied one at a time, so a generator never has to hold more than one."""
    import torch

    pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
    if not isinstance(pairs, Iterable):
        raise RequestError("weights", _EXPECTED)
    staged: dict[str, StagedTensor] = {}
    with path.open("wb") as file:
        for pair in pairs:
            if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
                raise RequestError("weights", _EXPECTED)
            check_unicode(name := pair[0])
            try:
                tensor = torch.as_tensor(pair[1]).detach()
                data = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
            except (TypeError, ValueError, RuntimeError) as error:
                raise RequestError("weights", f"{name!r:.200} is not a whole tensor: {error}") from None
            if name in staged:
                raise RequestError("weights", f"has {name!r:.200} twice")
            start = file.seek(file.tell() + -file.tell() % _ALIGNMENT)
            end, dtype = start + file.write(data.data), str(tensor.dtype).removeprefix("torch.")
            staged[name] = StagedTensor(name, dtype, tuple(tensor.shape), start, end)
    if not staged:
        raise RequestError("weights", "has no tensors")
    return LoadTensors(str(path), list(staged.values()))
