"""MTP layers that `transformers` lacks: the formulas, around one of its decoder layers."""

import copy
import re

import torch
import torch.nn.functional as F

from tests.support.drafters.mtp import mtp_tensors, with_stacked_experts
from tests.support.drafters.target import hf_model


class _AroundALayer:
    RENAMES = ()  # from the published names below the prefix to those of the layer

    def __init__(self, target, config, tensors, prefix, like):
        """The MTP layer is made as the target's layer `like` is."""
        self.main, self.config, self.prefix = hf_model(target), config, prefix
        self.decoder = self.main.get_decoder()
        self.layer = copy.deepcopy(self.decoder.layers[like])
        self.tensors, self.vocabulary = mtp_tensors(config, tensors), torch.arange(config["vocab_size"])

    def norm(self, name, x):
        weight = self.tensors[f"{self.prefix}{name}.weight"]
        return F.rms_norm(x, weight.shape, weight, self.main.config.rms_norm_eps)

    def project(self, name, x):
        return F.linear(x, self.tensors[f"{self.prefix}{name}.weight"])

    def joined(self, token_ids, features):
        both = self.norm("enorm", self.decoder.embed_tokens(token_ids)), self.norm("hnorm", features)
        return self.project("eh_proj", torch.cat(both, -1))[None]

    def call(self, module, x, **inputs):
        """Runs `module` with the MTP layer's tensors, all of its own included."""
        named = {}
        for published, tensor in self.tensors.items():
            name = published.removeprefix(self.prefix)
            for pattern, replacement in self.RENAMES:
                name = re.sub(pattern, replacement, name)
            named[name] = tensor
        named = with_stacked_experts(named, "mlp.experts")
        return torch.func.functional_call(
            module, {name: named[name] for name in module.state_dict()}, x, inputs
        )

    def window_mask(self, positions, visible):
        near = positions[:, None] - positions < self.main.config.sliding_window
        return torch.where(visible & near, 0.0, -torch.inf)[None, None]


class IndexedMtp(_AroundALayer):
    """DeepSeek-V3.2's and GLM-5's. Its rows are always one causal sequence, so it cannot be trained."""

    def __init__(self, target, config, tensors):
        super().__init__(target, config, tensors, f"model.layers.{config['num_hidden_layers']}.", like=1)

    def features(self, states):
        return states.final

    def run(self, token_ids, features, positions, visible, anchor):
        def reuse(_module, _inputs, selection):
            if self.config.get("index_share_for_mtp_iteration"):
                selection[:, anchor + 1 :] = selection[:, anchor, None].where(
                    selection[:, anchor, None] <= anchor, -1
                )

        x = self.joined(token_ids, features)
        with self.layer.self_attn.indexer.register_forward_hook(reuse):
            y = self.call(
                self.layer,
                x,
                attention_mask=torch.arange(len(token_ids) + 1)[None],  # it counts the tokens so far
                position_embeddings=self.decoder.rotary_emb(x, position_ids=positions[None]),
            )
        y = self.norm("shared_head.norm", (y[0] if isinstance(y, tuple) else y)[0])
        return self.main.lm_head(y), y


class MultiStreamMtp(_AroundALayer):
    """DeepSeek-V4's: the first layer's attention, which has only a window, and the last layer's experts."""

    RENAMES = (
        (r"^attn\.", "self_attn."),
        (r"^ffn\.", "mlp."),
        (r"^attn_norm", "input_layernorm"),
        (r"^ffn_norm", "post_attention_layernorm"),
        (r"^hc_(attn|ffn)_", r"\1_hc."),
        (r"^hc_head_", "hc_"),
        (r"\.w([qo]_[ab]|kv)\.", r".\1_proj."),
        (r"\.q_norm", ".q_a_norm"),
        (r"attn_sink", "sinks"),
        (r"gate\.bias", "gate.e_score_correction_bias"),
        (r"\.w1\.", ".gate_proj."),
        (r"\.w3\.", ".up_proj."),
        (r"\.w2\.", ".down_proj."),
    )

    def __init__(self, target, config, tensors):
        super().__init__(target, config, tensors, "mtp.0.", like=-1)
        self.layer.self_attn = copy.deepcopy(self.decoder.layers[0].self_attn)

    def features(self, states):
        return states.residuals[-1]

    def run(self, token_ids, features, positions, visible, anchor=None):
        embedded = self.project("e_proj", self.norm("enorm", self.decoder.embed_tokens(token_ids)))
        x = (embedded[:, None] + self.project("h_proj", self.norm("hnorm", features)))[None]
        streams = self.call(
            self.layer,
            x,
            attention_mask={"sliding_attention": self.window_mask(positions, visible)},
            position_ids=positions[None],
            position_embeddings={"main": self.decoder.rotary_emb(x, positions[None], layer_type="main")},
        )
        return self.main.lm_head(self.norm("norm", self.call(self.decoder.hc_head, streams)[0])), streams[0]


class WindowedMtp(_AroundALayer):
    """MiMo-V2's: the last layer's attention, which has a window, and the first layer's dense MLP."""

    RENAMES = (("pre_mlp_layernorm", "post_attention_layernorm"), ("attention_sink_bias", "sinks"))

    def __init__(self, target, config, tensors):
        super().__init__(target, config, tensors, "model.mtp.layers.0.", like=-1)
        self.layer.mlp = copy.deepcopy(self.decoder.layers[0].mlp)

    def features(self, states):
        return states.residuals[-1]

    def run(self, token_ids, features, positions, visible, anchor=None):
        x = self.joined(token_ids, features)
        [y] = self.call(
            self.layer,
            x,
            attention_mask=self.window_mask(positions, visible),
            position_embeddings=self.decoder.rotary_emb(x, positions[None], "sliding_attention"),
        )
        return self.main.lm_head(self.norm("final_layernorm", y)), y


BY_MODEL_TYPE = {
    "deepseek_v32": IndexedMtp,
    "deepseek_v4": MultiStreamMtp,
    "glm_moe_dsa": IndexedMtp,
    "mimo_v2_flash": WindowedMtp,
}
