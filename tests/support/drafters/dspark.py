"""DSpark: a block of mask tokens attends to itself and to the projected taps of the context."""

import torch

from tests.support.drafters.layers import Drafter


class DSpark(Drafter):
    def features(self, states):
        projection, norm, _ = self.c.dspark_names
        return self.norm(norm, self.project(projection, self.joined_taps(states)))

    def run(self, anchor_ids, context, anchors, width):
        """[anchors, width, hidden] after the final norm: a block at each of the positions `anchors`.

        A block sees the context before its anchor, all of its own rows, and no other block.
        """
        token_ids = torch.full((len(anchors), width), self.c["mask_token_id"])
        token_ids[:, 0] = anchor_ids
        before, start = torch.arange(len(context)), anchors.repeat_interleave(width)[:, None]
        positions = torch.cat((before, (anchors[:, None] + torch.arange(width)).flatten()))
        visible = torch.cat((before < start, start == start.T), 1)
        y = self.embedding[token_ids.flatten()]
        for index in range(self.c["num_hidden_layers"]):
            layer = f"layers.{index}"
            x = torch.cat((context, self.norm(f"{layer}.input_layernorm", y)))
            y = y + self.attention(layer, x, positions, visible)
            y = y + self.mlp(layer, y)
        return self.norm(self.c.dspark_names[2], y).unflatten(0, (-1, width))

    def heads(self, y, previous_ids):
        """The logits and the confidence (or None) of rows `y`, given the token before each one's draft."""
        logits = y @ self.head.T
        if self.c["markov_rank"]:
            assert self.c["markov_head_type"] == "vanilla"
            previous = self.tensors["markov_head.markov_w1.weight"][previous_ids]
            logits = logits + self.project("markov_head.markov_w2", previous)
            if self.c.get("confidence_head_with_markov"):
                y = torch.cat((y, previous), -1)
        if not self.c["enable_confidence_head"]:
            return logits, None
        return logits, self.project("confidence_head.proj", y).sigmoid()[..., 0]
