"""One reading of the drafters' config formats."""


class Settings(dict):
    """A drafter's config.json, with the nested sections lifted to the top."""

    def __init__(self, config):
        super().__init__(config)
        for section in ("transformer_layer_config", "eagle_config", "dflash_config"):
            self.update(config.get(section) or {})

    def taps(self, depth):
        """Each tap as the index of the target's layer that it enters; `depth` is the last layer's output."""
        if "target_layer_ids" in self:
            return [layer + 1 for layer in self["target_layer_ids"]]
        return self.get("eagle_aux_hidden_state_layer_ids") or [2, depth // 2, depth - 3]

    @property
    def taps_the_mix(self):
        """SGLang gives its drafters Kimi-K3's attention-residual mix. The others read the running sum."""
        return "dflash_config" in self

    @property
    def draft_vocab_size(self):
        return self.get("draft_vocab_size", self["vocab_size"])

    @property
    def rope(self):
        """The RoPE settings in the form of `rope_parameters`."""
        rope = self.get("rope_parameters") or {
            "rope_theta": self["rope_theta"],
            **(self["rope_scaling"] or {}),
        }
        return {"rope_type": rope.get("type", "default"), **rope}

    @property
    def dspark_names(self):
        """The names of the context's projection, the context's norm and the final norm."""
        if self["model_type"] == "k3_dspark":
            return "context_proj", "context_norm", "final_norm"
        return "fc", "hidden_norm", "norm"
