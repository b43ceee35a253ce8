"""Drafters that have mostly memorised a few of the target's answers, so that a test sees acceptances."""

import collections

import torch
import torch.nn.functional as F

from tests.support.drafters import store
from tests.support.drafters.formats import tiny_drafter, tiny_mtp, vocabulary_maps
from tests.support.drafters.oracle import METHODS
from tests.support.drafters.target import target_states

# Training stops when this share of the drafts would be accepted, which leaves some to be rejected.
ACCEPTANCE = 0.7
_MAX_STEPS = 400
_LEARNING_RATE = 6e-3
# Random logits lie close together. Scaling them in the loss spares the steps that would spread them out.
_SHARPNESS = 4.0
# These stay as they are: some are copies of the target's, and a Markov head could memorise token pairs.
_FROZEN = ("embed_tokens", "lm_head", "markov_head", "e_score_correction_bias")


def trained_drafter(kind, target, sequences, prompt_len, num_drafts):
    """`tiny_drafter`, trained to draft what follows the first `prompt_len` tokens of each of `sequences`.

    DSpark's drafts depend on the width of its block, so run it with this `num_drafts`.
    """
    start, sequences = tiny_drafter(kind, target), [list(sequence) for sequence in sequences]

    def make():
        config, tensors = store.read_config(start), store.read_tensors(start)
        if "d2t" in tensors:
            vocab_size = len(tensors["t2d"])
            counts = collections.Counter(token for each in sequences for token in each[prompt_len:])
            commonest = sorted(range(vocab_size), key=lambda token: -counts[token])
            tensors |= vocabulary_maps(commonest[: len(tensors["d2t"])], vocab_size)
        _train(kind.partition("_")[0], target, config, tensors, sequences, prompt_len, num_drafts)
        return config, tensors

    return store.cached(f"{kind}-trained", [start, sequences, prompt_len, num_drafts], make)


def trained_mtp(family, sequences, prompt_len, num_drafts=3):
    """`tiny_mtp` with its MTP layer trained likewise. The other weights are those of `tiny(family)`."""
    start, sequences = tiny_mtp(family), [list(sequence) for sequence in sequences]

    def make():
        config, tensors = store.read_config(start), store.read_tensors(start)
        _train("mtp", start, config, tensors, sequences, prompt_len, num_drafts)
        return config, tensors

    inputs = [start, sequences, prompt_len, num_drafts]
    return store.cached(f"{family}-mtp-trained", inputs, make, copy_of=start)


@torch.enable_grad()
def _train(method, target, config, tensors, sequences, prompt_len, num_drafts):
    """Changes `tensors` in place."""
    model = METHODS[method](target, config, tensors)
    weights = [
        tensor.requires_grad_()
        for name, tensor in model.tensors.items()
        if tensor.is_floating_point() and not any(part in name for part in _FROZEN)
    ]
    optimizer = torch.optim.Adam(weights, _LEARNING_RATE, betas=(0.8, 0.95))
    examples = [
        (torch.tensor(each), target_states(target, each[:-1]))
        for each in sequences
        if len(each) > prompt_len + 1
    ]
    for _ in range(_MAX_STEPS):
        scores = [_score(method, model, *example, prompt_len, num_drafts) for example in examples]
        loss, accepted, drafted = map(sum, zip(*scores, strict=True))
        if accepted >= ACCEPTANCE * drafted:
            return
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    raise AssertionError(f"only {accepted} of {drafted} drafts are accepted: give fewer or shorter sequences")


def _score(method, model, token_ids, states, prompt_len, num_drafts):
    """The loss, the accepted drafts and all drafts, with each generated token but the last as an anchor."""
    anchors = torch.arange(prompt_len, len(token_ids) - 1)
    positions = anchors[:, None] + torch.arange(num_drafts)  # [anchors, drafts]
    padded = F.pad(token_ids, (0, num_drafts))
    previous, wanted, inside = padded[positions], padded[positions + 1], positions + 1 < len(token_ids)
    features = model.features(states)
    if method == "dspark":
        logits, confidences = model.heads(model.run(previous[:, 0], features, anchors, num_drafts), previous)
    else:
        logits, confidences = _chains(model, token_ids, features, positions, previous), None
    labels = (model.vocabulary == wanted[..., None]) & inside[..., None]
    loss = -(_SHARPNESS * logits).log_softmax(-1)[labels].sum()
    correct = (model.vocabulary[logits.argmax(-1)] == wanted) & inside
    if confidences is not None:
        loss = loss + F.binary_cross_entropy(confidences[inside], correct[inside].float(), reduction="sum")
    return loss, int(correct.cumprod(1).sum()), int(inside.sum())


def _chains(model, token_ids, features, positions, previous):
    """[anchors, drafts, draft vocabulary]: every anchor's passes at once, each fed the right token."""
    anchors = positions[:, 0]
    row_ids, row_positions = token_ids[1:], torch.arange(1, len(token_ids))
    # A row of the first pass is shared and has owner 0. A later one belongs to its anchor.
    owners, last, drafts = torch.zeros_like(row_positions), anchors - 1, []
    for step in range(positions.shape[1]):
        shared = (owners == 0) & (row_positions <= torch.where(owners == 0, row_positions, owners)[:, None])
        own = (owners == owners[:, None]) & (row_positions <= row_positions[:, None])
        logits, outputs = model.run(row_ids, features, row_positions, shared | own)
        drafts.append(logits[last])
        if step + 1 < positions.shape[1]:
            features, last = torch.cat((features, outputs[last])), len(owners) + torch.arange(len(anchors))
            row_ids = torch.cat((row_ids, previous[:, step + 1]))
            row_positions = torch.cat((row_positions, positions[:, step + 1]))
            owners = torch.cat((owners, anchors))
    return torch.stack(drafts, 1)
