"""The hidden states of a target, from `transformers` or, for Kimi-K3, from the slow forward."""

import functools
from typing import NamedTuple

import torch

from tests.support import kimi_k3
from tests.support.drafters import store


class States(NamedTuple):
    """All are float32 [tokens, hidden], except that DeepSeek-V4's residuals are [tokens, streams, hidden]."""

    residuals: list  # entering each layer, and then leaving the last
    mixes: list  # what is read at those places, which differs only under attention residuals
    final: torch.Tensor  # after the final norm


@functools.cache
def hf_model(folder):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    return model.requires_grad_(False)


@torch.no_grad()
def target_states(folder, token_ids):
    if store.read_config(folder)["model_type"] == "kimi_k3":
        sums, mixes, final, _ = kimi_k3.forward(folder, list(token_ids))
        return States([each.float() for each in sums], [each.float() for each in mixes], final.float())
    # `output_hidden_states` would give the last layer's output only after the final norm.
    decoder, residuals = hf_model(folder).get_decoder(), []
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[0][0]))
        for module in (*decoder.layers, getattr(decoder, "hc_head", decoder.norm))
    ]
    try:
        final = decoder(torch.tensor([token_ids]), use_cache=False).last_hidden_state[0]
    finally:
        for hook in hooks:
            hook.remove()
    return States(residuals, residuals, final)
