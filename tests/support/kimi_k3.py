"""Kimi-K3 from its published formulas, slowly and in float64. It shares no code with the engine.

Keys and values are expanded per head, tokens are taken one at a time, and nothing is fused or folded.
"""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file


def save(folder, config, random):
    """Write a checkpoint laid out like the real one, with `random(name, shape)` for each tensor."""
    tensors = {f"language_model.{name}": random(name, shape) for name, shape in _shapes(config).items()}
    tensors["vision_tower.patch_embed.proj.weight"] = random("vision", (8, 3, 2, 2))
    save_file(tensors, folder / "model.safetensors")
    whole = {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": {"model_type": "kimi_linear", **config},
        "vision_config": {"patch_size": 2},
    }
    (folder / "config.json").write_text(json.dumps(whole, indent=1))


def _shapes(c):
    hidden = c["hidden_size"]

    def scorer(prefix):
        return {f"{prefix}_res_norm.weight": (hidden,), f"{prefix}_res_proj.weight": (1, hidden)}

    shapes = {"model.embed_tokens.weight": (c["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    shapes |= {"lm_head.weight": (c["vocab_size"], hidden), **scorer("model.output_attn")}
    for layer in range(c["num_hidden_layers"]):
        mixer = _mla_shapes if layer + 1 in c["linear_attn_config"]["full_attn_layers"] else _kda_shapes
        own = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        own |= scorer("self_attention") | scorer("mlp") | _under("self_attn", mixer(c))
        if layer < c["first_k_dense_replace"]:
            own |= _under("mlp", _mlp_shapes(hidden, c["intermediate_size"]))
        else:
            own |= _under("block_sparse_moe", _moe_shapes(c))
        shapes |= _under(f"model.layers.{layer}", own)
    return shapes


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _mlp_shapes(width, inner):
    return _weights(gate_proj=(inner, width), up_proj=(inner, width), down_proj=(width, inner))


def _moe_shapes(c):
    hidden, latent, inner = c["hidden_size"], c["routed_expert_hidden_size"], c["moe_intermediate_size"]
    shapes = {"gate.e_score_correction_bias": (c["num_experts"],)} | _weights(
        gate=(c["num_experts"], hidden),
        routed_expert_down_proj=(latent, hidden),
        routed_expert_norm=(latent,),
        routed_expert_up_proj=(hidden, latent),
    )
    for expert in range(c["num_experts"]):
        shapes |= _under(
            f"experts.{expert}", _weights(w1=(inner, latent), w3=(inner, latent), w2=(latent, inner))
        )
    return shapes | _under("shared_experts", _mlp_shapes(hidden, inner * c["num_shared_experts"]))


def _mla_shapes(c):
    hidden, heads, values = c["hidden_size"], c["num_attention_heads"], c["v_head_dim"]
    return _weights(
        q_a_proj=(c["q_lora_rank"], hidden),
        q_a_layernorm=(c["q_lora_rank"],),
        q_b_proj=(heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"]), c["q_lora_rank"]),
        kv_a_proj_with_mqa=(c["kv_lora_rank"] + c["qk_rope_head_dim"], hidden),
        kv_a_layernorm=(c["kv_lora_rank"],),
        kv_b_proj=(heads * (c["qk_nope_head_dim"] + values), c["kv_lora_rank"]),
        g_proj=(heads * values, hidden),
        o_proj=(hidden, heads * values),
    )


def _kda_shapes(c):
    kda, hidden = c["linear_attn_config"], c["hidden_size"]
    heads, width = kda["num_heads"], kda["head_dim"]
    return {
        "A_log": (heads,),
        "dt_bias": (heads * width,),
        **{f"{name}_proj.weight": (heads * width, hidden) for name in "qkvg"},
        **{f"{name}_conv1d.weight": (heads * width, 1, kda["short_conv_kernel_size"]) for name in "qkv"},
        **_weights(b_proj=(heads, hidden), f_a_proj=(width, hidden), f_b_proj=(heads * width, width)),
        **_weights(o_norm=(width,), o_proj=(hidden, heads * width)),
    }


class _Weights:
    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        return self.tensors[self.prefix + name].double()

    def under(self, name):
        return _Weights(self.tensors, f"{self.prefix}{name}.")

    def project(self, name, x):
        return x @ self[f"{name}.weight"].T

    def norm(self, name, x, eps):
        return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * self[f"{name}.weight"]


def logprobs(folder, token_ids):
    """Also runs a Kimi-Linear checkpoint, which is Kimi-K3 with its additions off."""
    return forward(folder, token_ids).logits.log_softmax(-1).float()


class States(NamedTuple):
    sums: list  # the running sum that enters each layer, and then the one that leaves the last
    mixes: list  # at the same places, the attention-residual mix of the bank and that sum
    final: torch.Tensor  # after the final norm
    logits: torch.Tensor


def forward(folder, token_ids):
    c = json.loads((Path(folder) / "config.json").read_text())
    c = c.get("text_config", c)
    stored = load_file(Path(folder) / "model.safetensors")
    root = _Weights({name.removeprefix("language_model."): tensor for name, tensor in stored.items()})
    model, eps, block = root.under("model"), c["rms_norm_eps"], c.get("attn_res_block_size")
    bank, p = [], model["embed_tokens.weight"][token_ids]
    sums, mixes = [p], []

    def mix(w, prefix):
        if not block:
            return p
        vectors = torch.stack([*bank, p])
        return (
            w.project(f"{prefix}_res_proj", w.norm(f"{prefix}_res_norm", vectors, eps)).softmax(0) * vectors
        ).sum(0)

    for layer in range(c["num_hidden_layers"]):
        w = model.under(f"layers.{layer}")
        mixes.append(mix(w, "self_attention"))
        x = w.norm("input_layernorm", mixes[-1], eps)
        if block and layer % block == 0:
            bank.append(p)
            p = torch.zeros_like(p)
        mixer = _mla if layer + 1 in c["linear_attn_config"]["full_attn_layers"] else _kda
        p = p + mixer(c, w.under("self_attn"), x)
        x = w.norm("post_attention_layernorm", mix(w, "mlp"), eps)
        dense = layer < c["first_k_dense_replace"]
        p = p + (_mlp(c, w.under("mlp"), x) if dense else _moe(c, w.under("block_sparse_moe"), x))
        sums.append(p)
    mixes.append(mix(model, "output_attn"))
    final = model.norm("norm", mixes[-1], eps)
    return States(sums, mixes, final, root.project("lm_head", final))


def _mlp(c, w, x, names=("gate_proj", "up_proj", "down_proj")):
    gate, up = w.project(names[0], x), w.project(names[1], x)
    if c["hidden_act"] != "situ":
        return w.project(names[2], gate * gate.sigmoid() * up)
    b, limit = c["activation_situ_beta"], c["activation_situ_linear_beta"]
    return w.project(names[2], b * (gate / b).tanh() * gate.sigmoid() * limit * (up / limit).tanh())


def _moe(c, w, x):
    latent = c.get("routed_expert_hidden_size")
    inputs = w.project("routed_expert_down_proj", x) if latent else x
    y = torch.zeros_like(inputs)
    for t, scores in enumerate(w.project("gate", x).sigmoid()):
        chosen = (scores + w["gate.e_score_correction_bias"]).topk(c["num_experts_per_token"]).indices
        total = scores[chosen].sum() if c["moe_renormalize"] else 1.0
        for expert in chosen.tolist():
            share = scores[expert] / total * c["routed_scaling_factor"]
            y[t] += share * _mlp(c, w.under(f"experts.{expert}"), inputs[t], ("w1", "w3", "w2"))
    if c.get("latent_moe_use_norm"):
        y = w.norm("routed_expert_norm", y, c["rms_norm_eps"])
    return (w.project("routed_expert_up_proj", y) if latent else y) + _mlp(c, w.under("shared_experts"), x)


def _mla(c, w, x):
    tokens, heads, plain = len(x), c["num_attention_heads"], c["qk_nope_head_dim"]
    if c.get("q_lora_rank"):
        q = w.project("q_b_proj", w.norm("q_a_layernorm", w.project("q_a_proj", x), 1e-6))
    else:
        q = w.project("q_proj", x)
    q = q.view(tokens, heads, -1)
    latent, extra = w.project("kv_a_proj_with_mqa", x).split([c["kv_lora_rank"], c["qk_rope_head_dim"]], -1)
    kv = w.project("kv_b_proj", w.norm("kv_a_layernorm", latent, 1e-6)).view(tokens, heads, -1)
    y = torch.zeros(tokens, heads, c["v_head_dim"], dtype=x.dtype)
    for head in range(heads):
        keys, values = torch.cat((kv[:, head, :plain], extra), -1), kv[:, head, plain:]
        for t in range(tokens):
            y[t, head] = (keys[: t + 1] @ q[t, head] / q.shape[-1] ** 0.5).softmax(0) @ values[: t + 1]
    y = y.flatten(1)
    return w.project("o_proj", y * w.project("g_proj", x).sigmoid() if c.get("mla_use_output_gate") else y)


def _kda(c, w, x):
    kda = c["linear_attn_config"]
    heads, width, taps = kda["num_heads"], kda["head_dim"], kda["short_conv_kernel_size"]

    def convolved(name):
        padded = F.pad(w.project(f"{name}_proj", x).T, (taps - 1, 0))
        return F.silu(F.conv1d(padded, w[f"{name}_conv1d.weight"], groups=heads * width)).T.reshape(
            -1, heads, width
        )

    q, k, v = map(convolved, "qkv")
    q, k = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (q, k))
    beta = w.project("b_proj", x).sigmoid()
    z = (w.project("f_b_proj", w.project("f_a_proj", x)) + w["dt_bias"]).view(-1, heads, width)
    rate, bound = w["A_log"].view(heads, 1).exp(), kda.get("gate_lower_bound")
    g = -rate * F.softplus(z) if bound is None else bound * (rate * z).sigmoid()
    y = torch.zeros_like(v)
    for head in range(heads):
        state = torch.zeros(width, width, dtype=x.dtype)
        for t in range(len(x)):
            state = torch.diag(g[t, head].exp()) @ state
            state = state + torch.outer(k[t, head], beta[t, head] * (v[t, head] - state.T @ k[t, head]))
            y[t, head] = state.T @ q[t, head] / width**0.5
    full_rank = kda.get("use_full_rank_gate")
    gate = w.project("g_proj", x) if full_rank else w.project("g_b_proj", w.project("g_a_proj", x))
    return w.project("o_proj", w.norm("o_norm", y, c["rms_norm_eps"]).flatten(1) * gate.sigmoid())
