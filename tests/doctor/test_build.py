"""Kernels compile for AMD targets with no GPU present. Mono's own compile tests are in tests/mono/gpu."""

import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from atomlike.cli import main
from atomlike.config import make_config
from atomlike.doctor.compile_kernels import STEP_TOKENS, CompiledKernel, meta_model, sources
from atomlike.doctor.presets import PRESETS
from atomlike.errors import ConfigError
from atomlike.ops import calls
from atomlike.ops.probes import distinct, probe_at
from atomlike.ops.triton import compiler, launches_for
from atomlike.ops.triton.cards import CARDS, PORTABLE
from atomlike.ops.triton.compiler import Binary, Source
from atomlike.ops.triton.launch import Launch
from tests.models.real_configs import DEEPSEEK_V3, KIMI_K3
from tests.mono.gpu.steps import PUBLISHED
from tests.support import op_cases, processes
from tests.support.targets import in_process_for
from tests.support.tiers import EXHAUSTIVE

MATRIX_KERNELS = {"linear", "attend", "expert_product", "delta_prepare", "delta_scan"}


def recorded(config_json, arch, *ops, **settings):
    every = meta_model(config_json, make_config(model="sketch", **settings), arch).calls()
    return [call for call in every if not ops or isinstance(call, ops)]


def test_a_rank_with_a_share_of_the_experts_still_knows_how_many_there_are():
    """AITER's fused MoE is chosen by the rows that each expert gets, which depends on that number."""
    call, *_ = recorded(
        DEEPSEEK_V3, "gfx950", calls.FusedMoE, tensor_parallel_size=8, enable_expert_parallel=True
    )
    assert (len(call.down.data), call.num_experts) == (32, 256)


def check_compiled(recording, arch, card=None):
    names = set()
    for use, source in sources(recording, arch):
        binary, instinct = source.compile(), arch.startswith("gfx9")
        assert binary.code.startswith(b"\x7fELF") and binary.lds <= (card or CARDS[arch]).lds, (
            use,
            binary.lds,
        )
        assert not (instinct and binary.spills), (use, binary.name, binary.spills)
        if binary.name in MATRIX_KERNELS:
            assert any(("v_mfma" if instinct else "v_wmma") in each for each in binary.matrix), use
        names.add(binary.name)
    return names


def _published_shapes(model, arch):
    names = check_compiled(recorded(PRESETS[model], arch), arch)
    assert {"add_norm", "rope_write", "attend", "merge", "linear", "sample"} <= names
    assert ("expert_product" in names) == (model == "qwen3-30b-a3b")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arch"),
    [
        pytest.param("llama-3-8b", "gfx950", marks=EXHAUSTIVE),
        pytest.param("llama-3-8b", "gfx942", marks=EXHAUSTIVE),
        pytest.param("qwen3-30b-a3b", "gfx950", marks=pytest.mark.compiled),
        ("qwen3-30b-a3b", "gfx942"),
        pytest.param("qwen3-30b-a3b", "gfx1201", marks=EXHAUSTIVE),
    ],
)
def test_published_shapes_compile_without_spills_and_with_matrix_instructions(model, arch):
    in_process_for(arch, _published_shapes, model, arch)


def _fp8_caches(arch):
    recording = recorded(PRESETS["llama-3-8b"], arch, calls.RopeWrite, calls.Attend, kv_cache_dtype="fp8")
    assert ("fnuz" in str(recording[0].k_cache.dtype)) == (arch == "gfx942")
    check_compiled(recording, arch)


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize("arch", CARDS)
def test_fp8_caches_compile(arch):
    in_process_for(arch, _fp8_caches, arch)


def _kimi_k3s_ops():
    own = (
        calls.CausalConv1d,
        calls.GatedDeltaRule,
        calls.Attend,
        calls.Concat,
        calls.SelectExperts,
        calls.FusedMoE,
        calls.Activate,
    )
    recording = recorded(KIMI_K3, "gfx950", tensor_parallel_size=8)
    widest = max(
        (call for call in recording if isinstance(call, calls.AttentionResidual)),
        key=lambda call: len(call.vectors),
    )
    names = check_compiled([widest, *(call for call in recording if isinstance(call, own))], "gfx950")
    assert {"conv", "delta_recurrent", "delta_prepare", "delta_scan", "mix", "concat"} <= names


@pytest.mark.slow
@pytest.mark.compiled
def test_kimi_k3s_ops_compile_for_mi355x():
    in_process_for("gfx950", _kimi_k3s_ops)


