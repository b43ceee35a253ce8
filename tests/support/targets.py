"""Compile for a GPU target, or emulate one, in a child of its own: older Tritons take one AMD target."""

import os
from unittest import mock

from tests.support.children import in_child

EMULATED = ("gfx950", "gfx942")


def in_process_for(arch, function, *args):
    return in_child(arch, {}, function, *args)


def _emulating(arch, function, *args):
    from atomlike.emulator import Conditions
    from atomlike.ops.triton.emulation import emulated_gpu

    emulated_gpu(arch).conditions = Conditions(weak_memory=True)
    with mock.patch.dict(os.environ, ATOMLIKE_EMULATE=arch):
        return function(*args)


def emulated(arch, function, *args):
    """Call a module-level function while the CPU stands in for `arch`, with weak memory."""
    return in_process_for(arch, _emulating, arch, function, *args)
