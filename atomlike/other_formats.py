"""Recognizes, by the names of its files, a model that is not a Hugging Face checkpoint in safetensors."""

import contextlib
import re
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from atomlike.errors import ConfigError

ADAPTER_CONFIG = "adapter_config.json"
QUANTIZE_INSTEAD = (
    "To save memory, --quantization int4, int8 or fp8 quantizes it while loading, and AWQ, GPTQ and FP8 "
    "checkpoints load as they are."
)
_OUR_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# llama.cpp and vLLM name one file of a GGUF repository as owner/name:Q4_K_M, or as owner/name/file.gguf.
_GGUF_ID = re.compile(r"([^/:]+/[^/:]+)(:(UD-)?([IT]?Q\d|B?F16|F32|MXFP4)\w*|[/:].+\.gguf)", re.IGNORECASE)


class OtherFormatError(ConfigError):
    """The model was found, but its files are of a kind that is not read."""


@dataclass(frozen=True)
class OtherFormat:
    patterns: tuple[str, ...]  # of the files that show it
    message: str  # This follows the model's name, and may have {base} for the model that it was made from.

    def error(self, model: str, base: str | None) -> OtherFormatError:
        named = f"its base model, {base}," if base else "the model that it was made from"
        return OtherFormatError(f"model {model!r} {self.message.format(base=named)}")


GGUF = OtherFormat(
    ("*.gguf",),
    f"is in GGUF, llama.cpp's format, which is not read. Serve {{base}} in safetensors. {QUANTIZE_INSTEAD}",
)
OTHER_FORMATS = (
    OtherFormat(
        (ADAPTER_CONFIG,),
        "is a LoRA or other PEFT adapter, and adapters are not applied. Merge it into {base} with PEFT's "
        "merge_and_unload(), save that and the tokenizer with save_pretrained(), and serve the folder.",
    ),
    OtherFormat(
        ("consolidated*.safetensors", "consolidated*.pth"),
        "has only Mistral's or Meta's consolidated format, whose tensors and params.json are not read. Serve "
        "the publisher's copy that has config.json and model*.safetensors, or convert it with the script "
        "that `transformers` has for the model.",
    ),
    OtherFormat(
        ("pytorch_model*.bin",),
        "has its weights only in PyTorch's .bin files, which are pickles and are not read. Load it with "
        "`transformers` and call save_pretrained(), which writes safetensors.",
    ),
    GGUF,
    OtherFormat(("*.onnx",), "is an ONNX export, which is not read. Serve {base} in safetensors."),
)


def refuse_other_formats(
    model: str, files: Collection[str], base_model: Callable[[], str | None], *, needs_weights: bool
) -> None:
    """Raise OtherFormatError if `files` lack what is needed, and show why. `base_model` may be slow."""
    if "config.json" in files and (not needs_weights or any(name in files for name in _OUR_WEIGHTS)):
        return
    for other in OTHER_FORMATS:
        if any(fnmatch(name, pattern) for pattern in other.patterns for name in files):
            raise other.error(model, base_model())


def gguf_repository(model: str) -> str | None:
    """The hub id in a name that picks one of its GGUF files, or None for any other name."""
    return found[1] if (found := _GGUF_ID.fullmatch(model)) else None


_GGUF_SOURCES = (
    "general.base_model.0.repo_url",
    "general.source.repo_url",
    "general.source.huggingface.repository",
)
_GGUF_STRING, _GGUF_ARRAY = 8, 9
_GGUF_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # of the other types
_GGUF_MAX_COUNT = 1 << 16  # The general keys are short, so a longer string or array shows damage.


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix, so the first bytes count too."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(4) == b"GGUF":
            return True
    return path.suffix == ".gguf"


def gguf_base_model(path: Path) -> str | None:
    """The model that a GGUF file's header names as its source, if it does. Only the first keys are read."""
    general = {}
    try:
        with path.open("rb") as file:
            magic, _version, _num_tensors, num_keys = struct.unpack("<4sIQQ", file.read(24))
            for _ in range(num_keys if magic == b"GGUF" else 0):
                if not (key := _gguf_value(file, _GGUF_STRING)).startswith("general."):
                    break
                general[key] = _gguf_value(file, *struct.unpack("<I", file.read(4)))
    except (OSError, ValueError, KeyError, RecursionError, struct.error):
        pass  # The refusal is of use without the name.
    source = next((general[key] for key in _GGUF_SOURCES if general.get(key)), None)
    return source and source.removeprefix("https://huggingface.co/")


def _gguf_value(file: BinaryIO, kind: int) -> str:
    """Read a value. Returns "" for any but a string."""
    if kind not in (_GGUF_STRING, _GGUF_ARRAY):
        file.read(_GGUF_SIZES[kind])
        return ""
    item_kind = struct.unpack("<I", file.read(4))[0] if kind == _GGUF_ARRAY else None
    (count,) = struct.unpack("<Q", file.read(8))
    if count > _GGUF_MAX_COUNT:
        raise ValueError(count)
    if item_kind is None:
        return file.read(count).decode()
    for _ in range(count):
        _gguf_value(file, item_kind)
    return ""
