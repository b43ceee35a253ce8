"""The digest that names saved KV: any weight changes it, and so does other arithmetic."""

from functools import partial

import pytest
import torch

from atomlike.config import make_config
from atomlike.distributed.parallel_state import ParallelState
from atomlike.frontend.staged_tensors import stage_tensors
from atomlike.models.loader.load import is_skipped
from atomlike.ops.cpu import supported_isas
from atomlike.ops.cpu.layout import Packed12Weight
from atomlike.ops.select import make_ops
from atomlike.ops.weights import Weight
from atomlike.protocol.worker_control import LoadCheckpoint, Sleep
from atomlike.worker import weights_digest
from atomlike.worker.control import RankControl
from atomlike.worker.cpu_model_runner import CpuModelRunner
from atomlike.worker.model import LoadedModel
from atomlike.worker.weights_digest import digest_of, reduce_rows, row_keys
from tests.support.checkpoints import FAMILIES, tiny
from tests.support.drafters.formats import tiny_drafter
from tests.support.ranks import on_ranks
from tests.support.tiers import EXHAUSTIVE, tiered
from tests.worker.gpu.script import settings
from tests.worker.test_control import WAKE, Rank, saved, weights

OFFLOAD = {"kv_offload_config": {"host_gib": 0.01}}
EMBEDDING = "model.embed_tokens.weight"


def digest(folder, **changes):
    config = make_config(model=folder, device="cpu", threads=1, **OFFLOAD | changes)
    return LoadedModel(config, ParallelState(config)).digest.value


def tuned(tensor):
    """A copy whose last value is another."""
    copy = tensor.clone()
    copy.view(-1)[-1] = (copy.view(-1)[-1] + 1) % 3
    return copy


def with_tuned(folder, like, name):
    tensors = weights(like)
    return saved(folder, like, tensors | {name: tuned(tensors[name])})


def test_only_a_server_that_offloads_has_a_digest():
    rank = Rank(tiny("llama"))
    assert rank.runner.info.weights_digest == rank.load(tiny("llama", seed=1)).weights_digest == ""


def test_a_fine_tune_that_the_fingerprint_misses_changes_the_digest(tmp_path):
    folders = tiny("llama"), with_tuned(tmp_path, tiny("llama"), EMBEDDING)
    base, fine_tune = (Rank(folder, **OFFLOAD).runner.info for folder in folders)
    assert base.fingerprint == fine_tune.fingerprint
    assert base.weights_digest != fine_tune.weights_digest


@pytest.mark.parametrize("family", tiered(FAMILIES, {"qwen2"}))
def test_an_update_of_one_value_of_any_tensor_changes_the_digest(family, tmp_path):
    rank = Rank(tiny(family), **OFFLOAD)
    seen, missed = {rank.runner.info.weights_digest}, []
    for name, tensor in weights(tiny(family)).items():
        if not is_skipped(name.removeprefix("language_model.")):
            state = rank.run(stage_tensors({name: tuned(tensor)}, tmp_path / name))
            assert state.error is None
            missed += [name] * (state.weights_digest in seen)
            seen.add(state.weights_digest)
    assert missed == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("kimi_k3", {}),
        ("mixtral", {"quantization": "int8"}),
        pytest.param("llama", {"quantization": "int4"}, marks=EXHAUSTIVE),
        *(pytest.param(family, {}, marks=EXHAUSTIVE) for family in FAMILIES if family != "kimi_k3"),
    ],
)
def test_the_digest_follows_the_weights_through_updates_and_sleep(family, changes):
    rank, other = Rank(tiny(family), **OFFLOAD, **changes), digest(tiny(family, seed=1), **changes)
    first = rank.runner.info.weights_digest
    assert rank.load(tiny(family, seed=1)).weights_digest == other != first
    rank.run(Sleep(keep_weights=False))
    assert rank.run(WAKE).weights_digest == other
    assert (
        rank.load(tiny("gpt_oss" if family == "llama" else "llama")).weights_digest == other
    )  # This update is refused.
    assert rank.load(tiny(family)).weights_digest == first


