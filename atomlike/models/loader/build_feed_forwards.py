"""Build a rank's share of an MLP or of a mixture of experts. `at` is the layer's prefix in the checkpoint."""

from collections.abc import Callable
from functools import partial

from atomlike.layers.feed_forward import MLP, Bottleneck, MoE
from atomlike.layers.linear import LinearLayer
from atomlike.models.loader.weight_reader import Reader
from atomlike.models.loader.weight_transforms import rows, select
from atomlike.models.spec import MLPSpec, MoESpec
from atomlike.ops.calls import Activation, Routing

Opener = Callable[[int], LinearLayer]  # an expert's id gives one of its projections


def build_feed_forward(reader: Reader, spec: MLPSpec | MoESpec, at: str) -> MLP | MoE:
    return _mlp(reader, spec, at) if isinstance(spec, MLPSpec) else _moe(reader, spec, at)


def _mlp(reader: Reader, spec: MLPSpec, at: str) -> MLP:
    hidden, module = reader.hidden, f"{at}.{spec.name}"
    down = reader.open(f"{module}.down_proj", hidden, spec.inner, spec.bias)
    mine = reader.features(down.weight)
    inputs = [
        rows(reader.open(f"{module}.{n}_proj", spec.inner, hidden, spec.bias), mine) for n in ("gate", "up")
    ]
    if spec.scaled_by:
        inputs.append(reader.open(f"{at}.{spec.scaled_by}", 1, hidden, exact=True))
    return MLP(reader.fused(*inputs), Activation(*spec.activation), reader.summed(down, mine))


def _moe(reader: Reader, spec: MoESpec, at: str) -> MoE:
    block = f"{at}.{spec.names.block}"
    router = f"{block}.{spec.names.router}"
    choice_bias = None
    if spec.choice_bias:
        choice_bias = reader.vector(
            reader.source.tensor(f"{router}.e_score_correction_bias", (spec.experts,))
        )
    first, gate_up, down = _experts(reader, spec, block)
    return MoE(
        router=reader.router(reader.open(router, spec.experts, reader.hidden, spec.bias, exact=True)),
        choice_bias=choice_bias,
        routing=Routing(spec.top_k, spec.scoring, spec.renormalize, spec.scale, spec.groups, spec.top_groups),
        first=first,
        gate_up=gate_up,
        down=down,
        activation=Activation(*spec.activation),
        bottleneck=_bottleneck(reader, spec, f"{block}.routed_expert") if spec.latent else None,
        shared=None if spec.shared is None else _mlp(reader, spec.shared, at),
    )


def _bottleneck(reader: Reader, spec: MoESpec, stem: str) -> Bottleneck:
    up = reader.open(f"{stem}_up_proj", reader.hidden, spec.latent, exact=True)
    mine = reader.features(up.weight)
    return Bottleneck(
        down=reader.linear(reader.open(f"{stem}_down_proj", spec.latent, reader.hidden, exact=True)),
        norm=reader.norm(f"{stem}_norm", spec.latent) if spec.latent_norm else None,
        up=reader.summed(up, mine),
        features=mine,
        group=reader.shard.tp,
    )


def _experts(reader: Reader, spec: MoESpec, block: str) -> tuple[int, LinearLayer, LinearLayer]:
    """The first id and the two stacks: some whole experts under expert parallelism, or else part of each."""
    gate, up, down = _openers(reader, spec, block)
    if reader.shard.expert_parallel:
        ids, mine = range(spec.experts)[reader.shard.run(spec.experts)], slice(0, spec.inner)
    else:
        ids, mine = range(spec.experts), reader.features(down(0).weight)

    gate_ups = reader.stacked(
        len(ids), lambda i: [reader.converted(rows(half(ids[i]), mine)) for half in (gate, up)]
    )
    return ids.start, gate_ups, reader.stacked(len(ids), lambda i: [reader.inputs(down(ids[i]), mine)])


def _openers(reader: Reader, spec: MoESpec, block: str) -> tuple[Opener, Opener, Opener]:
    """For gate, up and down, in whichever of three layouts the checkpoint has."""
    names, source, inner, width = spec.names, reader.source, spec.inner, spec.latent or reader.hidden

    def each(name: str, n: int, k: int) -> Opener:
        return lambda expert: reader.open(f"{block}.experts.{expert}.{name}", n, k, spec.bias)

    def stack(name: str, n: int, k: int) -> Opener:
        weight = source.matrix(f"{block}.{name}", (spec.experts, n, k), transposed=names.transposed)
        bias = source.bias(f"{block}.{name}", (spec.experts, n)) if spec.bias else None
        return partial(select, LinearLayer(weight, bias))

    if source.has(f"{block}.experts.0.gate_up_proj"):
        both, down = each("gate_up_proj", 2 * inner, width), each("down_proj", width, inner)
    elif any(source.has(f"{block}.experts.0.{name}") for name in names.each):
        return (
            each(names.each[0], inner, width),
            each(names.each[1], inner, width),
            each(names.each[2], width, inner),
        )
    else:
        both, down = stack(names.stacks[0], 2 * inner, width), stack(names.stacks[1], width, inner)
    gate, up = (
        (slice(0, None, 2), slice(1, None, 2)) if names.interleaved else (slice(inner), slice(inner, None))
    )
    return lambda expert: rows(both(expert), gate), lambda expert: rows(both(expert), up), down
