"""The resident kernel as machine code, and what keeps a grid of it resident."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from atomlike.doctor.compile_kernels import sources
from atomlike.errors import ConfigError
from atomlike.models.shard import Shard
from atomlike.mono.gpu import GpuRuntime, compile_ahead, dispatch
from atomlike.mono.gpu.fences import missing_fence
from atomlike.mono.gpu.lower import lower
from atomlike.mono.gpu.residency import partitioning, per_unit
from atomlike.mono.gpu.target import Target
from atomlike.ops.ops import Ops
from atomlike.ops.triton.cards import CARDS
from atomlike.ops.triton.compiler import Binary
from tests.mono.gpu.steps import MetaGroup, published, replaying
from tests.support import op_cases
from tests.support.targets import in_process_for
from tests.support.tiers import EXHAUSTIVE, tiered


def check_binary(binary, arch, spills=0):
    assert per_unit(binary, CARDS[arch]) >= 1
    assert missing_fence(binary.assembly, CARDS[arch]) is None
    assert binary.code.startswith(b"\x7fELF")
    if arch.startswith("gfx9"):
        assert binary.spills <= spills
    assert binary.matrix
    assert all(name.startswith("v_mfma" if arch.startswith("gfx9") else "v_wmma") for name in binary.matrix)


def _one_kernel(model, arch, rows):
    [binary] = compile_ahead(published(model, rows, layers=2), arch)
    check_binary(binary, arch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arch", "rows"),
    [
        ("llama-3-8b", "gfx950", 1),
        pytest.param("llama-3-8b", "gfx942", 64, marks=EXHAUSTIVE),
        pytest.param("llama-3-8b", "gfx1201", 1, marks=EXHAUSTIVE),
        pytest.param("qwen3-30b-a3b", "gfx950", 64, marks=pytest.mark.compiled),
        ("qwen3-30b-a3b", "gfx942", 1),
        ("qwen3-30b-a3b", "gfx1201", 1),
    ],
)
def test_a_decode_step_is_one_kernel(model, arch, rows):
    in_process_for(arch, _one_kernel, model, arch, rows)


def _at_tp8(model, rows, layers, spills=0):
    shard = Shard(MetaGroup.of(8)[0], expert_parallel=model == "qwen3-235b")
    [binary] = compile_ahead(published(model, rows, layers, kv_dtype="float8_e4m3fn", shard=shard), "gfx950")
    check_binary(binary, "gfx950", spills)
    assert missing_fence(binary.assembly, CARDS["gfx950"], across_ranks=True) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "rows", "layers"),
    [
        pytest.param("kimi-k3", 1, 4, marks=pytest.mark.compiled),  # these layers are one of each kind
        *(
            pytest.param(model, rows, None, marks=EXHAUSTIVE)
            for model in ("kimi-k3", "deepseek-r1", "qwen3-235b")
            for rows in (1, 2, 4, 8, 16, 32, 64)
        ),
    ],
)
def test_a_forward_at_tp8_is_one_kernel_without_spills(model, rows, layers):
    in_process_for("gfx950", _at_tp8, model, rows, layers)


# docs/mono.md says what is spilled.
@pytest.mark.parametrize(
    ("rows", "spills"), [pytest.param(*each, marks=EXHAUSTIVE) for each in ((1, 9), (8, 9), (32, 0), (64, 0))]
)
def test_deepseek_v4_at_tp8_is_one_kernel(rows, spills):
    in_process_for("gfx950", _at_tp8, "deepseek-v4", rows, None, spills)


def _sparse_at_tp4(model, rows):
    segment = published(model, rows, kv_dtype="float8_e4m3fn", shard=Shard(MetaGroup.of(4)[0]))
    [binary] = compile_ahead(segment, "gfx950")
    check_binary(binary, "gfx950")
    sparse = [call for call in segment if call.name in ("select_entries", "attend_selected")]
    for use, source in sources(sparse, "gfx950"):
        assert source.compile().spills == 0, use


@pytest.mark.parametrize("rows", [pytest.param(2**power, marks=EXHAUSTIVE) for power in range(7)])
@pytest.mark.parametrize("model", ["glm-5", "minimax-m3"])
def test_a_sparse_forward_at_tp4_is_one_kernel_without_spills(model, rows):
    in_process_for("gfx950", _sparse_at_tp4, model, rows)


def _kimi_k3_replaying(rows):
    segment = list(map(replaying, published("kimi-k3", rows, layers=1, tp=8)))
    [binary] = compile_ahead(segment, "gfx950")
    check_binary(binary, "gfx950")
    # The launched kernels too, which serve the steps that have a prefill chunk.
    for use, source in sources([call for call in segment if call.name in ("conv", "delta")], "gfx950"):
        assert source.compile().spills == 0, use


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("rows", [8, 64])
def test_kimi_k3_replays_without_spills(rows):
    in_process_for("gfx950", _kimi_k3_replaying, rows)


def _quantized_experts(format, arch):
    make, rows = op_cases.Maker(dtype=torch.bfloat16), 64
    weights = make.weight(format, 2, 1536, 2048), make.weight(format, 2, 2048, 768)
    gate_up, down = (weight.map(lambda tensor: tensor.to("meta")) for weight in weights)
    *_, call = (call for call in published("qwen3-30b-a3b", rows, layers=1) if call.name == "experts")
    [binary] = compile_ahead([replace(call, gate_up=gate_up, down=down)], arch)
    check_binary(binary, arch)


_QUANTIZED = [format for format in op_cases.FORMATS if "float" not in format]


@pytest.mark.slow
@pytest.mark.parametrize(
    "format", tiered(_QUANTIZED, ("int4", "int4_act_order", "nvfp4"), compiled=("int4_act_order",))
)
@pytest.mark.parametrize("arch", ["gfx950", pytest.param("gfx942", marks=EXHAUSTIVE)])
def test_quantized_experts_of_a_real_size_do_not_spill(arch, format):
    in_process_for(arch, _quantized_experts, format, arch)


def test_layers_and_small_buckets_share_a_kernel():
    target = Target(CARDS["gfx950"], 256)
    codes = [dispatch.write(lower(published("llama-3-8b", rows), target)) for rows in (2, 16)]
    assert codes[0].source == codes[1].source
    assert len(codes[0].variants) > 32 * 8
    assert len(set(codes[0].variants)) <= 12


@pytest.mark.parametrize(("version", "decoding"), [("3.6.0+rocm7.2.4", "each"), ("3.10.0", "in hardware")])
def test_mxfp4_is_decoded_in_hardware_only_where_triton_can(monkeypatch, version, decoding):
    monkeypatch.setattr("triton.__version__", version)
    experts = [call for call in published("kimi-k3", 1, layers=2, tp=8) if call.name == "experts"]
    up, down = lower(experts, Target(CARDS["gfx950"], 256))
    assert up.arguments["TILE"][3] == down.arguments["TILE"][3] == decoding


def test_occupancy_is_the_lesser_of_registers_and_lds():
    binary = Binary("mono", b"", registers=96, spills=0, lds=40 << 10, occupancy=5, matrix={})
    assert per_unit(binary, CARDS["gfx950"]) == 2
    assert per_unit(binary, CARDS["gfx942"]) == 1
    assert per_unit(replace(binary, occupancy=1), CARDS["gfx950"]) == 0
    assert per_unit(replace(binary, lds=65 << 10), CARDS["gfx942"]) == 0


@pytest.mark.parametrize(("fits", "workgroups"), [([1], 304), ([4, 3], 608), ([2, 1], 304), ([0], None)])
def test_the_grid_is_what_stays_resident(fits, workgroups):
    with mock.patch("atomlike.mono.gpu.runtime.card_of", return_value=CARDS["gfx942"]):
        runtime = GpuRuntime(Ops(torch.device("cpu"), torch.float32, {}))
    with mock.patch.object(runtime, "_occupancy", side_effect=fits):
        if workgroups:
            assert runtime.build([op_cases.build("add")]).launch(1).grid == (workgroups, 1, 1)
        else:
            with pytest.raises(ConfigError, match="cannot hold"):
                runtime.build([op_cases.build("add")])


@pytest.mark.parametrize(
    ("mode", "changes", "variable", "reason"),
    [
        ("SPX", {}, None, None),
        ("SPX", {"gcnArchName": "gfx942", "multi_processor_count": 80}, None, None),
        ("CPX", {}, None, "partitioned (CPX)"),
        ("DPX", {}, None, "partitioned (DPX)"),
        (None, {}, None, None),
        (None, {"multi_processor_count": 128}, None, "128 of 256"),
        (None, {"gcnArchName": "gfx942", "multi_processor_count": 228}, None, None),
        (None, {"gcnArchName": "gfx1201", "multi_processor_count": 28}, None, None),
        (None, {"name": "NVIDIA H100 MIG 1g.10gb"}, None, "partitioned"),
        ("SPX", {}, "HSA_CU_MASK", "HSA_CU_MASK"),
    ],
)
def test_only_whole_gpus_are_admitted(tmp_path, monkeypatch, mode, changes, variable, reason):
    whole = {"name": "MI355X", "gcnArchName": "gfx950:sramecc+:xnack-", "multi_processor_count": 256}
    card = SimpleNamespace(**whole | changes, pci_domain_id=0, pci_bus_id=0xC5, pci_device_id=0)
    if mode:
        (tmp_path / "0000:c5:00.0").mkdir()
        (tmp_path / "0000:c5:00.0" / "current_compute_partition").write_text(mode + "\n")
    if variable:
        monkeypatch.setenv(variable, "0:0-31")
    found = partitioning(card, tmp_path)
    assert reason in found if reason else found is None
