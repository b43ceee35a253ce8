"""Writes the tensors of a weight update to a file, which every rank then maps."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from atomlike.errors import RequestError
from atomlike.protocol.worker_control import LoadTensors, StagedTensor

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]

_ALIGNMENT = 64
_EXPECTED = "must be a folder, a hub id, or tensors with their names"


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
            name = pair[0]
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
