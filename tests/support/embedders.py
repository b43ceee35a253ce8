"""Tiny checkpoints as sentence-transformers saves them, and their embeddings according to `transformers`."""

import json
import shutil
from functools import cache

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import oracle_model, tiny

_FLAGS = {"last": "pooling_mode_lasttoken", "mean": "pooling_mode_mean_tokens"}


def write_modules(folder, names, pooling):
    """`names` are the modules that follow the transformer, and `pooling` is the first one's settings."""
    modules = [
        {"idx": i, "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(["Transformer", *names])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


def embedder(folder, family, method, *, normalize=True, headless=False):
    """A copy of `tiny(family)` in `folder`. A `headless` one is saved as a base model."""
    shutil.copytree(tiny(family), folder, dirs_exist_ok=True)
    flags = {flag: name == method for name, flag in _FLAGS.items()}
    write_modules(folder, ["Pooling", "Normalize"] if normalize else ["Pooling"], flags)
    if headless:
        weights = load_file(folder / "model.safetensors")
        bare = {
            name.removeprefix("model."): w.clone() for name, w in weights.items() if "lm_head" not in name
        }
        save_file(bare, folder / "model.safetensors")
        config = folder / "config.json"
        config.write_text(config.read_text().replace("ForCausalLM", "Model"))
    return folder


@cache
def _base_model(family):
    return oracle_model(tiny(family)).model


def oracle_embedding(family, token_ids, method, *, normalize=True, dimensions=None):
    with torch.no_grad():
        hidden = _base_model(family)(torch.tensor([token_ids]), use_cache=False).last_hidden_state[0].numpy()
    vector = (hidden[-1] if method == "last" else hidden.mean(0))[:dimensions]
    return vector / np.linalg.norm(vector) if normalize else vector
