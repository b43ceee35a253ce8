"""What `quantization_config` says about a checkpoint's weights.

Of its settings for activations only the number format is read, because their scales are always found at run
time. Its settings for the KV cache are not read.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Literal

from atomlike import hub
from atomlike.errors import ConfigError
from atomlike.models.config_fields import ConfigFields

if TYPE_CHECKING:  # reading a config loads no torch
    from atomlike.ops.rounding import InputFormat

# Dummy experts are stacks, while a checkpoint's patterns may name the modules of single experts.
_IN_ONE_EXPERT = {
    "gate_up_proj": ("0.gate_up_proj", "0.gate_proj", "0.w1"),
    "down_proj": ("0.down_proj", "0.w2"),
}


@dataclass(frozen=True)
class Quantization:
    """The stored tensors show which modules are quantized, and tell the float formats apart.

    So `skipped`, and `format` other than "int4", matter only for dummy weights.
    """

    format: Literal["fp8", "mxfp4", "nvfp4", "int4"]
    block: tuple[int, int] | None = None  # for FP8: how many rows and columns share a scale
    skipped: tuple[str, ...] = ()  # names, globs or "re:" patterns of modules left in 16 bits
    # In a checkpoint of several schemes, a module has the first one whose pattern matches it.
    schemes: tuple[tuple[str, "Quantization"], ...] = ()
    only_listed: bool = False  # whether a module that no scheme's pattern matches is left in 16 bits
    inputs: "InputFormat | None" = None  # what the activations are meant to be rounded to
    # The rest is for INT4. "gptq" and "gptqmodel" are GPTQ's first version, as two libraries write it.
    layout: Literal["awq", "gptq", "gptqmodel", "gptq_v2", "compressed-tensors"] | None = None
    group: int = 0  # how many inputs share a scale; 0 means all
    symmetric: bool = True  # whether every zero point is 8
    act_order: bool = False  # whether `g_idx` gives each input's group

    def has_format(self, format: str) -> bool:
        return format in (self.format, *(scheme.format for _, scheme in self.schemes))

    def scheme_of(self, module: str) -> "Quantization | None":
        """Returns how `module` is quantized, or None if it is not."""
        if any(_matches(pattern, module) for pattern in self.skipped):
            return None
        rest = None if self.only_listed else self
        return next((scheme for pattern, scheme in self.schemes if _matches(pattern, module)), rest)

    def inputs_of(self, module: str, format: str) -> "InputFormat | None":
        """Returns what the inputs of a module that is stored in `format` are meant to be rounded to."""
        schemes = [
            (pattern, each) for pattern, each in self.schemes or (("*", self),) if each.format == format
        ]
        rest = schemes[0][1].inputs if schemes else None
        return next((scheme.inputs for pattern, scheme in schemes if _matches(pattern, module)), rest)

    def with_mxfp8_inputs(self) -> "Quantization":
        """For a model that was trained with them. It applies to MXFP4 weights that have no such setting."""
        schemes = tuple((pattern, scheme.with_mxfp8_inputs()) for pattern, scheme in self.schemes)
        inputs = self.inputs or ("mxfp8" if self.format == "mxfp4" else None)
        return replace(self, schemes=schemes, inputs=inputs)

    def int4_scheme(self, module: str) -> "Quantization | None":
        """Returns the scheme of a module that is stored as packed integers, or None if none fits."""
        schemes = [(pattern, scheme) for pattern, scheme in self.schemes if scheme.format == "int4"]
        rest = self if self.format == "int4" else schemes[0][1] if schemes else None
        return next((scheme for pattern, scheme in schemes if _matches(pattern, module)), rest)


def _matches(pattern: str, module: str) -> bool:
    block, _, stack = module.partition(".experts.")
    names = [module, *(f"{block}.experts.{name}" for name in _IN_ONE_EXPERT.get(stack, ()))]
    if not pattern.startswith("re:"):
        return any(fnmatchcase(f".{name}.", f"*.{text_model_name(pattern).strip('.')}.*") for name in names)
    if "language_model" in pattern:  # A multimodal checkpoint has this before or after "model.".
        names = [
            *(f"language_model.{name}" for name in names),
            *(name.replace("model.", "model.language_model.", 1) for name in names),
        ]
    return any(re.match(pattern[3:], name) for name in names)


def text_model_name(name: str) -> str:
    """Turns a name from a multimodal checkpoint into the name that a text-only checkpoint would use."""
    return name.replace("language_model.", "", 1)


def read_quantization(config: ConfigFields) -> Quantization | None:
    section = config.section("quantization_config")
    if not section.values:
        in_file = config.section(hub.QUANT_FILE_KEY).values
        return _modelopt(ConfigFields(in_file, file=hub.QUANT_FILE)) if in_file else None
    if section.get("quant_method") is None and section.get("quant_algo|quantization") is not None:
        return _modelopt(section)
    if section.get("quant_method") is None:
        section.refuse("quant_method", ", ".join(_METHODS))
    return _METHODS[section.one_of("quant_method", *_METHODS)](section)


def _block(section: ConfigFields, key: str) -> tuple[int, int] | None:
    sizes = section.items(key, int)
    if sizes and (len(sizes) != 2 or min(sizes) < 1):
        section.refuse(key, "two sizes, such as [128, 128]")
    return (sizes[0], sizes[1]) if sizes else None


def _skipped(section: ConfigFields) -> tuple[str, ...]:
    return _patterns(section, "modules_to_not_convert|ignored_layers|ignore|exclude|exclude_modules")


def _patterns(section: ConfigFields, key: str) -> tuple[str, ...]:
    return _valid_patterns(section, key, section.items(key, str))


def _valid_patterns(section: ConfigFields, key: str, patterns: list[str]) -> tuple[str, ...]:
    try:
        for pattern in patterns:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
    except re.error as error:
        section.refuse(key, f"valid regular expressions ({error})")
    return tuple(patterns)


def _fp8(section: ConfigFields) -> Quantization:
    section.one_of("fmt", "e4m3", "float8_e4m3fn")
    return Quantization("fp8", _block(section, "weight_block_size"), _skipped(section), inputs="fp8")


def _mxfp8(section: ConfigFields) -> Quantization:
    """MXFP8 is FP8 with an E8M0 scale for every 32 inputs of a row. Its inputs are not rounded."""
    section.one_of("weight_block_size", [1, 32])
    return Quantization("fp8", (1, 32), _skipped(section))


def _mxfp4(section: ConfigFields) -> Quantization:
    """This method says nothing of activations. AITER rounds gpt-oss's in large steps, to 8 bits or to 4."""
    return Quantization("mxfp4", None, (*_skipped(section), "self_attn"), inputs="mxfp8")


