"""Weight updates and sleep in one rank. The oracle is a fresh model runner on the new weights."""

import json
import shutil
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from atomlike.distributed.parallel_state import ParallelState
from atomlike.frontend.staged_tensors import stage_tensors
from atomlike.models.loader.update import WeightWriter, _Overwriter
from atomlike.ops.cpu.memory import reserve
from atomlike.protocol.worker_control import LoadCheckpoint, Sleep, WakeUp
from atomlike.worker.control import RankControl
from atomlike.worker.cpu_model_runner import CpuModelRunner
from atomlike.worker.releasable import ReleasableMemory
from tests.support.checkpoints import FAMILIES, oracle_model, tiny
from tests.support.tiers import EXHAUSTIVE
from tests.worker.gpu.script import agree, run_steps, settings

WAKE = WakeUp(weights=True, kv_cache=True)


class Rank:
    def __init__(self, folder, **changes):
        config = settings("llama", **{"model": folder, "dtype": "auto"} | changes)
        self.runner = CpuModelRunner(config, ParallelState(config))
        self.run = RankControl(self.runner).run

    def outputs(self):
        outputs = run_steps(self.runner, 1)
        assert any(output.mono for output in outputs)
        return outputs

    def load(self, folder):
        return self.run(LoadCheckpoint(str(folder), None))


def weights(folder):
    return load_file(folder / "model.safetensors")


def saved(folder, like, tensors, **config_changes):
    shutil.copytree(like, folder, dirs_exist_ok=True)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((like / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return folder


@pytest.mark.parametrize(
    ("family", "changes"), [*((family, {}) for family in FAMILIES), ("mixtral", {"quantization": "int8"})]
)
def test_an_update_gives_a_fresh_runners_bits(family, changes):
    rank, fresh = Rank(tiny(family), **changes), Rank(tiny(family, seed=1), **changes)
    old = rank.outputs()  # This also records the programs, which must then see the new weights.
    state = rank.load(tiny(family, seed=1))
    assert (state.error, state.fingerprint) == (None, fresh.runner.info.fingerprint)
    assert rank.outputs() == fresh.outputs() != old


def test_an_update_keeps_the_kv_scales_so_it_does_not_pair_with_a_server_that_has_the_new_ones(tmp_path):
    def with_scale(scale):
        scales = {"model.layers.0.self_attn.kv_scale": torch.tensor(scale)}
        return saved(tmp_path / str(scale), tiny("llama"), weights(tiny("llama")) | scales)

    old, new = with_scale(0.01), with_scale(90.0)
    rank, fresh = Rank(old, kv_cache_dtype="fp8"), Rank(new, kv_cache_dtype="fp8")
    before, state = rank.outputs(), rank.load(new)
    assert state.error is None and state.fingerprint != fresh.runner.info.fingerprint
    assert rank.outputs() == before != fresh.outputs()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "kimi_k3"])
@pytest.mark.parametrize("load_dummy", [False, True])
def test_tensors_may_come_in_buckets_that_cut_through_fused_weights(tmp_path, family, load_dummy):
    rank, new = Rank(tiny(family), load_dummy=load_dummy), sorted(weights(tiny(family, seed=1)).items())
    for start in range(0, len(new), 7):
        state = rank.run(stage_tensors(new[start : start + 7], tmp_path / str(start)))
        assert state.error is None
    assert rank.outputs() == Rank(tiny(family, seed=1)).outputs()
    assert str(tiny(family) / "model.safetensors") not in state.files


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "granitemoe",
        "mixtral",
        "gpt_oss",
        "qwen3_5_moe",
        "kimi_linear",
        "deepseek_v4",
        "mimo_v2_flash",
        "minimax_m3_vl",
        *(
            pytest.param(each, marks=EXHAUSTIVE)
            for each in ("minimax_m2", "llama4_text", "phi3", "glm_moe_dsa")
        ),
    ],
)
@pytest.mark.parametrize(("bucket", "load_dummy"), [(1000, False), (1, False), (5, True)])
def test_the_state_dict_of_transformers_is_taken_as_it_is(tmp_path, family, bucket, load_dummy):
    rank = Rank(tiny(family), load_dummy=load_dummy)
    new = list(oracle_model(tiny(family, seed=1)).state_dict().items())
    for start in range(0, len(new), bucket):
        assert rank.run(stage_tensors(new[start : start + bucket], tmp_path / str(start))).error is None
    assert rank.outputs() == Rank(tiny(family, seed=1)).outputs()


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.k_proj.weight", "lm_head.weight"])
def test_one_tensor_changes_and_the_others_stay(tmp_path, name):
    rank, tensors = Rank(tiny("llama")), weights(tiny("llama"))
    stored = name if name in tensors else "model.embed_tokens.weight"  # The head is tied to it.
    tensors[stored] = weights(tiny("llama", seed=1))[stored]
    before = rank.runner.info.fingerprint
    # This is how a trainer may have it: in float32, not contiguous, and under a wrapper's name.
    given = {f"_orig_mod.{name}": torch.nn.Parameter(tensors[stored].float().T.contiguous().T)}
    assert rank.run(stage_tensors(given, tmp_path / "staged")).fingerprint != before
    assert rank.outputs() == Rank(saved(tmp_path / "new", tiny("llama"), tensors)).outputs()