def test_each_build_of_the_cpu_kernels_has_its_own_digest(monkeypatch):
    digests = set()
    for isa in supported_isas():
        monkeypatch.setenv("ATOMLIKE_CPU_ISA", isa)
        digests.add(digest(tiny("llama"), dtype="float32"))  # Every build lays these weights out alike.
    assert len(digests) == len(supported_isas())


def test_the_rounding_of_activations_counts(monkeypatch):
    monkeypatch.setenv("ATOMLIKE_BACKEND", "reference")
    digests = set()
    for rounding in ("0", "1", "mxfp4"):
        monkeypatch.setenv("ATOMLIKE_ROUND_ACTIVATIONS", rounding)
        digests.add(digest(tiny("llama"), quantization="mxfp4"))
    assert len(digests) == 3


def test_a_drafters_weights_count(tmp_path):
    drafter = tiny_drafter("eagle3", tiny("llama"))
    drafters = drafter, drafter, with_tuned(tmp_path, drafter, "fc.weight")
    first, again, other = (digest(tiny("llama"), method="eagle3", draft_model=each) for each in drafters)
    assert first == again != other


def test_the_order_in_which_threads_number_escapes_does_not_count():
    generator = torch.Generator().manual_seed(0)
    values = (torch.randn(64, 256, generator=generator) ** 5).bfloat16()
    packed = make_ops(torch.device("cpu"), torch.bfloat16, 1, "auto").pack(Weight.plain(values))
    if not isinstance(packed, Packed12Weight):
        pytest.skip("this build of the kernels does not pack bfloat16")
    before, count = digest_of([packed]), int(packed.num_escapes)
    blocks, escapes = packed.data.view(-1, 96).view(torch.int32), packed.escapes.view(-1, 64)
    escaped = blocks[:, 0] == -1
    blocks[escaped, 1] = count - 1 - blocks[escaped, 1]
    escapes[:count], escapes[count:] = escapes[:count].flip(0), 7
    assert count > 1 and torch.equal(packed.dense(), values.float())
    assert digest_of([packed]) == before
    escapes[0, 0] ^= 1
    assert digest_of([packed]) != before


def test_a_devices_reduction_sees_flipped_bits_and_moved_words_in_any_row(monkeypatch):
    monkeypatch.setattr(weights_digest, "_ROWS_AT_ONCE", 2)
    keys = row_keys()
    row = 4 * len(keys)
    memory = torch.randint(256, (4 * row + 8,), generator=torch.Generator().manual_seed(0)).byte()
    data = memory[1:]  # It is not aligned, and ends inside a word.
    changed = [data.clone() for _ in range(5)]
    changed[0][-1] ^= 1
    changed[1][[3, 7]] ^= 128  # two signs, which would cancel in a sum of 32 bits
    changed[2][:8] = data[:8].roll(4)
    changed[3][: 2 * row] = data[: 2 * row].roll(row)
    changed[4][3 * row] ^= 1
    sums = [tuple(reduce_rows(each, keys).tolist()) for each in (data, data.clone(), *changed)]
    assert sums[0] == sums[1] and len(set(sums)) == 1 + len(changed)
    words = data[:row].clone().view(torch.int32).tolist()
    assert sums[0][0] % 2**64 == sum(map(int.__mul__, words, keys.tolist())) % 2**64


def _digests_on_a_rank(folders, parallel):
    runner = CpuModelRunner(settings("llama", pipeline_parallel_size=2, **OFFLOAD), parallel)
    first, run = runner.info.weights_digest, RankControl(runner).run
    return first, *(run(LoadCheckpoint(str(folder), None)).weights_digest for folder in folders)


@pytest.mark.slow
def test_a_weight_that_only_the_last_rank_holds_changes_every_ranks_digest(tmp_path):
    folders = with_tuned(tmp_path / "tuned", tiny("llama"), "model.norm.weight"), tiny("llama")
    by_rank = on_ranks(partial(_digests_on_a_rank, folders), tmp_path, pipeline_parallel_size=2)
    first, changed, restored = by_rank[0]
    assert by_rank[0] == by_rank[1] and first == restored != changed
