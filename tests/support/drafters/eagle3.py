"""EAGLE3: one causal layer over a token and the features of the token before it."""

import torch

from tests.support.drafters.layers import Drafter


class Eagle3(Drafter):
    def features(self, states):
        return self.project("fc", self.joined_taps(states))

    def run(self, token_ids, features, positions, visible, anchor=None):
        """Each row's logits, and the features that it gives to the next pass."""
        assert self.c["num_hidden_layers"] == 1
        layer = "midlayer" if "midlayer.hidden_norm.weight" in self.tensors else "layers.0"
        tokens = self.norm(f"{layer}.input_layernorm", self.embedding[token_ids])
        normed = self.norm(f"{layer}.hidden_norm", features)
        y = normed if self.c.get("norm_before_residual") else features
        y = y + self.attention(layer, torch.cat((tokens, normed), -1), positions, visible)
        y = y + self.mlp(layer, y)
        final = self.norm("norm", y)
        return final @ self.head.T, final if self.c.get("norm_output") else y
