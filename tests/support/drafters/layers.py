"""What EAGLE3 and DSpark have in common, from the formulas. Keys and values are expanded per head."""

import math

import torch
import torch.nn.functional as F

from tests.support.drafters import store
from tests.support.drafters.settings import Settings


class Drafter:
    """A drafter that has a checkpoint of its own."""

    def __init__(self, target, config, tensors):
        from transformers import LlamaConfig
        from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

        self.c = c = Settings(config)
        self.tensors = tensors
        embedding, head = store.embedding_and_head(store.read_tensors(target))
        self.embedding = tensors.get("embed_tokens.weight", embedding)
        self.head = tensors.get("lm_head.weight", head)
        self.vocabulary = torch.arange(len(self.head)) + tensors.get(
            "d2t", 0
        )  # the target's id of each logit
        self.rotary = LlamaRotaryEmbedding(
            LlamaConfig(
                head_dim=c.get("qk_rope_head_dim") or c["head_dim"],
                max_position_embeddings=c["max_position_embeddings"],
                rope_parameters=c.rope,
            )
        )

    def project(self, name, x):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        scale = (x.square().mean(-1, keepdim=True) + self.c["rms_norm_eps"]).rsqrt()
        return x * scale * self.tensors[f"{name}.weight"]

    def joined_taps(self, states):
        """[tokens, taps x hidden]"""
        stream = states.mixes if self.c.taps_the_mix else states.residuals
        layers = self.c.taps(depth=len(stream) - 1)
        assert min(layers) >= 0, "the target is too shallow for these taps"
        taps = [stream[layer] for layer in layers]
        if self.c.get("fc_norm"):
            taps = [self.norm(f"fc_norm.{index}", tap) for index, tap in enumerate(taps)]
        joined = torch.cat(taps, -1)
        return self.norm("input_norm", joined) if self.c.get("norm_before_fc") else joined

    def mlp(self, layer, residual):
        x = self.norm(f"{layer}.post_attention_layernorm", residual)
        gate, up = self.project(f"{layer}.mlp.gate_proj", x), self.project(f"{layer}.mlp.up_proj", x)
        return self.project(f"{layer}.mlp.down_proj", F.silu(gate) * up)

    def attention(self, layer, x, positions, visible):
        """Every row of `x` has a key, and the last ones have a query too. `visible` is [queries, keys]."""
        name, first = f"{layer}.self_attn", len(x) - len(visible)
        heads = self._mla_heads if "kv_lora_rank" in self.c else self._gqa_heads
        q, k, v = heads(name, x, positions, first)  # [rows, heads, width]
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.shape[-1])
        weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
        return self.project(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", weights, v).flatten(1))

    def _gqa_heads(self, name, x, positions, first):
        c = self.c
        q, k, v = (
            self.project(f"{name}.{part}_proj", rows).unflatten(1, (-1, c["head_dim"]))
            for part, rows in (("q", x[first:]), ("k", x), ("v", x))
        )
        if c["model_type"] == "qwen3":
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        q, k = self._rotate(*q.chunk(2, -1), positions[first:]), self._rotate(*k.chunk(2, -1), positions)
        group = c["num_attention_heads"] // c["num_key_value_heads"]
        return q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)

    def _mla_heads(self, name, x, positions, first):
        c, rope = self.c, self.c.rope
        heads, plain = c["num_attention_heads"], c["qk_nope_head_dim"]
        if c["q_lora_rank"]:
            q = self.norm(f"{name}.q_a_layernorm", self.project(f"{name}.q_a_proj", x[first:]))
            q = self.project(f"{name}.q_b_proj", q)
        else:
            q = self.project(f"{name}.q_proj", x[first:])
        q = q.unflatten(1, (heads, -1))
        q_rope = self._rotate(q[..., plain::2], q[..., plain + 1 :: 2], positions[first:])
        latent, shared = self.project(f"{name}.kv_a_proj_with_mqa", x).tensor_split([c["kv_lora_rank"]], -1)
        k_rope = self._rotate(shared[:, None, ::2], shared[:, None, 1::2], positions).expand(-1, heads, -1)
        kv = self.project(f"{name}.kv_b_proj", self.norm(f"{name}.kv_a_layernorm", latent))
        k, v = kv.unflatten(1, (heads, -1)).tensor_split([plain], -1)
        mscale = 1 + 0.1 * rope.get("mscale_all_dim", 0) * math.log(rope.get("factor", 1))
        return torch.cat((q[..., :plain], q_rope), -1) * mscale**2, torch.cat((k, k_rope), -1), v

    def _rotate(self, real, imaginary, positions):
        """Queries and keys come out in the same order, so their product does not depend on which it is."""
        cos, sin = (each[0, :, None, : real.shape[-1]] for each in self.rotary(real, positions[None]))
        return torch.cat((real * cos - imaginary * sin, real * sin + imaginary * cos), -1)
