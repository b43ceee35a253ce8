"""The work that each kernel really does, by area. Importing this package registers all of the functions."""

from atomlike.costs.kernels import (
    attention,
    collectives,
    compression,
    mono,
    products,
    recurrent,
    rowwise,
    selection,
)
from atomlike.costs.registry import STAND_INS, work_of

__all__ = [
    "STAND_INS",
    "attention",
    "collectives",
    "compression",
    "mono",
    "products",
    "recurrent",
    "rowwise",
    "selection",
    "work_of",
]
