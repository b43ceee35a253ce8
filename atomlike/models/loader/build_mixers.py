"""Build a rank's share of each kind of token mixer. `at` is the layer's prefix in the checkpoint."""

import torch
from torch import Tensor

from atomlike.layers.attention import Attention, LatentAttention
from atomlike.layers.context import Heads, Mixer
from atomlike.layers.delta import DeltaRule, ShortConv
from atomlike.layers.linear import LinearLayer
from atomlike.models.loader.weight_reader import Reader
from atomlike.models.loader.weight_transforms import as_stack, rows, take_rows
from atomlike.models.spec import AttentionSpec, DeltaNetSpec, KDASpec, LatentAttentionSpec, MixerSpec
from atomlike.ops.calls import Activation
from atomlike.ops.weights import Weight

_LATENT_EPS = 1e-6  # MLA's two inner norms do not follow rms_norm_eps


def build_mixer(reader: Reader, spec: MixerSpec, layer: int, at: str) -> Mixer:
    match spec:
        case AttentionSpec():
            return _attention(reader, spec, layer, f"{at}.self_attn")
        case LatentAttentionSpec():
            return _latent_attention(reader, spec, layer, f"{at}.self_attn")
        case DeltaNetSpec():
            return _delta_net(reader, spec, layer, f"{at}.linear_attn")
        case KDASpec():
            return _kda(reader, spec, layer, f"{at}.self_attn")


def _by_head(
    reader: Reader, module: str, heads: Heads, width: int, k: int = 0, bias: bool = False
) -> LinearLayer:
    """This rank's heads of a projection from `k` features, or from the hidden state."""
    return rows(reader.open(module, heads.total * width, k or reader.hidden, bias), heads.features(width))


def _from_heads(reader: Reader, module: str, heads: Heads, width: int, bias: bool = False) -> LinearLayer:
    return reader.summed(reader.open(module, reader.hidden, heads.total * width, bias), heads.features(width))


def _per_head(reader: Reader, name: str, heads: Heads, width: int = 1) -> Tensor:
    """[heads, width]."""
    return heads.split(reader.source.tensor(name, (heads.total * width,))[heads.features(width)])


def _within(heads: Heads, width: int, features: Tensor) -> Tensor:
    """The rows that hold `features` of each of this rank's heads."""
    return (torch.arange(heads.first, heads.first + heads.count)[:, None] * width + features).flatten()


def _attention(reader: Reader, spec: AttentionSpec, layer: int, at: str) -> Attention:
    heads, kv_heads, width = reader.heads(spec.heads), reader.heads(spec.kv_heads), spec.width
    return Attention(
        layer=layer,
        heads=heads,
        kv_heads=kv_heads,
        width=width,
        scale=spec.scale,
        window=spec.window,
        rotary=reader.rotary(spec.rope),
        qkv=reader.fused(
            _by_head(reader, f"{at}.q_proj", heads, width * (1 + spec.gated), bias=spec.qkv_bias),
            _by_head(reader, f"{at}.k_proj", kv_heads, width, bias=spec.qkv_bias),
            _by_head(reader, f"{at}.v_proj", kv_heads, width, bias=spec.qkv_bias),
        ),
        gated=spec.gated,
        q_norm=reader.norm(f"{at}.q_norm", width).weight if spec.qk_norm else None,
        k_norm=reader.norm(f"{at}.k_norm", width).weight if spec.qk_norm else None,
        eps=reader.spec.eps,
        sinks=reader.vector(_per_head(reader, f"{at}.sinks", heads)[:, 0]) if spec.sinks else None,
        out=_from_heads(reader, f"{at}.o_proj", heads, width, spec.out_bias),
    )


def _latent_attention(reader: Reader, spec: LatentAttentionSpec, layer: int, at: str) -> LatentAttention:
    heads, hidden, plain, rank = reader.heads(spec.heads), reader.hidden, spec.plain_width, spec.kv_rank
    rope = torch.arange(spec.rope_width)
    if spec.interleaved:  # the ops pair feature i with i + half; reordering q and k alike keeps every score
        rope = torch.cat((rope[0::2], rope[1::2]))
    width = plain + spec.rope_width
    q = reader.open(
        f"{at}.q_b_proj" if spec.q_rank else f"{at}.q_proj", spec.heads * width, spec.q_rank or hidden
    )
    q, q_up = rows(q, _within(heads, width, torch.cat((torch.arange(plain), plain + rope)))), None
    if spec.q_rank:
        q_up = reader.norm(f"{at}.q_a_layernorm", spec.q_rank, eps=_LATENT_EPS), reader.linear(q)
        q = reader.open(f"{at}.q_a_proj", spec.q_rank, hidden, spec.bias)
    kv = reader.open(f"{at}.kv_a_proj_with_mqa", rank + spec.rope_width, hidden, spec.bias)
    gate = [_by_head(reader, f"{at}.g_proj", heads, spec.value_width)] if spec.gated else []
    into_latent, from_latent = _absorbed(reader, spec, heads, f"{at}.kv_b_proj")
    context = reader.shard.context
    return LatentAttention(
        layer=layer,
        heads=heads,
        rope_width=spec.rope_width,
        scale=spec.scale,
        rotary=reader.rotary(spec.rope),
        inputs=reader.fused(q, rows(kv, slice(0, rank)), rows(kv, rank + rope), *gate),
        q_up=q_up,
        latent_norm=reader.norm(f"{at}.kv_a_layernorm", rank, eps=_LATENT_EPS),
        into_latent=into_latent,
        from_latent=from_latent,
        context=context if context is not None and context.size > 1 else None,
        out=_from_heads(reader, f"{at}.o_proj", heads, spec.value_width, spec.bias),
    )