def _with_inputs(scheme: Quantization, float_bits: object) -> Quantization:
    """`float_bits` is the width of the activations, if they are floats. Other pairs keep 16 bits."""
    if scheme.format == "fp8" and float_bits == 8:
        return replace(scheme, inputs="fp8")
    if scheme.format == "mxfp4" and float_bits in (4, 8):
        return replace(scheme, inputs="mxfp4" if float_bits == 4 else "mxfp8")
    return scheme


def _mixed(schemes: list[tuple[str, Quantization]], section: ConfigFields) -> Quantization:
    """Joins schemes that each have a pattern of modules. The pattern "*" is for those that no other names."""
    block = next((scheme.block for _, scheme in schemes if scheme.block), None)
    general_last = sorted(schemes, key=lambda named: named[0] == "*")
    return replace(schemes[0][1], block=block, skipped=_skipped(section), schemes=tuple(general_last))


def _group(section: ConfigFields, key: str, default: int | None = None) -> int:
    """Returns 0 for a group size of -1, which means a whole row."""
    size = section.get(key, default)
    if type(size) is not int or not (size == -1 or (0 < size < 2**31 and size % 8 == 0)):
        section.refuse(key, "a multiple of 8, or -1")
    return max(size, 0)


def _awq(section: ConfigFields) -> Quantization:
    section.one_of("bits|w_bit", 4)
    for key in ("version", "format", "checkpoint_format"):
        section.one_of(key, "gemm", "GEMM")
    if section.get("backend") == "llm-awq":
        section.refuse("backend", "those that read AutoAWQ's GEMM layout")
    section.one_of("zero_point", True)
    group = _group(section, "group_size|q_group_size", 128)
    return Quantization("int4", None, _skipped(section), layout="awq", group=group, symmetric=False)


