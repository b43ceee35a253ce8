"""Compares `plan`'s working space with the bytes that the largest step really holds, at Kimi-K3's shapes."""

import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from atomlike.deploy.fit import GB, RoleFit
from atomlike.deploy.recipe import load_recipe
from atomlike.distributed import pipeline, process_groups
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.load import load_decoder
from atomlike.models.shard import Shard
from atomlike.ops.backend import Backend, choose
from atomlike.ops.batch import ForwardBatch
from atomlike.ops.ops import Ops
from atomlike.ops.probes import make_attention_metadata, make_recurrent_metadata
from atomlike.ops.reference import REFERENCE
from atomlike.protocol.cache_spec import CacheGroup
from atomlike.worker.kv_pools import KVPools
from atomlike.worker.sizing import GPU_STEP_TOKENS
from tests.deploy.recipes import AGENTIC, ROOT

META = torch.device("meta")
RUNTIME = 2 * GB  # the part of the working space that is the driver's and RCCL's, and holds no tensors


class LiveBytes(TorchDispatchMode):
    """Follows every storage that an operation creates, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def peak_bytes(fit, stage, shape):
    """Runs a full step on the meta device. The peak includes communication buffers and Triton's scratch."""
    triton = pytest.importorskip("atomlike.ops.triton")
    from atomlike.ops.triton.cards import CARDS

    config, num_tokens, parallel = (
        fit.config,
        GPU_STEP_TOKENS,
        object.__new__(process_groups.DistributedParallelState),
    )
    parallel.rank, parallel._tp, parallel._pipeline = stage, 1, None
    parallel.is_last_stage = stage == config.pipeline_parallel_size - 1
    packings = [pipeline.Packing([], 0)] * len(fit.ranks)
    parallel.device, parallel.share = META, lambda *_: packings
    planned = Backend(
        "planned",
        dict.fromkeys(triton.TRITON.kernels, lambda call: triton.launches_for(call, CARDS["gfx950"])),
        triton.TRITON.accepts,
    )
    ops = Ops(META, torch.bfloat16, choose(planned, REFERENCE))
    tp, dcp = (
        process_groups.TorchGroup(size) if size > 1 else None
        for size in (config.tensor_parallel_size, config.decode_context_parallel_size)
    )
    shard = Shard(tp, stage, config.pipeline_parallel_size, dcp)
    decoder = load_decoder(Checkpoint(spec=fit.spec, dtype="bfloat16"), config, ops, shard)
    if not parallel.is_last_stage:
        following = replace(decoder, embed_tokens=None, layer_range=fit.ranks[stage + 1].footprint.layers)
        packings[stage + 1] = pipeline.Packing.of(following.empty_inputs(ops, num_tokens))
    parts = decoder.cache_parts(config.block_size, fit.kv_dtype)
    (attention, blocks), (recurrent, _) = (
        make_attention_metadata(shape, config.block_size, META),
        make_recurrent_metadata(shape, META),
    )
    kinds = sorted({part.kind for part in parts})
    groups = [CacheGroup(kind=kind, blocks=blocks, block_tokens=config.block_size) for kind in kinds]
    caches, tokens = KVPools(groups, parts, META).caches, ops.empty(num_tokens, dtype=torch.int32)
    batch = ForwardBatch(
        tokens, tokens, dict.fromkeys(kinds, attention), recurrent, tokens[: config.max_num_seqs]
    )
    with LiveBytes() as memory:
        intermediate_tensors = decoder.empty_inputs(ops, num_tokens)
        parallel.reserve_send_buffers(intermediate_tensors)
        for _ in range(1 if parallel.is_last_stage else 4):
            if stage:
                parallel.receive_intermediate_tensors(intermediate_tensors)
            outputs = decoder.forward(ops, batch, caches, intermediate_tensors)
            decoder.logits(ops, *outputs) if parallel.is_last_stage else parallel.send_intermediate_tensors(
                outputs
            )
            del outputs
    return memory.peak


class Unconnected:
    """Stands in for torch.distributed, with a group's size as the group. It keeps no tensor alive."""

    get_rank, get_world_size = staticmethod(lambda _: 0), staticmethod(lambda size: size)

    def __getattr__(self, name):
        return lambda *args, **kwargs: mock.Mock()


@pytest.fixture(autouse=True)
def unconnected(monkeypatch):
    for module in "process_groups", "pipeline":
        monkeypatch.setattr(f"atomlike.distributed.{module}.dist", Unconnected())
    monkeypatch.setattr(process_groups, "_all_gather_into_tensor", Unconnected().all_gather)


@pytest.mark.slow
def test_an_indexers_scores_of_a_million_tokens_are_planned():
    fit = RoleFit(load_recipe(ROOT / "recipes/mi355x/glm-5-fp8-tp4.yaml"), "unified")
    fit.spec = replace(fit.spec, layers=fit.spec.layers[:2])
    shapes = ((0, 64),) * (GPU_STEP_TOKENS // 64), ((2**20 - GPU_STEP_TOKENS, GPU_STEP_TOKENS),)
    short, long = (peak_bytes(fit, 0, shape) for shape in shapes)
    # A launched step is one of the three users of such memory, beside the graphs and mono.
    assert 0 < long - short < fit.extra_working_bytes(fit.ranks[0]) / 2


@pytest.mark.parametrize(("role", "stage"), [("decode", 0), ("prefill", 0), ("prefill", 6), ("prefill", 7)])
def test_the_largest_step_stays_within_the_planned_working_space(role, stage):
    fit = RoleFit(load_recipe(AGENTIC), role)
    planned = fit.working_bytes + fit.extra_working_bytes(fit.ranks[stage]) - RUNTIME
    # MLA stays absorbed for short sequences, and is expanded a chunk at a time for a long one.
    shapes = ((0, 64),) * (GPU_STEP_TOKENS // 64), ((40_000, GPU_STEP_TOKENS),)
    peak = max(peak_bytes(fit, stage, shape) for shape in shapes)
    assert planned / 2 < peak <= planned
