"""With AITER_SOURCE set to a checkout: hold the recorded facts to it, and interpret its Triton kernels."""

import ast
import json
import os
import re
import runpy
import socket
import sys
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import triton

from atomlike.ops import aiter
from atomlike.ops.aiter.build_lock import BuildLock
from atomlike.ops.backend import choose
from atomlike.ops.formats import MXFP4
from atomlike.ops.guard import guard
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from tests.ops.aiter import signatures, stand_in
from tests.ops.aiter.examples import TAKEN, attend, compare
from tests.support import dockerfile
from tests.support.interpreter import interpreted
from tests.support.op_cases import Maker

SOURCE = Path(os.environ.get("AITER_SOURCE", ""))
PACKAGE = SOURCE / "aiter"
pytestmark = pytest.mark.skipif("AITER_SOURCE" not in os.environ, reason="AITER_SOURCE is not set")


def test_the_record_of_signatures_matches_the_checkout():
    assert signatures.read_checkout(SOURCE) == signatures.recorded(), (
        "signatures.json differs from this checkout. To follow the checkout, run `python -m "
        f"tests.ops.aiter.signatures {SOURCE}`, then change COMMIT in atomlike/ops/aiter/__init__.py and "
        "AITER_COMMIT in the Dockerfile, and mend what test_signatures.py reports."
    )


@pytest.mark.parametrize("file", ["jit/core.py", "jit/utils/cpp_extension.py"])
def test_aiter_takes_its_build_lock_from_the_module_that_is_patched(file):
    text = (PACKAGE / file).read_text()
    assert "\nfrom file_baton import FileBaton\n" in text
    assert set(re.findall(r"\bbaton\.(\w+)\(", text)) == {"try_acquire", "wait", "release"}


def test_aiters_own_lock_and_ours_respect_each_other(tmp_path):
    theirs = runpy.run_path(str(PACKAGE / "jit/utils/file_baton.py"))["FileBaton"](str(tmp_path / "lock"))
    ours = BuildLock(str(tmp_path / "lock"))
    assert ours.try_acquire() and not theirs.try_acquire()
    assert theirs._read_owner() == (os.getpid(), socket.gethostname())
    ours.release()
    assert theirs.try_acquire() and not ours.try_acquire()
    theirs.release()
    assert ours.wait()


def test_the_dockerfile_prebuilds_modules_that_aiter_has():
    plain = json.loads((PACKAGE / "jit/optCompilerConfig.json").read_text())
    recipes = runpy.run_path(str(PACKAGE / "jit/utils/moe_recipes.py"))
    variants = [variant["md_name"] for variant in recipes["get_moe_ck2stages_prebuild_variants"]("")]
    assert set(dockerfile.arguments()["AITER_MODULES"].split()) <= {*plain, *variants}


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
    units = ModuleType("aiter.ops.triton.utils.device_info")
    package.dtypes, units.get_num_sms = SimpleNamespace(fp8=stand_in.FP8), lambda: 2
    card = SimpleNamespace(get_current_target=lambda: SimpleNamespace(arch="gfx950"))
    with stand_in.apart(), mock.patch.object(triton.runtime, "driver", SimpleNamespace(active=card)):
        sys.modules.update({module.__name__: module for module in (package, flash, units)})
        yield aiter.load()


def compare_with_source(name):
    with from_source() as backend:
        compare(backend, name, dtype=torch.float16)  # the interpreter has no bfloat16 arithmetic


_ON_TRITON = [name for name in TAKEN if name.startswith(("attend-", "rope_write")) and name != "attend-flash"]


@pytest.mark.parametrize("name", _ON_TRITON)
def test_aiters_own_triton_kernels(name):
    interpreted(compare_with_source, name)


def guard_fp8_attention(latent):
    with from_source() as backend:
        ops = Ops(torch.device("cpu"), torch.float16, choose(backend, REFERENCE))
        [result] = guard(ops, [attend(Maker(dtype=torch.float16), latent=latent, cache="fp8", block_size=64)])
        return result


@pytest.mark.parametrize("latent", [False, True])
def test_the_attention_that_aiter_takes_passes_the_guard_with_an_fp8_cache(latent):
    result = interpreted(guard_fp8_attention, latent)
    assert "aiter" in result.errors and not result.dropped


@pytest.mark.parametrize(
    "name", [name for name in TAKEN if name.startswith("experts") and "padded" not in name]
)
def test_experts_are_laid_out_as_aiter_shuffles_them(name):
    wanted = ("shuffle_weight", "shuffle_scale")
    definitions = ast.parse((PACKAGE / "ops/shuffle.py").read_text()).body
    theirs = {"torch": torch}
    exec(ast.unparse([node for node in definitions if getattr(node, "name", "") in wanted]), theirs)
    sizes = {"hidden": 512, "size": 512} if "gpt_oss" in name else {}
    ours = TAKEN[name](Maker(dtype=torch.bfloat16), **sizes)
    base = TAKEN[name](Maker(dtype=torch.bfloat16), **sizes, pack=lambda weight, **_: weight)
    for shuffled, plain in ((ours.gate_up, base.gate_up), (ours.down, base.down)):
        how = {"is_guinterleave": ours.gate_up.interleaved, "gate_up": plain is base.gate_up}
        assert shuffled.data.view(torch.uint8).equal(
            theirs["shuffle_weight"](plain.data, **how).view(torch.uint8)
        )
        if plain.format is MXFP4:
            scale = F.pad(plain.scale, (0, -plain.scale.shape[2] % 8), value=127).flatten(0, 1)
            assert shuffled.scale.flatten(0, 1).equal(theirs["shuffle_scale"](scale, 3, **how))
