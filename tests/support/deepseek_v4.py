"""Gives a tiny DeepSeek-V4 from `transformers` the tensor names that DeepSeek publishes."""

import re

_RENAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
)


def publish(folder, num_experts, generator):
    """It also fills the tables of the hash layers, which start as zeros."""
    import torch
    from safetensors.torch import load_file, save_file

    published = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if name.endswith("tid2eid"):
            tensor = torch.rand(len(tensor), num_experts, generator=generator).topk(tensor.shape[1]).indices
        published[name] = tensor.clone()
    save_file(published, folder / "model.safetensors", {"format": "pt"})