def test_a_refused_update_names_its_cause_and_writes_nothing(tmp_path):
    rank, like = Rank(tiny("llama")), tiny("llama", seed=1)
    old, new, last = rank.outputs(), weights(like), "model.layers.1.mlp.down_proj.weight"
    truncated = saved(tmp_path / "cut", like, new) / "model.safetensors"
    truncated.write_bytes(truncated.read_bytes()[:-9])
    as_fp8 = {last: new[last].to(torch.float8_e4m3fn), f"{last}_scale": torch.ones(1)}
    own_head = {"lm_head.weight": -new["model.embed_tokens.weight"]}
    without_last = {name: tensor for name, tensor in new.items() if name != last}
    folders = {
        f"tensor {last} is missing": saved(tmp_path / "a", like, without_last),
        f"tensor {last} has shape": saved(tmp_path / "b", like, new | {last: new[last][1:]}),
        "format of model.layers.1 differs": saved(tmp_path / "c", like, new | as_fp8),
        "format of the embedding and head": saved(tmp_path / "d", like, new | own_head),
        "rms_norm_eps is 0.5": saved(tmp_path / "e", like, new, rms_norm_eps=0.5),
        "it has 3 layers": saved(tmp_path / "f", like, new, num_hidden_layers=3),
        "is truncated": truncated.parent,
    }
    tensors = {
        "no tensor named 'model.layers.1.mlp.typo'": {last: new[last], "model.layers.1.mlp.typo": new[last]},
        "no tensor named 'model.layers.7": {last.replace("1", "7"): new[last]},
        "no tensor named 'model.layers.2": new | {last.replace("1", "2"): new[last]},  # a deeper model
        f"tensor {last} is I64": {last: new[last].long()},
    }
    with mock.patch.object(_Overwriter, "place", side_effect=AssertionError):
        for cause, folder in folders.items():
            assert cause in rank.load(folder).error
        for cause, given in tensors.items():
            assert cause in rank.run(stage_tensors(given, tmp_path / "staged")).error
    assert rank.outputs() == old


def failing_halfway(times):
    """The next `times` writes of weights stop after their first part."""
    write, left = WeightWriter.write, [times]

    def fail(self, files, parts):
        left[0] -= 1
        write(self, files, sorted(parts)[:1] if left[0] >= 0 else parts)
        if left[0] >= 0:
            raise OSError("the disk has failed")

    return mock.patch.object(WeightWriter, "write", fail)


def test_an_update_that_fails_halfway_is_undone():
    rank = Rank(tiny("llama"))
    old = rank.outputs()
    with failing_halfway(times=1):
        state = rank.load(tiny("llama", seed=1))
    assert (state.error, state.lost_weights) == ("the disk has failed", None)
    assert rank.outputs() == old


def test_if_it_cannot_be_undone_the_weights_are_lost_until_the_next_update(tmp_path):
    rank = Rank(shutil.copytree(tiny("llama"), tmp_path / "first"))
    shutil.rmtree(tmp_path / "first")
    with failing_halfway(times=1):
        assert "has been changed or removed" in rank.load(tiny("llama", seed=1)).lost_weights
    assert rank.load(tiny("llama", seed=1)).lost_weights is None
    assert rank.outputs() == Rank(tiny("llama", seed=1)).outputs()


@pytest.mark.parametrize("keep_weights", [True, False])
def test_sleep_changes_no_bit(keep_weights):
    rank = Rank(tiny("qwen3_next"))
    old = rank.outputs()
    assert rank.run(Sleep(keep_weights)).is_asleep
    assert not rank.runner.pools.memory[0].flatten()[:4096].any()
    assert rank.run(WakeUp(weights=True, kv_cache=False)).is_asleep
    assert not rank.run(WakeUp(weights=False, kv_cache=True)).is_asleep
    agree(rank.outputs(), old)


def test_discarded_weights_are_not_read_from_a_file_that_has_changed(tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    rank = Rank(folder)
    rank.run(Sleep(keep_weights=False))
    saved(folder, tiny("llama"), weights(tiny("llama", seed=1)))
    assert "has been changed" in rank.run(WAKE).lost_weights
    assert rank.load(folder).lost_weights is None
    assert rank.outputs() == Rank(tiny("llama", seed=1)).outputs()


@pytest.mark.parametrize("may_move", [False, True])
def test_released_memory_leaves_the_process(may_move):
    size = 256 << 20
    tensor = (torch.empty(size, dtype=torch.uint8) if may_move else reserve(size)).fill_(1)
    memory, before = ReleasableMemory([tensor[:100], tensor], may_move), psutil.Process().memory_info().rss
    memory.release(keep_values=False)
    assert before - psutil.Process().memory_info().rss > 0.9 * size
    memory.restore()
    assert not tensor[::4096].any()
