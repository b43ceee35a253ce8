"""Gives tensors the names that the builders ask for, by a family's `ModelSpec.tensor_aliases`."""

import re
from collections.abc import Mapping

from atomlike.models.loader.safetensors_index import TensorEntry
from atomlike.models.spec import ModelSpec


def without_aliases(tensors: Mapping[str, TensorEntry], spec: ModelSpec) -> dict[str, TensorEntry]:
    """An alias matches whole parts of a dotted name. The leftmost one wins, and then the longest."""
    if not (aliases := dict(spec.tensor_aliases)):
        return dict(tensors)
    longest_first = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])(?:{longest_first})(?![^.])")
    return {pattern.sub(lambda found: aliases[found[0]], name): entry for name, entry in tensors.items()}
