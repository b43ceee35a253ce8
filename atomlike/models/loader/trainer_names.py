"""Translates a state dict of `transformers` into the layout of the checkpoint that is served.

`transformers` renames and fuses some tensors while it loads them, and undoes that only when it saves them.
"""

from collections.abc import Container, Iterator, Mapping

from atomlike.models.loader.safetensors_index import TensorEntry
from atomlike.models.loader.tensor_aliases import without_aliases
from atomlike.models.spec import AttentionSpec, KDASpec, LayerSpec, MLPSpec, ModelSpec, MoESpec

_Named = Iterator[tuple[str, TensorEntry]]


def as_stored(
    tensors: Mapping[str, TensorEntry], spec: ModelSpec, stored: Container[str]
) -> dict[str, TensorEntry]:
    """`stored` has the names that are served now. A name that needs no translation stays as it is."""
    layers = {str(index): layer for index, layer in enumerate(spec.layers)}
    result = {}
    for name, entry in without_aliases(tensors, spec).items():
        index, _, rest = name.removeprefix("model.layers.").partition(".")
        if name in stored or index not in layers:
            result[name] = entry
        else:
            result.update(_in_layer(f"model.layers.{index}", rest, entry, layers[index], stored))
    return result


def _in_layer(prefix: str, name: str, entry: TensorEntry, layer: LayerSpec, stored: Container[str]) -> _Named:
    module, _, rest = name.partition(".")
    moe = layer.feed_forward
    if isinstance(moe, MoESpec) and module in ("mlp", moe.names.block):
        yield from _in_moe(f"{prefix}.{moe.names.block}", rest, entry, moe, stored)
    elif isinstance(moe, MLPSpec) and module == moe.name:
        yield from _in_mlp(f"{prefix}.{module}", rest, entry, moe)
    elif isinstance(layer.mixer, KDASpec) and name == "self_attn.conv1d.weight":
        yield from _cut(entry, [f"{prefix}.self_attn.{each}_conv1d.weight" for each in "qkv"])
    elif isinstance(layer.mixer, AttentionSpec) and name == "self_attn.sinks":
        yield f"{prefix}.self_attn.{layer.mixer.sinks_name}", entry
    elif isinstance(layer.mixer, AttentionSpec) and name.startswith("self_attn.indexer."):
        yield f"{prefix}.{name.replace('.indexer.', '.index_')}", entry
    else:
        yield f"{prefix}.{name.replace('.forget_gate.', '.')}", entry


def _in_mlp(prefix: str, name: str, entry: TensorEntry, mlp: MLPSpec) -> _Named:
    if name == "gate_up_proj.weight" and len(mlp.projections) == 3:
        yield from _cut(entry, [f"{prefix}.{projection}.weight" for projection in mlp.projections[:2]])
    else:
        yield f"{prefix}.{name}", entry


def _in_moe(prefix: str, name: str, entry: TensorEntry, moe: MoESpec, stored: Container[str]) -> _Named:
    names, stacks = moe.names, ("experts.gate_up_proj", "experts.down_proj")
    if name == "router.weight":
        yield f"{prefix}.{names.router}.weight", entry
    elif name == "gate.e_score_correction_bias":
        yield f"{prefix}.{names.correction_bias}", entry
    elif moe.shared_experts and name.startswith(shared := "shared_experts."):
        yield from _in_mlp(f"{prefix}.shared_experts", name.removeprefix(shared), entry, moe.shared_experts)
    elif name not in stacks:
        yield f"{prefix}.{name}", entry
    elif f"{prefix}.experts.0.{names.per_expert[0]}.weight" in stored and not names.transposed:
        projections = names.per_expert[:2] if name == stacks[0] else names.per_expert[2:]
        for expert, matrix in _cut(entry, [f"{prefix}.experts.{i}" for i in range(moe.num_experts)]):
            matrix = matrix._replace(shape=matrix.shape[1:]) if matrix.shape[:1] == (1,) else matrix
            yield from _cut(matrix, [f"{expert}.{projection}.weight" for projection in projections])
    else:
        module = f"{prefix}.{names.stacked[stacks.index(name)]}"
        yield f"{module}.weight" if f"{module}.weight" in stored else module, entry


def _cut(entry: TensorEntry, names: list[str]) -> _Named:
    """Cuts along the first axis, in equal pieces. If that cannot be done, the loader reports the shape."""
    count = len(names)
    if not entry.shape or entry.shape[0] % count:
        yield from ((name, entry) for name in names)
        return
    shape, size = (entry.shape[0] // count, *entry.shape[1:]), (entry.end - entry.start) // count
    for i, name in enumerate(names):
        yield (
            name,
            entry._replace(shape=shape, start=entry.start + i * size, end=entry.start + (i + 1) * size),
        )
