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
    """A stored tensor's dtype gives its format, so all but `block` is used only for dummy weights."""

    format: Literal["fp8", "mxfp4"]
    block: tuple[int, int] | None = None  # for FP8: how many rows and columns share a scale
    skipped: tuple[str, ...] = ()  # names, globs or "re:" patterns of modules left in 16 bits
    # In a checkpoint of several schemes, a module has the first one whose pattern matches it.
    schemes: tuple[tuple[str, "Quantization"], ...] = ()

    def scheme_of(self, module: str) -> "Quantization | None":
        """Returns how `module` is quantized, or None if it is not."""

        def matches(pattern: str) -> bool:
            if pattern.startswith("re:"):
                return re.match(pattern[3:], module) is not None
            return fnmatchcase(f".{module}.", f"*.{text_model_name(pattern)}.*")

        if any(map(matches, self.skipped)):
            return None
        return next((scheme for pattern, scheme in self.schemes if matches(pattern)), self)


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
    return _patterns(section, "modules_to_not_convert|ignored_layers|ignore|exclude")


def _patterns(section: ConfigFields, key: str) -> tuple[str, ...]:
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


def _mixed(schemes: list[tuple[str, Quantization]], section: ConfigFields) -> Quantization:
    """Joins schemes that each have a pattern of modules. The pattern "*" is for those that no other names."""
    block = next((scheme.block for _, scheme in schemes if scheme.block), None)
    general_last = sorted(schemes, key=lambda named: named[0] == "*")
    return Quantization(schemes[0][1].format, block, _skipped(section), tuple(general_last))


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
    schemes = [
        ("*" if target == "Linear" else target, scheme(group.section("weights")))
        for group in map(groups.section, groups.values)
        for target in _patterns(group, "targets") or ["Linear"]
    ]
    return _mixed(schemes or [("*", Quantization("mxfp4" if packed else "fp8"))], section)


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
    # Quark's keys are globs, in which "re:" means nothing.
    scopes = [(name.removeprefix("re:"), layers.section(name)) for name in layers.values]
    scopes = [("*", section.section("global_quant_config")), *scopes]
    return _mixed([(pattern, scheme(scope.section("weight"))) for pattern, scope in scopes], section)


_METHODS: dict[str, Callable[[ConfigFields], Quantization]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
}
