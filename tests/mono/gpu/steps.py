"""Recorded decode steps: of published models' shapes on the meta device, and of tiny checkpoints."""

from dataclasses import dataclass, fields, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
import yaml

from atomlike.config import make_config
from atomlike.models.loader.checkpoint import Checkpoint
from atomlike.models.loader.load import load_decoder
from atomlike.models.registry import read_spec, text_config
from atomlike.models.shard import Shard
from atomlike.mono.gpu.lower import REUSE_DELAY, takes
from atomlike.ops.batch import ReplayMetadata
from atomlike.ops.ops import Ops
from atomlike.ops.probes import CACHES
from atomlike.ops.record import record
from atomlike.protocol.cache_spec import CacheGroup
from atomlike.protocol.plan import BlockTableUpdate, Plan
from atomlike.worker.input_batch import InputBatch
from atomlike.worker.kv_pools import KVPools
from atomlike.worker.sizing import RankMemory, block_bytes, size_pools
from tests.models import harness
from tests.models.real_configs import KIMI_K3
from tests.support.checkpoints import tiny

BLOCK = 16


def _config_in(recipe):
    path = Path(__file__).parents[3] / "recipes" / "mi355x" / f"{recipe}.yaml"
    return yaml.safe_load(path.read_text())["model"]["config"]


PUBLISHED = {
    "llama-3-8b": {
        "architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "hidden_size": 4096,
        "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 8192,
    },
    "qwen3-30b-a3b": {
        "architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936, "hidden_size": 2048,
        "intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": True, "max_position_embeddings": 40960,
    },
    "kimi-k3": KIMI_K3,
    "deepseek-r1": _config_in("deepseek-r1-fp8-tp8"),
    "qwen3-235b": _config_in("qwen3-235b-ep8"),
    "deepseek-v4": _config_in("deepseek-v4-pro-tp8"),
    "glm-5": _config_in("glm-5-fp8-tp4"),
    "minimax-m3": _config_in("minimax-m3-tp4"),
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class MetaGroup:
    """Ranks on the meta device, which all get the same peer memory."""

    rank: int
    size: int
    memory: list

    @classmethod
    def of(cls, size):
        memory = []
        return [cls(rank, size, memory) for rank in range(size)]

    @property
    def peers(self):
        return self

    def allocate(self, nbytes, cached=False):
        if not self.memory:
            self.memory.extend(
                torch.empty(nbytes, dtype=torch.uint8, device="meta") for _ in range(self.size)
            )
        return self.memory


def _decode_step(decoder, ops, rows, kv_dtype, context, blocks, dcp_group=None):
    """The step as a function of `Ops`, with its inputs and its pools."""
    parts = decoder.cache_parts(BLOCK, kv_dtype)
    groups = [CacheGroup(kind=k, blocks=blocks, block_tokens=BLOCK) for k in sorted({p.kind for p in parts})]
    if ops.device.type == "meta":  # nothing runs, so the groups can share their blocks, as in a server
        memory = RankMemory(1 << 40, 1 << 40, block_bytes(parts))
        config = make_config(model="shapes", block_size=BLOCK, max_num_seqs=1, num_kv_blocks=blocks)
        groups = size_pools(config, [memory], BLOCK, rows, 1).groups
    pools = KVPools(groups, parts, ops.device)
    inputs = InputBatch(
        groups,
        max_num_seqs=rows,
        max_num_tokens=rows,
        max_model_len=context,
        dcp_group=dcp_group,
        device=ops.device,
        to_device=lambda array: torch.from_numpy(array).to(ops.device),
    )
    batch = inputs.padded_batch(rows, rows)
    return lambda ops: [decoder.logits(ops, *decoder.forward(ops, batch, pools.caches))], inputs, pools


def published(name, rows, layers=None, tp=1, kv_dtype="bfloat16", shard=None):
    """The calls of a decode step, on the meta device. Without a `shard`, they are the first rank's."""
    spec = read_spec(text_config(PUBLISHED[name], {}))
    spec = replace(spec, layers=spec.layers[:layers])
    ops = Ops(torch.device("meta"), torch.bfloat16, {})
    shard = shard or Shard(MetaGroup.of(tp)[0])
    decoder = load_decoder(Checkpoint(spec=spec, dtype="bfloat16"), make_config(model=name), ops, shard)
    step, _, _ = _decode_step(decoder, ops, rows, kv_dtype, spec.max_position_embeddings, 4, shard.dcp_group)
    return record(ops, step, reuse_delay=REUSE_DELAY).calls


def replaying(call, rings=256, ring_len=24):
    """A call of a published step as it is under ReplaySSM."""
    if call.name not in ("conv", "delta"):
        return call
    recorded = (call.x,) if call.name == "conv" else (call.k, call.v, call.decay, call.beta)
    records = call.out.new_empty(rings, ring_len, sum(x[0].numel() for x in recorded))
    replay = ReplayMetadata(*(torch.empty_like(call.metadata.state_reads) for _ in fields(ReplayMetadata)))
    return replace(call, metadata=replace(call.metadata, replay=replay), records=records)


def segments(calls):
    return [list(segment) for resident, segment in groupby(calls, takes) if resident]


def poison(calls):
    """Fill the activations with NaN, so that a read which comes too early cannot find a right value there."""
    for call in calls:
        for field in set(call.writes) - set(CACHES):
            if (tensor := getattr(call, field)) is not None and tensor.is_floating_point():
                tensor.fill_(torch.nan)


class TinyStep:
    """A step of seven rows in a bucket of eight, some of them drafts, over caches of random values."""

    rows, bucket = 7, 8

    def __init__(self, family, device="cpu", dtype=torch.float32, shard=None, reuse_delay=REUSE_DELAY):
        self.ops = replace(harness.make_ops(), device=torch.device(device), dtype=dtype)
        decoder = harness.load(tiny(family), shard, self.ops)
        starts, counts, max_blocks = [150, 0, 37, 15], [1, 1, 3, 2], 10
        sizes = self.bucket, str(dtype).removeprefix("torch."), max_blocks * BLOCK, 4 * max_blocks
        self.forward, inputs, self.pools = _decode_step(decoder, self.ops, *sizes, shard and shard.dcp_group)
        recording = record(self.ops, self.forward, reuse_delay=reuse_delay)
        self.calls, [self.logits] = recording.calls, recording.outputs
        plan = Plan(
            req_pool_indices=[3, 0, 2, 1], start_positions=starts, query_lens=counts, num_samples=counts,
            token_ids=np.array(harness.TOKENS[: self.rows], np.int32).tobytes(),
            block_table_updates=[
                BlockTableUpdate(group, req_pool_idx, 0, list(range(req_pool_idx, 4 * max_blocks, 4)))
                for group in range(len(self.pools.memory)) for req_pool_idx in range(4)
            ],
            state_reads=[0, -1, 1, 2], state_writes=[(row, 3 + row) for row in range(self.rows)],
        )  # fmt: skip
        inputs.write_tables(plan)
        inputs.fill(plan, self.bucket)

    def reset(self):
        generator = torch.Generator().manual_seed(0)
        for cache in self.pools.caches.values():
            cache.copy_(0.3 * torch.randn(cache.shape, generator=generator))

    def snapshot(self):
        return [cache.clone() for cache in self.pools.caches.values()]

    def outcome(self, run):
        """The logits and the caches after `run()`, from the same start each time."""
        self.reset()
        self.logits.fill_(torch.nan)
        run()
        return [self.logits[: self.rows].clone(), *self.snapshot()]

    def expected(self):
        return self.outcome(lambda: [self.ops.run(call) for call in self.calls])