def _absorbed(reader: Reader, spec: LatentAttentionSpec, heads: Heads, module: str) -> tuple[Weight, Weight]:
    """Each head's key matrix, transposed, and its value matrix."""
    plain, width = spec.plain_width, spec.plain_width + spec.value_width
    both = reader.open(module, spec.heads * width, spec.kv_rank).weight
    keys, values = (
        as_stack(reader.convert(take_rows(both, _within(heads, width, part)), exact=True), heads.count)
        for part in (torch.arange(plain), torch.arange(plain, width))
    )
    # Scales run along the other axis once a matrix is transposed, so the keys' cannot stay quantized.
    dense = keys.data if keys.scale is None else keys.dense().to(reader.ops.dtype)
    return reader.place(Weight.plain(dense.mT)), reader.place(values)


def _delta_net(reader: Reader, spec: DeltaNetSpec, layer: int, at: str) -> DeltaRule:
    heads, key_heads = reader.heads(spec.heads), reader.heads(spec.kv_heads)
    keys, values = spec.kv_heads * spec.key_width, spec.heads * spec.value_width
    my_keys, my_values = key_heads.features(spec.key_width), heads.features(spec.value_width)
    mine = (my_keys, my_keys, my_values, my_values, heads.features(1), heads.features(1))

    def parts(module: str, *sizes: int) -> list[tuple[LinearLayer, Tensor]]:
        """A projection with the rows of each of its parts."""
        groups = spec.kv_heads if spec.grouped else 1
        opened = reader.open(f"{at}.{module}", sum(sizes), reader.hidden)
        order = torch.arange(sum(sizes)).view(groups, -1).split([size // groups for size in sizes], -1)
        return [(opened, index.flatten()) for index in order]

    if spec.grouped:
        found = parts("in_proj_qkvz", keys, keys, values, values) + parts(
            "in_proj_ba", spec.heads, spec.heads
        )
    else:
        found = parts("in_proj_qkv", keys, keys, values) + parts("in_proj_z", values)
        found += parts("in_proj_b", spec.heads) + parts("in_proj_a", spec.heads)
    taps = reader.source.tensor(f"{at}.conv1d.weight", (2 * keys + values, spec.taps)).split(
        [keys, keys, values]
    )
    convs = zip("qkv", (key_heads, key_heads, heads), taps, mine[:3], strict=True)
    return DeltaRule(
        layer=layer,
        heads=heads,
        inputs=reader.fused(
            *(rows(whole, index[own]) for (whole, index), own in zip(found, mine, strict=True))
        ),
        gate_up=None,
        decay_up=None,
        convs=tuple(ShortConv(f"conv_{n}", held, reader.vector(each[own].T)) for n, held, each, own in convs),
        decay_bias=reader.vector(_per_head(reader, f"{at}.dt_bias", heads)),
        rate=_rate(reader, heads, at),
        bound=None,
        norm=reader.norm(f"{at}.norm", spec.value_width, plain=True),
        gating=Activation("silu"),
        out=_from_heads(reader, f"{at}.out_proj", heads, spec.value_width),
    )


def _kda(reader: Reader, spec: KDASpec, layer: int, at: str) -> DeltaRule:
    heads, hidden, width = reader.heads(spec.heads), reader.hidden, spec.width

    def conv(name: str) -> ShortConv:
        taps = reader.source.tensor(f"{at}.{name}_conv1d.weight", (spec.heads * width, spec.taps))
        return ShortConv(f"conv_{name}", heads, reader.vector(taps[heads.features(width)].T))

    if spec.full_rank_gate:
        gate, gate_up = _by_head(reader, f"{at}.g_proj", heads, width), None
    else:
        gate = reader.open(f"{at}.g_a_proj", width, hidden)
        gate_up = reader.linear(_by_head(reader, f"{at}.g_b_proj", heads, width, width))
    return DeltaRule(
        layer=layer,
        heads=heads,
        inputs=reader.fused(
            *(_by_head(reader, f"{at}.{name}_proj", heads, width) for name in "qkv"),
            gate,
            _by_head(reader, f"{at}.b_proj", heads, 1),
            reader.open(f"{at}.f_a_proj", width, hidden),
        ),
        gate_up=gate_up,
        decay_up=reader.linear(_by_head(reader, f"{at}.f_b_proj", heads, width, width)),
        convs=tuple(map(conv, "qkv")),
        decay_bias=reader.vector(_per_head(reader, f"{at}.dt_bias", heads, width)),
        rate=_rate(reader, heads, at),
        bound=spec.bound,
        norm=reader.norm(f"{at}.o_norm", width),
        gating=Activation("sigmoid"),
        out=_from_heads(reader, f"{at}.o_proj", heads, width),
    )


def _rate(reader: Reader, heads: Heads, at: str) -> Tensor:
    return reader.vector(_per_head(reader, f"{at}.A_log", heads)[:, 0].float().exp())
