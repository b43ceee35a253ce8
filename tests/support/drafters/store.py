"""Reads checkpoints, and writes them to folders that are shared between tests and runs."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import written_once


def read_config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def read_text_config(folder):
    config = read_config(folder)
    return config.get("text_config", config)


def read_tensors(folder):
    """Weights come as float32, whatever the file holds."""
    stored = load_file(Path(folder) / "model.safetensors")
    return {
        name.removeprefix("language_model."): tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in stored.items()
    }


def embedding_and_head(tensors):
    """A target's two vocabulary matrices, which may be tied."""
    embedding = tensors["model.embed_tokens.weight"]
    return embedding, tensors.get("lm_head.weight", embedding)


def cached(name, inputs, make, copy_of=None):
    """The folder for `make() -> (config, tensors)`, which runs only if `inputs` or this package is new.

    New weights are saved as bfloat16. `copy_of` is a folder to take the rest from, such as a tokenizer.
    """
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))

    def write(folder):
        if copy_of:
            shutil.copytree(copy_of, folder, dirs_exist_ok=True)
        _write(folder, *make())

    return written_once(name, code + json.dumps(inputs, sort_keys=True, default=str).encode(), write)


def _write(folder, config, tensors):
    copied = folder / "model.safetensors"
    dtypes = {name: each.dtype for name, each in load_file(copied).items()} if copied.exists() else {}
    stored = {
        name: tensor.detach().to(dtypes.get(name, torch.bfloat16)) if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
