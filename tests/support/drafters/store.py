"""Reads checkpoints, and writes them to folders that are shared between tests and runs."""

import fcntl
import hashlib
import json
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file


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

    Weights are saved as bfloat16. `copy_of` is a folder to take the other files from, such as a tokenizer.
    """
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    key = hashlib.sha256(code + json.dumps(inputs, sort_keys=True, default=str).encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), "atomlike-tiny", f"{name}-{key}")
    folder.parent.mkdir(exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            if copy_of:
                shutil.copytree(copy_of, partial)
            partial.mkdir(exist_ok=True)
            _write(partial, *make())
            partial.rename(folder)
    return folder


def _write(folder, config, tensors):
    stored = {
        name: tensor.detach().bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in tensors.items()
    }
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=1))
