"""The drafts that an engine should propose, computed from the whole sequence each time."""

import functools
from typing import NamedTuple

import torch

from tests.support.drafters import store
from tests.support.drafters.dspark import DSpark
from tests.support.drafters.eagle3 import Eagle3
from tests.support.drafters.mtp import Mtp
from tests.support.drafters.mtp_by_formula import BY_MODEL_TYPE
from tests.support.drafters.target import target_states


def _mtp(target, config, tensors):
    return BY_MODEL_TYPE.get(config["model_type"], Mtp)(target, config, tensors)


METHODS = {"mtp": _mtp, "eagle3": Eagle3, "dspark": DSpark}


class Drafts(NamedTuple):
    logits: torch.Tensor  # float32 [drafts, draft vocabulary], with DSpark's Markov bias
    token_ids: list[int]  # greedy, in the target's vocabulary
    confidences: torch.Tensor | None  # float32 [drafts], after the sigmoid


@torch.no_grad()
def oracle_drafts(method, target, drafter, token_ids, num_drafts):
    """The target has run all of `token_ids` but the last, which it has just sampled. MTP has no `drafter`."""
    model, token_ids = _model(method, target, drafter or target), list(token_ids)
    features = model.features(target_states(target, token_ids[:-1]))
    return (_block if method == "dspark" else _chain)(model, token_ids, features, num_drafts)


@functools.cache
def _model(method, target, folder):
    return METHODS[method](target, store.read_config(folder), store.read_tensors(folder))


def _chain(model, token_ids, features, num_drafts):
    """The row at position t has token t and the features of t - 1, so position 0 has none."""
    rows, drafts, anchor = [], [], len(features) - 1
    for _ in range(num_drafts):
        positions = torch.arange(1, len(features) + 1)
        causal = positions <= positions[:, None]
        logits, outputs = model.run(torch.tensor(token_ids[1:] + drafts), features, positions, causal, anchor)
        features = torch.cat((features, outputs[-1:]))
        rows.append(logits[-1])
        drafts.append(int(model.vocabulary[logits[-1].argmax()]))
    return Drafts(torch.stack(rows), drafts, None)


def _block(model, token_ids, context, num_drafts):
    rows, chain, confidences = [], token_ids[-1:], []
    for y in model.run(token_ids[-1], context, torch.tensor([len(context)]), num_drafts)[0]:
        logits, confidence = model.heads(y, chain[-1])
        rows.append(logits)
        chain.append(int(model.vocabulary[logits.argmax()]))
        confidences.append(confidence)
    return Drafts(torch.stack(rows), chain[1:], None if confidence is None else torch.stack(confidences))