def _deepseeks_ops():
    own = calls.RopeWrite, calls.Attend, calls.MergeAttnStates, calls.SelectExperts, calls.HeadLinear
    own += (calls.AttendExpanded,)
    recording = recorded(DEEPSEEK_V3, "gfx950", tensor_parallel_size=8, decode_context_parallel_size=2)
    fp8 = next(call for call in recording if isinstance(call, calls.Linear) and call.weight.scale is not None)
    check_compiled([fp8, *(call for call in recording if isinstance(call, own))], "gfx950")


@pytest.mark.slow
@pytest.mark.compiled
def test_deepseeks_ops_compile_for_mi355x():
    in_process_for("gfx950", _deepseeks_ops)


def _windows_sinks_and_decays():
    examples = [
        op_cases.build(name, "meta", torch.bfloat16) for name in ("attend-decode_window", "delta-decode")
    ]
    check_compiled(examples, "gfx950")


@pytest.mark.slow
@pytest.mark.compiled
def test_windows_sinks_and_a_decay_for_each_head_compile():
    in_process_for("gfx950", _windows_sinks_and_decays)


def _portable_kernels():
    check_compiled(recorded(PRESETS["llama-3-8b"], "gfx1100", calls.Attend), "gfx1100", PORTABLE)


@pytest.mark.slow
def test_a_card_that_is_not_in_the_table_gets_portable_kernels():
    in_process_for("gfx1100", _portable_kernels)


@pytest.mark.parametrize(
    "model",
    [PRESETS["qwen3-30b-a3b"], KIMI_K3, pytest.param(PUBLISHED["deepseek-v4"], marks=EXHAUSTIVE)],
    ids=["qwen3", "kimi_k3", "deepseek_v4"],
)
def test_no_step_needs_a_kernel_that_the_probes_did_not_compile(model):
    recording = distinct(recorded(model, "gfx950", tensor_parallel_size=4))
    warm = {source.key for _, source in sources(recording, "gfx950")}
    steps = [((9, 1),) * count for count in (1, 16, 17, 65)]
    steps += [((9, 3),) * 7, ((5000, 6),), ((0, 513), (70, 1)), ((0, STEP_TOKENS),)]
    for call in recording:
        for shape in steps[:1] if isinstance(call, calls.Sample) else steps:
            for step in launches_for(probe_at(call, shape), CARDS["gfx950"]):
                if isinstance(step, Launch) and small(step):
                    assert Source(step, "gfx950").key in warm, (call.name, step.kernel.__name__, shape[:2])


def small(launch):
    """Whether all activations are under 2 GB. Larger ones get another build, only in a full-size step."""
    arguments = {name: x for name, x in launch.args.items() if hasattr(x, "untyped_storage")}
    return all(
        x.untyped_storage().size() < 2**31 for name, x in arguments.items() if not re.match(r".*cache", name)
    )


def write_small_config(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
    (folder / "config.json").write_text(json.dumps(PRESETS["llama-3-8b"] | sizes | heads))


@pytest.mark.slow
def test_the_command_needs_only_a_config(tmp_path):
    write_small_config(tmp_path)
    # These are the next test's kernels too, so it finds them in Triton's cache.
    flags = "--model", tmp_path, "--kv-cache-dtype", "fp8", "--out", tmp_path / "out"
    done = processes.run("kernels", "compile", "--arch", "gfx950", *flags)
    assert done.returncode == 0, done.stderr
    rows = {words[0]: words for words in map(str.split, done.stdout.splitlines()) if words}
    files = {path.stem: path.read_bytes() for path in (tmp_path / "out").glob("*.hsaco")}
    assert {"mono", "attend", "attend-2", "linear", "add_norm", "sample"} <= files.keys() <= rows.keys()
    assert all(code.startswith(b"\x7fELF") and b"gfx950" in code for code in files.values())
    assert int(rows["linear"][1]) > 0 and rows["linear"][-1].startswith("v_mfma")
    assert f"{len(files)} kernels for gfx950, 0 with spills" in done.stdout


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_command_compiles_fp8_for_two_amd_targets(tmp_path):
    write_small_config(tmp_path)
    flags = "--model", tmp_path, "--kv-cache-dtype", "fp8", "--out", tmp_path
    done = processes.run("kernels", "compile", "--arch", "gfx950", "gfx942", *flags, timeout=550)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"\d+ kernels for (\w+)", done.stdout) == ["gfx950", "gfx942"]
    for arch in ("gfx950", "gfx942"):
        assert arch.encode() in (tmp_path / arch / "rope_write.hsaco").read_bytes()


