"""MTP, run by the layer of `transformers`' MtpModel on tensors under their published names."""

import copy
import re

import torch

from tests.support.drafters.target import hf_model

_OUTSIDE_THE_BLOCK = {
    "enorm": "enorm",
    "hnorm": "hnorm",
    "eh_proj": "eh_proj",
    "shared_head.norm": "post_norm",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "fc": "eh_proj",
    "norm": "post_norm",
}


def mtp_tensors(config, tensors):
    """Those of a checkpoint's tensors that only its MTP layer has."""
    own = ("mtp.", "model.mtp.", f"model.layers.{config['num_hidden_layers']}.")
    copies = ("embed_tokens.weight", "shared_head.head.weight")
    return {
        name: each for name, each in tensors.items() if name.startswith(own) and not name.endswith(copies)
    }


class Mtp:
    def __init__(self, target, config, tensors):
        from transformers.modeling_layers import MtpModel

        main = copy.deepcopy(hf_model(target))
        main.config.num_mtp_layers = 1
        main.config.mtp_layer_types = ["full_attention"]
        # MtpModel takes its norm class from the last layer, and a recurrent layer's first norm is gated.
        while not hasattr(main.model.layers[-1], "self_attn"):
            del main.model.layers[-1]
        with torch.random.fork_rng():
            self.model = MtpModel(main, 1).eval()
        self.tensors = mtp_tensors(config, tensors)
        self.vocabulary = torch.arange(config["vocab_size"])

    def features(self, states):
        return states.final

    def run(self, token_ids, features, positions, visible, anchor=None):
        """Each row's logits, and the features that it gives to the next pass."""
        tokens = self.model.embed_tokens(token_ids[None])
        inputs = {
            "inputs_embeds": tokens,
            "previous_hidden_state": features[None],
            "position_embeddings": self.model.rotary_emb(tokens, position_ids=positions[None]),
            "attention_mask": torch.where(visible, 0.0, -torch.inf)[None, None],
            "position_ids": positions[None],
            "cache": None,
        }
        y = torch.func.functional_call(self.model.layers[0], self._parameters(), (), inputs, strict=True)[0]
        return self.model.shared_head(y), y

    def _parameters(self):
        """The tensors under the layer's own names, with the experts stacked."""
        named = {}
        for published, tensor in self.tensors.items():
            name = re.sub(r"^(mtp\.|model\.)(layers\.\d+\.)?", "", published)
            outside = _OUTSIDE_THE_BLOCK.get(name.removesuffix(".weight"))
            named[f"{outside}.weight" if outside else f"mtp_block.{name}"] = tensor
        return with_stacked_experts(named, "mtp_block.mlp.experts")


def with_stacked_experts(named, experts):
    if count := sum(name.startswith(f"{experts}.") for name in named) // 3:
        gate, up, down = (
            torch.stack([named.pop(f"{experts}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        named |= {f"{experts}.gate_up_proj": torch.cat((gate, up), 1), f"{experts}.down_proj": down}
    return named