def _gptq(section: ConfigFields) -> Quantization:
    layout = section.one_of("checkpoint_format|format", "gptq", "gptq_v2")
    section.one_of("is_marlin_format", False)
    section.one_of("pack_dtype", "int32")
    section.one_of("rotation", None)
    meta = section.section("meta")
    if layout == "gptq" and "gptqmodel" in str(meta.get("quantizer")):
        layout = "gptqmodel"

    def scheme(fields: ConfigFields) -> Quantization:
        fields.one_of("bits", 4)
        # With static groups, the order of rounding leaves each input in its own group.
        act_order = fields.flag("desc_act") and not (
            fields.flag("static_groups") or meta.flag("static_groups")
        )
        group, symmetric = _group(fields, "group_size", 128), fields.flag("sym", True)
        return Quantization("int4", layout=layout, group=group, symmetric=symmetric, act_order=act_order)

    # A key of `dynamic` is a regular expression. After "-:" it skips modules, and otherwise it has overrides.
    dynamic = section.section("dynamic")
    patterns = [f"re:{key.removeprefix('-:').removeprefix('+:')}" for key in dynamic.values]
    general, skipped, schemes = scheme(section), [], []
    for key, pattern in zip(dynamic.values, _valid_patterns(section, "dynamic", patterns), strict=True):
        if key.startswith("-:"):
            skipped.append(pattern)
        else:
            overrides = _entry(dynamic, key)
            schemes.append((pattern, scheme(overrides.with_defaults(**section.values))))
    return replace(general, skipped=(*skipped, *_skipped(section)), schemes=tuple(schemes))


def _entry(section: ConfigFields, key: str) -> ConfigFields:
    """Like `section`, for a key that is a pattern, in which "|" does not part several spellings."""
    if not isinstance(section.values[key], Mapping):
        raise ConfigError(f"{section.file}: {section.path}{key} must be an object")
    return ConfigFields(section.values[key], f"{section.path}{key}.", section.file)


def _modelopt(section: ConfigFields) -> Quantization | None:
    if section.get("quantization") is not None:
        section = section.section("quantization")

    def scheme(fields: ConfigFields, *others: str) -> Quantization:
        algorithm = fields.get("quant_algo")
        if algorithm in ("NVFP4", "W4A16_NVFP4"):
            fields.one_of("group_size", 16)
            return Quantization("nvfp4")
        if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"):
            known = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", *others)
            fields.refuse("quant_algo", ", ".join(known))
        return (
            Quantization("fp8", (128, 128)) if algorithm == "FP8_PB_WO" else Quantization("fp8", inputs="fp8")
        )

    if section.get("quant_algo") is None and section.get("kv_cache_quant_algo|kv_cache_scheme"):
        return None
    if section.get("quant_algo") != "MIXED_PRECISION":
        return replace(scheme(section, "MIXED_PRECISION"), skipped=_skipped(section))
    layers = section.section("quantized_layers")
    if not layers.values:
        section.refuse("quantized_layers", "the format of each quantized module")
    # A layer's experts share one format, so one pattern stands for them all.
    schemes = {
        re.sub(r"(?<=\.experts)\..*", "", name): scheme(_entry(layers, name)) for name in layers.values
    }
    return replace(_mixed(list(schemes.items()), section), only_listed=True)


