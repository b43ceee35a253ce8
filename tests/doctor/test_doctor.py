import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from atomlike.cli import main
from atomlike.doctor import bandwidth, machine_checks
from atomlike.doctor.layout_check import LayoutCheck
from atomlike.mono.program import Program
from atomlike.ops import calls, select
from atomlike.ops.backend import choose
from atomlike.ops.cpu import CpuBackend
from atomlike.ops.cpu.layout import Packer
from atomlike.ops.formats import INT4
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from atomlike.ops.weights import Weight
from tests.support import op_cases, processes
from tests.support.checkpoints import tiny
from tests.support.drafters.formats import tiny_drafter
from tests.support.mooncake import need_mooncake
from tests.support.sysfs import Host, eight_rails, mooncake_finds

CPU = torch.device("cpu")


def table(text):
    """Parses doctor's output into each check's status and finding."""
    return {
        name: (status, rest)
        for name, status, rest in re.findall(r"(?m)^(\S.*?) +(ok|note|problem) +(.*(?:\n .*)*)", text)
    }


@pytest.fixture
def doctor(capsys):
    def run(*words):
        status = main(["doctor", "--device", "cpu", *map(str, words)])
        return status, table(capsys.readouterr().out)

    return run


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny("qwen3_moe"), tmp_path / "model")


def test_a_machine_is_checked_without_a_model():
    done = processes.run("doctor")
    rows = table(done.stdout)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {
        "torch",
        "device",
        "Triton",
        "AITER",
        "Mooncake",
        "cores",
        "memory",
        "experts",
        "mono",
    } <= rows.keys()
    assert torch.__version__ in rows["torch"][1]


@pytest.mark.parametrize("words", [["gpt_oss"], ["kimi_k3", "-tp", 2, "-dcp", 2]], ids=lambda words: words[0])
def test_a_sound_checkpoint_passes(doctor, words):
    status, rows = doctor(tiny(words[0]), *words[1:])
    assert status == 0, rows
    assert rows["weights"][1].startswith("complete")
    assert all(rows[name][0] == "ok" for name in ("tokenizer", "attend", "experts", "sample", "mono")), rows
    assert rows["attend"][1].startswith("cpu (error")


def test_a_wrong_weight_layout_is_a_problem(doctor, monkeypatch):
    words = [tiny("qwen3_moe"), "--dtype", "bfloat16", "--quantization", "int4"]
    status, rows = doctor(*words)
    assert status == 0 and "bfloat16, float32, int4_compact" in rows["weight layout"][1], rows

    pack = Packer.__call__
    monkeypatch.setattr(Packer, "__call__", lambda self, w: pack(self, replace(w, data=w.data.roll(1, -1))))
    status, rows = doctor(*words)
    assert status == 1 and rows["weight layout"][0] == "problem" and "int4" in rows["weight layout"][1]
    assert rows["linear"][0] == "ok"  # the kernels and the reference read the same wrong values


@pytest.mark.parametrize(("name", "axis"), [("data", 0), ("scale", 1), ("zeros", 2), (None, 0)])
def test_the_layout_check_sees_a_misplaced_part_of_a_stack_in_a_small_sample(name, axis):
    packer, sizes = Packer(CpuBackend(1)), []

    def pack(weight):
        sizes.append(weight.data.shape[:-1].numel())
        if name and weight.data.dim() == 3:
            weight = replace(weight, **{name: getattr(weight, name).roll(1, axis)})
        return packer(weight)

    codes, ones = torch.randint(256, (8, 500, 32), dtype=torch.uint8), torch.ones(8, 500, 2)
    stack = Weight(INT4, codes, 500, 64, ones.half(), 32, zeros=ones.to(torch.uint8))
    check = LayoutCheck(pack)
    assert check(stack.select(0)).dense().equal(stack.select(0).dense())
    check(stack)
    assert [finding.status for finding in check.findings()] == ["problem" if name else "ok"]
    assert sizes == [500, 40, 4000, 80]


def truncate(folder):
    with (folder / "model.safetensors").open("r+b") as file:
        file.truncate(file.seek(0, 2) - 100)


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.experts.3.up_proj.weight"]
    save_file(tensors, folder / "other")
    (folder / "other").replace(folder / "model.safetensors")


def rename_the_architecture(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["MambaForCausalLM"]}))


