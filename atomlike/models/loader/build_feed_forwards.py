"""Builds one rank's share of an MLP or of a mixture of experts. A `prefix` is a checkpoint's module name."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from atomlike.layers.feed_forward import MLP, LatentProjections, MoE
from atomlike.layers.linear import LinearLayer
from atomlike.models.loader.stored_matrix import Projection
from atomlike.models.loader.weight_reader import WeightReader
from atomlike.models.spec import MLPSpec, MoESpec
from atomlike.ops.calls import Activation, Routing
from atomlike.ops.weights import ExpertRole

OpenExpert = Callable[[int], Projection]  # opens one projection of the expert that has this id


def build_feed_forward(reader: WeightReader, spec: MLPSpec | MoESpec, layer_prefix: str) -> MLP | MoE:
    return _mlp(reader, spec, layer_prefix) if isinstance(spec, MLPSpec) else _moe(reader, spec, layer_prefix)


def _mlp(reader: WeightReader, spec: MLPSpec, layer_prefix: str) -> MLP:
    hidden_size, size, prefix = reader.hidden_size, spec.intermediate_size, f"{layer_prefix}.{spec.name}"
    *gate_up_modules, down_module = (f"{prefix}.{name}" for name in spec.projections)
    down = reader.open(down_module, hidden_size, size, spec.bias)
    local = reader.local_inputs(down)
    halves = reader.open_parts(gate_up_modules, (size, size), hidden_size, spec.bias)
    gate_up = [half.outputs(local) for half in halves]
    if spec.output_gate_name:
        gate_up.append(
            reader.open(f"{layer_prefix}.{spec.output_gate_name}", 1, hidden_size, unquantized=True)
        )
    return MLP(
        reader.merged_column_parallel(*gate_up),
        Activation(*spec.activation),
        reader.row_parallel(down, local),
    )


def _moe(reader: WeightReader, spec: MoESpec, layer_prefix: str) -> MoE:
    prefix = f"{layer_prefix}.{spec.names.block}"
    router = f"{prefix}.{spec.names.router}"
    correction_bias = None
    if spec.correction_bias:
        stored = reader.source.tensor(f"{prefix}.{spec.names.correction_bias}", (spec.num_experts,))
        correction_bias = reader.place_float32(stored)
    expert_table = None
    if spec.hashed:
        shape = reader.spec.vocab_size, spec.top_k
        listed = reader.source.choices(f"{router}.tid2eid", shape, spec.num_experts)
        expert_table = reader.place_int32(_expert_table(listed, spec.num_experts))
    first_expert, gate_up_proj, down_proj = _local_experts(reader, spec, prefix)
    return MoE(
        router=reader.router(
            reader.open(router, spec.num_experts, reader.hidden_size, spec.bias, unquantized=True)
        ),
        correction_bias=correction_bias,
        expert_table=expert_table,
        routing=Routing(
            spec.top_k,
            spec.scoring_func,
            spec.renormalize,
            spec.routed_scaling_factor,
            spec.num_expert_groups,
            spec.topk_group,
        ),
        scales_input=spec.scales_input,
        first_expert=first_expert,
        gate_up_proj=gate_up_proj,
        down_proj=down_proj,
        activation=Activation(*spec.activation),
        latent=_latent_projections(reader, spec, prefix) if spec.latent_size else None,
        shared_experts=_mlp(reader, spec.shared_experts, layer_prefix) if spec.shared_experts else None,
    )


def _latent_projections(reader: WeightReader, spec: MoESpec, prefix: str) -> LatentProjections:
    hidden_size, latent_size = reader.hidden_size, spec.latent_size
    up = reader.open(f"{prefix}.routed_expert_up_proj", hidden_size, latent_size, unquantized=True)
    down = reader.open(f"{prefix}.routed_expert_down_proj", latent_size, hidden_size, unquantized=True)
    local = reader.local_inputs(up)
    return LatentProjections(
        down_proj=reader.linear(down),
        norm=reader.norm(f"{prefix}.routed_expert_norm", latent_size) if spec.latent_norm else None,
        up_proj=reader.row_parallel(up, local),
        features=local,
        tp_group=reader.shard.tp_group,
    )


def _expert_table(listed: Tensor, num_experts: int) -> Tensor:
    """Turns each token's experts, [vocab_size, top_k], into a `SelectExperts.table`.

    A copy whose experts have been pruned may list one twice for a token, which GPU kernels cannot take. Its
    first place then counts twice, and the second goes to another expert, which does not count.
    """
    vocab_size, top_k = listed.shape
    if listed.is_meta:
        return listed.new_empty(vocab_size, 2 * top_k)
    same = listed[:, :, None] == listed[:, None, :]  # [vocab_size, top_k, top_k]
    is_repeat = same.tril(-1).any(2)
    # Among any top_k experts, a row lacks at least as many as it has repeats. Those are sorted to the front.
    candidates = (listed[:, :1] + torch.arange(top_k)) % num_experts
    is_listed = (candidates[:, :, None] == listed[:, None, :]).any(2)
    spares = candidates.gather(1, is_listed.argsort(dim=1, stable=True))
    substitutes = spares.gather(1, (is_repeat.cumsum(1) - 1).clamp(min=0))
    return torch.cat((torch.where(is_repeat, substitutes, listed), same.sum(2) * ~is_repeat), 1)


def _local_experts(reader: WeightReader, spec: MoESpec, prefix: str) -> tuple[int, LinearLayer, LinearLayer]:
    """Returns the id of this rank's first expert, and its stacked gate_up and down projections.

    Under expert parallelism a rank holds some experts whole. Otherwise it holds a slice of every expert.
    """
    gate, up, down = _expert_openers(reader, spec, prefix)
    ids = range(spec.num_experts)
    if reader.shard.expert_parallel:
        ids, local = ids[reader.shard.even_slice(spec.num_experts)], slice(0, spec.intermediate_size)
    else:
        local = reader.local_inputs(down(0))

    def converted(opened: Projection, inputs: slice | None = None) -> LinearLayer:
        linear, is_shard = reader.convert(opened, inputs), len(ids) < spec.num_experts
        role = ExpertRole("down" if inputs else "gate_up", spec.activation, spec.bias, is_shard)
        return replace(linear, weight=replace(linear.weight, role=role))

    module = f"{prefix}.experts"
    gate_up_proj = reader.stack_experts(
        module, len(ids), lambda i: [converted(half(ids[i]).outputs(local)) for half in (gate, up)]
    )
    down_proj = reader.stack_experts(module, len(ids), lambda i: [converted(down(ids[i]), local)])
    return ids.start, gate_up_proj, down_proj


def _expert_openers(
    reader: WeightReader, spec: MoESpec, prefix: str
) -> tuple[OpenExpert, OpenExpert, OpenExpert]:
    """Returns functions that open an expert's gate, up and down projections.

    A checkpoint has two modules per expert (gate_up and down), three per expert, or two stacks in all.
    """
    names, source = spec.names, reader.source
    size, expert_dim = spec.intermediate_size, spec.latent_size or reader.hidden_size
    module = f"{prefix}.experts"  # A layer's experts share one format, so they go by one name.

    def per_expert(name: str, n: int, k: int) -> OpenExpert:
        return lambda expert: replace(
            reader.open(f"{module}.{expert}.{name}", n, k, spec.bias), module=module
        )

    def stacked(name: str, n: int, k: int) -> OpenExpert:
        shape = (spec.num_experts, n, k)
        matrix = source.matrix(f"{prefix}.{name}", shape, transposed=names.transposed, has_bias=spec.bias)
        bias = source.bias(f"{prefix}.{name}", (spec.num_experts, n)) if spec.bias else None
        return Projection(module, matrix, bias).expert

    if source.has(f"{module}.0.gate_up_proj"):
        gate_up = per_expert("gate_up_proj", 2 * size, expert_dim)
        down = per_expert("down_proj", expert_dim, size)
    elif any(source.has(f"{module}.0.{name}") for name in names.per_expert):
        return (
            per_expert(names.per_expert[0], size, expert_dim),
            per_expert(names.per_expert[1], size, expert_dim),
            per_expert(names.per_expert[2], expert_dim, size),
        )
    else:
        gate_up = stacked(names.stacked[0], 2 * size, expert_dim)
        down = stacked(names.stacked[1], expert_dim, size)
    gate_rows, up_rows = (
        (slice(0, None, 2), slice(1, None, 2)) if names.interleaved else (slice(size), slice(size, None))
    )
    return (
        lambda expert: gate_up(expert).outputs(gate_rows),
        lambda expert: gate_up(expert).outputs(up_rows),
        down,
    )