def _compressed_tensors(section: ConfigFields) -> Quantization:
    def scheme(group: ConfigFields) -> Quantization:
        weights, format = group.section("weights"), group.one_of("format", stated, *_COMPRESSED_FORMATS)
        if weights.one_of("type", "int" if format == "pack-quantized" else "float", "int") == "int":
            if format not in ("pack-quantized", "mixed-precision"):
                weights.refuse("type", '"float", or "int" in the format "pack-quantized"')
            return _packed_int4(weights)
        weights.one_of("symmetric", True)
        if weights.one_of("num_bits", 8, 4) == 4:
            sizes = {"mxfp4-pack-quantized": (32,), "nvfp4-pack-quantized": (16,)}.get(format, (32, 16))
            return Quantization("mxfp4" if weights.one_of("group_size", *sizes) == 32 else "nvfp4")
        weights.one_of("strategy", "tensor", "channel", "block")
        return Quantization("fp8", _block(weights, "block_structure"))

    def float_bits(group: ConfigFields) -> object:
        inputs = group.section("input_activations")
        return inputs.get("num_bits", 8) if inputs.get("type") == "float" else None

    stated = section.one_of("format", *_COMPRESSED_FORMATS)
    section.one_of("transform_config", None, {})
    section.section("sparsity_config").one_of("format", "dense")
    groups = section.section("config_groups")
    schemes = [
        ("*" if target == "Linear" else target, _with_inputs(scheme(group), float_bits(group)))
        for group in map(groups.section, groups.values)
        for target in _patterns(group, "targets") or ["Linear"]
    ]
    if not schemes and stated == "pack-quantized":
        section.refuse("config_groups", "at least one group")
    # A target may also be the name of a class, which does not say what modules it covers.
    names_a_class = any(re.fullmatch(r"[A-Z]\w*", target) for target, _ in schemes)
    mixed = _mixed(schemes or [("*", Quantization(_COMPRESSED_FORMATS[stated]))], section)
    return replace(mixed, only_listed=not names_a_class)


def _packed_int4(weights: ConfigFields) -> Quantization:
    weights.with_defaults(num_bits=8).one_of("num_bits", 4)
    by_group = weights.one_of("strategy", None, "group", "channel") == "group"
    group = _group(weights, "group_size", None if by_group else -1)
    # The order "weight", also called "static", leaves each input in its own group.
    order = weights.one_of("actorder", None, False, "weight", "static", True, "group", "dynamic")
    return Quantization(
        "int4",
        layout="compressed-tensors",
        group=group,
        symmetric=weights.flag("symmetric", True),
        act_order=order in (True, "group", "dynamic"),
    )


def _quark(section: ConfigFields) -> Quantization:
    def scheme(weight: ConfigFields) -> Quantization:
        if weight.one_of("dtype", "fp8_e4m3", "fp4") == "fp4":
            weight.one_of("group_size", 32)
            weight.one_of("scale_format", "e8m0")
            return Quantization("mxfp4")
        weight.one_of("qscheme", "per_tensor", "per_channel", "per_block")
        return Quantization("fp8", _block(weight, "block_size"))

    def with_inputs(scope: ConfigFields) -> Quantization:
        inputs = scope.get("input_tensors")  # a list describes rounding in several stages
        dtype = inputs.get("dtype") if isinstance(inputs, Mapping) else None
        return _with_inputs(scheme(scope.section("weight")), {"fp8_e4m3": 8, "fp4": 4}.get(str(dtype)))

    if any(step.get("name") == "rotation" for step in section.items("algo_config", dict)):
        section.refuse("algo_config", "algorithms that need no rotation at run time")
    layers = section.section("layer_quant_config")
    # Quark's keys are globs, in which "re:" means nothing.
    scopes = [(name.removeprefix("re:"), layers.section(name)) for name in layers.values]
    scopes = [("*", section.section("global_quant_config")), *scopes]
    return _mixed([(pattern, with_inputs(scope)) for pattern, scope in scopes], section)


_COMPRESSED_FORMATS: dict[str, Literal["fp8", "mxfp4", "nvfp4", "int4"]] = {
    "float-quantized": "fp8",
    "naive-quantized": "fp8",
    "mxfp4-pack-quantized": "mxfp4",
    "nvfp4-pack-quantized": "nvfp4",
    "pack-quantized": "int4",
    "mixed-precision": "fp8",
}
_METHODS: dict[str, Callable[[ConfigFields], Quantization | None]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "awq": _awq,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}