def fp8_source(arch):
    fp8 = torch.float8_e4m3fnuz if arch == "gfx942" else op_cases.FP8
    [launch] = launches_for(op_cases.build("rope_write-fp8", "meta", torch.bfloat16, fp8=fp8), CARDS[arch])
    return Source(launch, arch)


def _last_of(targets, cache):
    """Compiles for each target, and returns the last one's assembly, or None if one is refused."""
    os.environ["TRITON_CACHE_DIR"] = cache
    try:
        return [fp8_source(arch).compile() for arch in targets][-1].assembly
    except ConfigError:
        return None


@pytest.mark.slow
@pytest.mark.compiled
@pytest.mark.parametrize(
    "targets", [("gfx950", "gfx942"), pytest.param(("gfx942", "gfx950"), marks=EXHAUSTIVE)], ids="-".join
)
def test_a_second_amd_target_is_refused_or_compiled_as_if_it_were_the_first(targets, tmp_path):
    def afresh(some, cache):
        """Uses an empty cache, because an entry from another checkout names that checkout's files."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(_last_of, some, str(tmp_path / cache)).result()

    second = afresh(targets, "both")
    if triton.__version__.startswith(("3.5.", "3.6.")):
        assert second is None
    else:
        assert second and second == afresh(targets[1:], "alone")


@pytest.mark.parametrize(
    ("version", "refused"), [("3.6.0+rocm7.2.4", True), ("3.7.1", False), ("3.10.0", False)]
)
def test_only_a_faulty_triton_keeps_to_its_first_amd_target(monkeypatch, version, refused):
    first, second = fp8_source("gfx950"), fp8_source("gfx942")
    [launch] = launches_for(op_cases.build("add", "meta"), PORTABLE)
    nvidia = Source(launch, "sm_90")
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(triton, "compile", compiles := mock.Mock())
    monkeypatch.setattr(compiler, "read_binary", mock.Mock())
    monkeypatch.setattr(compiler, "_amd_target", None)
    for source in (nvidia, first, nvidia, first):
        source.compile()
    if refused:
        with pytest.raises(ConfigError, match=r"compiled for gfx950.*one process for each"):
            second.compile()
    else:
        second.compile()
    assert compiles.call_count == 5 - refused


@pytest.mark.parametrize(("arch", "limit"), [("sm_90", 232448), ("sm_89", 101376), ("gfx942", 65536)])
def test_a_kernel_that_needs_more_shared_memory_than_there_is_is_flagged(arch, limit, tmp_path, capsys):
    write_small_config(tmp_path)
    fitting, large = (
        CompiledKernel("a test", Binary(name, name.encode(), 8, 0, lds, 1, {}))
        for name, lds in (("fitting", limit), ("large", limit + 1))
    )
    for found, status in (([fitting], 0), ([large, fitting], 1)):
        with mock.patch("atomlike.doctor.compile_kernels.compile_all", return_value=found):
            assert main(["kernels", "compile", "--arch", arch, "--model", str(tmp_path)]) == status
    [complaint] = capsys.readouterr().err.splitlines()
    assert f"large (a test) needs {limit + 1} bytes" in complaint and f"{arch} has {limit}" in complaint


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--arch", "mi355x"], "'mi355x' is not an AMD GPU target"),
        (["--arch", "sm_70"], "one of NVIDIA's sm_80"),
        (["--arch", "gfx950", "--model", "/no/such/folder"], "is not a folder"),
        (["--arch", "gfx950", "-tp", "5"], "-tp"),
        (["--arch", "gfx950", "--out", __file__], "cannot make the folder"),
    ],
)
def test_bad_input_is_named(words, message, capsys):
    assert main(["kernels", "compile", *words]) == 1
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out, "something was compiled first"


@pytest.mark.slow
def test_a_target_that_the_compiler_does_not_know_is_named():
    done = processes.run("kernels", "compile", "--arch", "gfx999")
    assert done.returncode == 1 and "gfx999" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_each_targets_process_names_its_own_failure():
    done = processes.run("kernels", "compile", "--arch", "gfx950", "sm_90", "-tp", "5")
    assert done.returncode == 1 and done.stderr.count("-tp") == 2 and "Traceback" not in done.stderr