@pytest.mark.parametrize(
    ("damage", "check", "cause"),
    [
        (truncate, "weights", "is truncated"),
        (drop_a_tensor, "weights", "experts.3.up_proj"),
        (lambda folder: (folder / "model.safetensors").unlink(), "weights", "model.safetensors is missing"),
        (rename_the_architecture, "model", "MambaForCausalLM"),
        (shutil.rmtree, "model", "is not a folder"),
    ],
)
def test_a_broken_checkpoint_is_named_with_a_fix(doctor, folder, damage, check, cause, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    damage(folder)
    status, rows = doctor(folder)
    assert status == 1 and rows[check][0] == "problem"
    assert cause in rows[check][1] and "fix: " in rows[check][1]


def test_a_drafter_is_checked_against_its_model(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "2000")
    drafter = shutil.copytree(tiny_drafter("dspark_gqa", tiny("llama")), tmp_path / "drafter")
    words = tiny("llama"), "--method", "dspark", "--draft-model", drafter
    status, rows = doctor(*words)
    assert status == 0 and rows["drafter"][1].startswith("complete: dspark, 2 layer"), rows

    tensors = load_file(drafter / "model.safetensors")
    del tensors["markov_head.markov_w2.weight"]
    save_file(tensors, drafter / "model.safetensors")
    status, rows = doctor(*words)
    assert status == 1 and rows["drafter"][0] == "problem" and "markov_w2" in rows["drafter"][1]


@pytest.mark.parametrize(("value", "check"), [("fastest", "switches"), ("aiter", "kernels")])
def test_a_switch_that_cannot_work_is_a_problem(doctor, monkeypatch, value, check):
    monkeypatch.setenv("ATOMLIKE_BACKEND", value)
    status, rows = doctor()
    assert status == 1 and "ATOMLIKE_BACKEND" in rows[check][1]


def test_a_wrong_kernel_and_a_wrong_mono_are_shown(doctor, monkeypatch):
    class Flawed(select.CpuBackend):
        def __init__(self, *args):
            super().__init__(*args)
            self.kernels = {**self.kernels, calls.Attend: lambda call: call.out.zero_()}

    run = Program.run
    monkeypatch.setattr(select, "CpuBackend", Flawed)
    monkeypatch.setattr(Program, "run", lambda self, rows: [-logits for logits in run(self, rows)])
    status, rows = doctor()
    assert status == 1 and rows["linear"][0] == "ok"
    assert rows["attend"][0] == "problem" and "cpu is off by 1" in rows["attend"][1]
    assert rows["mono"][0] == "problem" and "ATOMLIKE_MONO_ENABLE=0" in rows["mono"][1]


def test_a_model_too_large_to_try_is_only_a_note(doctor, monkeypatch):
    monkeypatch.setattr("atomlike.machine.free_memory", lambda *_: 1000)
    status, rows = doctor(tiny("llama"))
    assert status == 0 and rows["kernels"][0] == "note"


def test_an_amd_gpu_that_torch_cannot_use(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    _, device = machine_checks.check_device(CPU, tmp_path)
    assert device.status == "problem" and "--device /dev/kfd" in device.fix

    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/kfd").touch()
    monkeypatch.setattr(torch.version, "hip", None)
    build, _ = machine_checks.check_device(CPU, tmp_path)
    assert build.status == "problem" and "ROCm build" in build.fix


def test_a_nic_that_mooncake_cannot_use_is_not_reported_as_usable(tmp_path):
    need_mooncake()
    Host(tmp_path).add_nic("absent_0")
    [rdma] = (each for each in machine_checks.check_libraries(CPU, tmp_path) if each.subject == "RDMA")
    assert rdma.status == "note" and "no verbs provider" in rdma.detail and "only TCP" in rdma.detail
    assert "libionic1" in rdma.fix


def test_usable_nics_are_listed_with_each_gpus_nearest(tmp_path, monkeypatch):
    need_mooncake()
    host = eight_rails(tmp_path)
    mooncake_finds(monkeypatch, host.nics)
    host.add_nic("spare_0", state="1: DOWN")
    monkeypatch.setattr(machine_checks.topology, "gpu_address", lambda _: host.gpus[3])
    found = list(machine_checks.check_libraries(CPU, tmp_path))
    names = [finding.subject for finding in found]
    usable, nearest, spare = found[names.index("Mooncake") + 1 : names.index("MoRI")]
    assert usable.status == "ok" and usable.detail.endswith("ionic_7, mlx5_0")
    assert nearest.detail.startswith("GPU 0 (0000:05:00.0): ionic_7, GPU 1 (0000:15:00.0): ionic_6")
    assert (spare.status, spare.detail) == ("note", "spare_0: the port is DOWN, not ACTIVE")


def test_speeds_are_bytes_over_time_against_the_ceiling():
    ops, timed = Ops(CPU, torch.float32, choose(REFERENCE)), []
    recorded = [
        op_cases.build(name)
        for name in (
            "linear-deep",
            "linear-int8",
            "attend-decode",
            "delta-decode",
            "experts-own",
            "embed-own",
        )
    ]
    speeds = bandwidth.speeds_of(ops, recorded, lambda work: timed.append(work()) or 1e-6, 1e12)
    moved = 4 * (75 * 4170 + 4170 + 75 + 75)  # the larger weight, one row in and out, and the bias
    assert speeds["linear"] == f"1.0 us, {moved / 1e3:.0f} GB/s, {moved / 1e6:.0%} of 1000 GB/s"
    assert len(timed) == len(speeds) == 5
