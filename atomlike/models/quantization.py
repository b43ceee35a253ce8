"""What `quantization_config` says about a checkpoint's weights.

Its settings for activations and for the KV cache are not read.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from atomlike.models.config_fields import ConfigFields


@dataclass(frozen=True)
class Quantization:
    """A stored tensor's dtype gives its format, so `format` and `skipped` are used only for dummy weights."""

    format: Literal["fp8", "mxfp4"]
    block: tuple[int, int] | None = None  # for FP8: how many rows and columns share a scale
    skipped: tuple[str, ...] = ()  # names, globs or "re:" patterns of modules left in 16 bits

    def covers(self, module: str) -> bool:
        """Returns whether `module` is quantized."""

        def matches(pattern: str) -> bool:
            if pattern.startswith("re:"):
                return re.match(pattern[3:], module) is not None
            return fnmatchcase(f".{module}.", f"*.{text_model_name(pattern)}.*")

        return not any(map(matches, self.skipped))


def text_model_name(name: str) -> str:
    """Turns a name from a multimodal checkpoint into the name that a text-only checkpoint would use."""
    return name.replace("language_model.", "", 1)


def read_quantization(config: ConfigFields) -> Quantization | None:
    section = config.section("quantization_config")
    if not section.values:
        return None
    if section.get("quant_method") is None:
        section.refuse("quant_method", ", ".join(_METHODS))
    return _METHODS[section.one_of("quant_method", *_METHODS)](section)


def _block(section: ConfigFields, key: str) -> tuple[int, int] | None:
    sizes = section.items(key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        section.refuse(key, "two sizes, such as [128, 128]")
    return (sizes[0], sizes[1]) if sizes else None


def _skipped(section: ConfigFields) -> tuple[str, ...]:
    key = "modules_to_not_convert|ignored_layers|ignore|exclude"
    patterns = section.items(key, str)
    try:
        for pattern in patterns:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
    except re.error as error:
        section.refuse(key, f"valid regular expressions ({error})")
    return tuple(patterns)


def _fp8(section: ConfigFields) -> Quantization:
    section.one_of("fmt", "e4m3")
    return Quantization("fp8", _block(section, "weight_block_size"), _skipped(section))


def _mxfp4(section: ConfigFields) -> Quantization:
    return Quantization("mxfp4", None, (*_skipped(section), "self_attn"))


def _mixed(schemes: list[Quantization], section: ConfigFields) -> Quantization:
    """Summarizes a config that has several schemes by the first one's format and the first block size."""
    block = next((scheme.block for scheme in schemes if scheme.block), None)
    return Quantization(schemes[0].format, block, _skipped(section))


def _compressed_tensors(section: ConfigFields) -> Quantization:
    def scheme(weights: ConfigFields) -> Quantization:
        weights.one_of("type", "float")
        weights.one_of("symmetric", True)
        if weights.one_of("num_bits", 8, 4) == 4:
            weights.one_of("group_size", 32)
            return Quantization("mxfp4")
        weights.one_of("strategy", "tensor", "channel", "block")
        return Quantization("fp8", _block(weights, "block_structure"))

    formats = ("float-quantized", "naive-quantized", "mxfp4-pack-quantized", "mixed-precision")
    packed = section.one_of("format", *formats) == "mxfp4-pack-quantized"
    section.one_of("transform_config", None, {})
    section.section("sparsity_config").one_of("format", "dense")
    groups = section.section("config_groups")
    schemes = [scheme(groups.section(name).section("weights")) for name in groups.values]
    return _mixed(schemes or [Quantization("mxfp4" if packed else "fp8")], section)


def _quark(section: ConfigFields) -> Quantization:
    def scheme(weight: ConfigFields) -> Quantization:
        if weight.one_of("dtype", "fp8_e4m3", "fp4") == "fp4":
            weight.one_of("group_size", 32)
            weight.one_of("scale_format", "e8m0")
            return Quantization("mxfp4")
        weight.one_of("qscheme", "per_tensor", "per_channel", "per_block")
        return Quantization("fp8", _block(weight, "block_size"))

    if any(step.get("name") == "rotation" for step in section.items("algo_config", dict)):
        section.refuse("algo_config", "algorithms that need no rotation at run time")
    layers = section.section("layer_quant_config")
    scopes = [section.section("global_quant_config"), *map(layers.section, layers.values)]
    return _mixed([scheme(scope.section("weight")) for scope in scopes], section)


_METHODS: dict[str, Callable[[ConfigFields], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}
