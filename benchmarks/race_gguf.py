"""Writes a Llama or Granite-MoE checkpoint as GGUF, for llama.cpp's side of the race.

The file holds no vocabulary, because the race sends token ids. Nothing here imports torch, whose own OpenMP
library would otherwise be the one that llama.cpp runs on.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from atomlike import envs, hub

TYPES = ("f16", "q8_0", "q4_0")
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}
_TOP_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}


def cached_gguf(model: str, gguf_type: str) -> Path:
    """The model's GGUF file in the user's cache folder. It is written unless it is there already."""
    folder = hub.locate(model, weights=True)
    sources = [folder / name for name in ("config.json", *hub.weight_files(folder))]
    versions = [(str(path.resolve()), path.stat().st_mtime_ns) for path in sources]
    key = hashlib.sha256(repr(versions).encode()).hexdigest()[:12]
    cache = Path(envs.foreign("XDG_CACHE_HOME") or Path.home() / ".cache", "atomlike", "race")
    target = cache / f"{Path(model).name}-{key}-{gguf_type}.gguf"
    if not target.exists():
        print(f"writing {target}", flush=True)
        cache.mkdir(parents=True, exist_ok=True)
        _convert(folder, target, gguf_type)
    return target


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, with defaults filled in at its top level. This refuses what would be written wrongly."""
    config = hub.read_json(folder / "config.json")
    if (family := config.get("model_type")) not in ("llama", "granitemoe"):
        raise SystemExit(f"{folder} has the model_type {family!r}; the race takes llama and granitemoe")
    rope = config.get("rope_parameters") or {}
    if config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise SystemExit(f"{folder} scales its rotary embedding, which the race cannot write as GGUF")
    for key in "quantization_config", "attention_bias", "mlp_bias":
        if config.get(key):
            raise SystemExit(f"{folder} sets {key}, which the race cannot write as GGUF")
    heads = config["num_attention_heads"]
    sizes = {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
    }
    return {"rope_theta": rope.get("rope_theta", 10000.0)} | config | sizes


def renamed(name: str, weight: np.ndarray, config: dict[str, Any]) -> dict[str, np.ndarray]:
    """One tensor of the checkpoint as llama.cpp names and arranges it."""
    module = name.removesuffix(".weight")
    if module.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these itself.
        return {}
    if module in _TOP_NAMES:
        return {_TOP_NAMES[module]: weight}
    _, _, layer, part = module.split(".", 3)
    if part == "block_sparse_moe.input_linear":
        gate, up = np.split(weight, 2, axis=1)
        return {f"blk.{layer}.ffn_gate_exps": gate, f"blk.{layer}.ffn_up_exps": up}
    if part == "self_attn.q_proj":
        weight = _interleave_rope(weight, config["num_attention_heads"])
    if part == "self_attn.k_proj":
        weight = _interleave_rope(weight, config["num_key_value_heads"])
    return {f"blk.{layer}.{_LAYER_NAMES[part]}": weight}


def stays_float32(gguf_name: str, weight: np.ndarray) -> bool:
    """llama.cpp keeps norms and routers in float32, whatever the file's type is."""
    return weight.ndim == 1 or gguf_name.endswith("ffn_gate_inp")


def _interleave_rope(weight: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates adjacent pairs, while Hugging Face rotates the two halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _float32_tensors(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    from gguf.utility import SafetensorsLocal

    for file in hub.weight_files(folder):
        with SafetensorsLocal(folder / file) as tensors:
            for name, tensor in tensors.items():
                data = np.asarray(tensor.mmap_bytes())
                if tensor.dtype == "BF16":  # numpy has no such type. It is the upper half of a float32.
                    values = np.left_shift(data.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
                else:
                    values = data.view({"F16": np.float16, "F32": np.float32}[tensor.dtype]).astype(
                        np.float32
                    )
                yield name, values.reshape(tensor.shape)


def _convert(folder: Path, target: Path, gguf_type: str) -> None:
    import gguf

    config = read_config(folder)
    partial = target.with_suffix(".partial")
    out = gguf.GGUFWriter(partial, config["model_type"])
    out.add_tokenizer_model("none")
    out.add_vocab_size(config["vocab_size"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_key_length(config["head_dim"])
    out.add_value_length(config["head_dim"])
    out.add_rope_dimension_count(config["head_dim"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    if config["model_type"] == "granitemoe":
        out.add_expert_count(config["num_local_experts"])
        out.add_expert_used_count(config["num_experts_per_tok"])
        out.add_attention_scale(config["attention_multiplier"])
        out.add_embedding_scale(config["embedding_multiplier"])
        out.add_residual_scale(config["residual_multiplier"])
        out.add_logit_scale(config["logits_scaling"])
    stored = gguf.GGMLQuantizationType[gguf_type.upper()]
    for source, values in _float32_tensors(folder):
        for name, weight in renamed(source, values, config).items():
            weight = np.ascontiguousarray(weight)
            if stays_float32(name, weight):
                out.add_tensor(f"{name}.weight", weight)
            else:
                out.add_tensor(f"{name}.weight", gguf.quants.quantize(weight, stored), raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    partial.rename(target)
