"""With AITER_SOURCE set to a checkout: hold the stand-in to it, and interpret its Triton kernels."""

import ast
import inspect
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from atomlike.ops import aiter
from atomlike.ops.guard import guard
from atomlike.ops.ops import Ops, choose
from atomlike.ops.reference import REFERENCE
from tests.ops.aiter import stand_in
from tests.ops.aiter.examples import TAKEN, attend, compare
from tests.support.interpreter import interpreted
from tests.support.op_cases import Maker

PACKAGE = Path(os.environ.get("AITER_SOURCE", "")) / "aiter"
pytestmark = pytest.mark.skipif("AITER_SOURCE" not in os.environ, reason="AITER_SOURCE is not set")


def definition(file, name):
    nodes = ast.walk(ast.parse((PACKAGE / file).read_text()))
    return [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name][-1]


@pytest.mark.parametrize("path", stand_in.FUNCTIONS)
def test_signature(path):
    """The stand-in may leave out optional parameters at the end."""
    function, file = stand_in.FUNCTIONS[path]
    real, ours = definition(file, function.__name__).args, inspect.signature(function).parameters
    assert [each.arg for each in real.args][: len(ours)] == list(ours)
    assert len(real.args) - len(real.defaults) == sum(each.default is each.empty for each in ours.values())
    if path.count(".") == 1:
        module = file.removesuffix(".py").replace("/", ".")
        assert f"from .{module} import *" in (PACKAGE / "__init__.py").read_text()


def test_the_build_lock_asks_whether_it_is_stale_while_it_waits():
    assert "self._is_stale()" in ast.unparse(definition("jit/utils/file_baton.py", "wait"))
    assert "self.lock_file_path =" in ast.unparse(definition("jit/utils/file_baton.py", "__init__"))
    assert "FileBaton(" in ast.unparse(definition("jit/core.py", "mp_lock"))


def bare_package(name):
    package = ModuleType(name)
    package.__path__ = [str(PACKAGE.parent / name.replace(".", "/"))]
    return package


@contextmanager
def from_source():
    """Two packages' start-up is skipped: one builds HIP code, and the other loads training kernels."""
    package, flash = (
        bare_package("aiter"),
        bare_package("aiter.ops.triton._triton_kernels.flash_attn_triton_amd"),
    )
    core, units = ModuleType("aiter.jit.core"), ModuleType("aiter.ops.triton.utils.device_info")
    package.dtypes, core.FileBaton, units.get_num_sms = SimpleNamespace(fp8=stand_in.FP8), object, lambda: 2
    card = SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch="gfx950"))
    with stand_in.apart(), mock.patch.object(triton.runtime, "driver", SimpleNamespace(active=card)):
        sys.modules.update({module.__name__: module for module in (package, flash, core, units)})
        yield aiter.load()


def compare_with_source(name):
    with from_source() as backend:
        compare(backend, name, dtype=torch.float16)  # the interpreter has no bfloat16 arithmetic


@pytest.mark.parametrize("name", [name for name in TAKEN if name.startswith(("attend", "rope_write"))])
def test_aiters_own_triton_kernels(name):
    interpreted(compare_with_source, name)


def guard_fp8_attention(latent):
    with from_source() as backend:
        ops = Ops(torch.device("cpu"), torch.float16, choose(backend, REFERENCE))
        [verdict] = guard(
            ops, [attend(Maker(dtype=torch.float16), latent=latent, cache="fp8", block_size=64)]
        )
        return verdict


@pytest.mark.parametrize("latent", [False, True])
def test_the_attention_that_aiter_takes_passes_the_guard_with_an_fp8_cache(latent):
    verdict = interpreted(guard_fp8_attention, latent)
    assert "aiter" in verdict.errors and not verdict.dropped
