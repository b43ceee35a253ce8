"""Kernels and mono compile for an H100 with no GPU present."""

import json
import re

import pytest
import torch

from atomlike.config import make_config
from atomlike.doctor.compile_kernels import meta_model
from atomlike.doctor.presets import PRESETS
from atomlike.mono.gpu import compile_ahead
from atomlike.ops.triton import launches_for
from atomlike.ops.triton.cards import CARDS, PORTABLE
from atomlike.ops.triton.compiler import Source, lds_limit
from atomlike.ops.triton.launch import Launch
from tests.doctor.test_build import MATRIX_KERNELS, write_small_config
from tests.support import op_cases, processes
from tests.support.checkpoints import tiny
from tests.support.tiers import EXHAUSTIVE, tiered

pytestmark = pytest.mark.slow
ARCH = "sm_90"


def sources_of(name):
    steps = launches_for(op_cases.build(name, dtype=torch.bfloat16), CARDS.get(ARCH, PORTABLE))
    return [Source(step, ARCH) for step in steps if isinstance(step, Launch)]


def check_binary(binary):
    assert binary.code.startswith(b"\x7fELF") and f".target {ARCH}" in binary.assembly
    assert 0 < binary.registers <= 255 and binary.occupancy >= 2
    assert binary.lds <= lds_limit(ARCH)


@pytest.mark.parametrize("name", tiered(op_cases.CASES, op_cases.REPRESENTATIVE))
def test_every_op_case_compiles(name):
    sources = sources_of(name)
    assert sources or name == "linear-many_own"  # that product goes to torch
    for source in sources:
        check_binary(source.compile())


@pytest.mark.parametrize("name", ["attend-decode_window", "sample-small"])
def test_the_figures_are_those_that_the_assembler_gives(name, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    monkeypatch.setenv("TRITON_DUMP_PTXAS_LOG", "1")
    binary, log = sources_of(name)[0].compile(), capsys.readouterr().out
    assert f"Used {binary.registers} registers" in log
    assert f" {4 * binary.spills} bytes stack frame" in log
    assert bool(binary.matrix) == (binary.name in MATRIX_KERNELS)


@pytest.mark.parametrize(
    ("model", "op"), [("qwen3-30b-a3b", "experts"), pytest.param("qwen3_next", "delta", marks=EXHAUSTIVE)]
)
def test_a_decode_step_is_one_kernel(model, op):
    config_json = PRESETS.get(model) or json.loads((tiny(model) / "config.json").read_text())
    calls = meta_model(config_json, make_config(model=model), ARCH, rows=1).decode_calls()
    assert op in {call.name for call in calls}
    [binary] = compile_ahead(calls, ARCH)
    check_binary(binary)
    assert any(".bf16" in instruction for instruction in binary.matrix)


def test_the_command_writes_cubins(tmp_path):
    write_small_config(tmp_path)
    done = processes.run("kernels", "compile", "--arch", ARCH, "--model", tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    rows = {words[0]: words for words in map(str.split, done.stdout.splitlines()) if words}
    files = {path.stem: path.read_bytes() for path in (tmp_path / "out").glob("*.cubin")}
    assert {"mono", "attend", "linear", "add_norm", "sample"} <= files.keys() <= rows.keys()
    assert all(code.startswith(b"\x7fELF") for code in files.values())
    assert rows["kernel"][1:4] == ["registers", "spills", "shared"]
    assert (
        int(rows["linear"][1]) > 0 and int(rows["linear"][3]) > 0 and re.match("(wg)?mma", rows["linear"][-1])
    )
    assert f"{len(files)} kernels for {ARCH}" in done.stdout
