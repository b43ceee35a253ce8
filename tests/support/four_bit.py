"""Writes checkpoints of random 4-bit weights in each library's layout, and says what their values are."""

import re
from functools import partial

import torch

from tests.models.harness import edited

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
PROJECTIONS = r".*(_proj|_mqa|_qkvz|_ba|\.w[123])\.weight"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}


def compressed(format="pack-quantized", **weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


SCHEMES = {
    "awq": AWQ,
    "gptq": GPTQ,
    "gptq asymmetric": GPTQ | {"sym": False, "group_size": -1},
    "gptq_v2 act-order": GPTQ | {"sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"},
    "compressed": compressed(),
    "compressed act-order": compressed(symmetric=False, actorder="group"),
    "compressed nvfp4": compressed(
        "nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16
    ),
    "modelopt": MODELOPT,
}


def words(codes, order=range(8)):
    """Packs the last axis, eight codes to an int32. `order` says which of the eight each nibble holds."""
    eights = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return sum(eights[..., which] << 4 * nibble for nibble, which in enumerate(order)).int()


def encode(config, n, k, order_seed=0):
    """Returns a module's tensors by the ends of their names, and its values."""
    method, codes = config["quant_method"], torch.randint(16, (n, k))
    settings = config["config_groups"]["group_0"]["weights"] if "config_groups" in config else config
    if method == "modelopt" or settings.get("type") == "float":
        return _nvfp4(method, codes)
    group = k if settings["group_size"] == -1 else settings["group_size"]
    g_idx, shape = torch.arange(k) // group, (n, -(-k // group))
    if act_order := settings.get("desc_act") or settings.get("actorder"):
        g_idx = g_idx[torch.randperm(k, generator=torch.Generator().manual_seed(order_seed))]
    symmetric = method != "awq" and settings.get("sym", settings.get("symmetric", True))
    zeros = torch.full(shape, 8) if symmetric else torch.randint(16, shape)
    scale = (torch.rand(shape) * 0.01 + 0.005).to(torch.bfloat16 if "config_groups" in config else torch.half)
    if method == "awq":
        pack = partial(words, order=(0, 2, 4, 6, 1, 3, 5, 7))
        stored = {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scale.T}
    elif method == "gptq":
        held = zeros if config.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 16
        stored = {"qweight": words(codes).T, "qzeros": words(held.T), "scales": scale.T, "g_idx": g_idx.int()}
    else:
        stored = {"weight_packed": words(codes), "weight_scale": scale, "weight_shape": torch.tensor([n, k])}
        stored |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
        stored |= {"weight_g_idx": g_idx.int()} if act_order else {}
    return stored, (codes - zeros[:, g_idx]) * scale.float()[:, g_idx]


def _nvfp4(method, codes):
    n, k = codes.shape
    data = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8)
    scale, factor = (torch.rand(n, k // 16) * 200 + 100).to(torch.float8_e4m3fn), (torch.rand(()) + 1) * 1e-4
    if method == "modelopt":
        stored = {"weight": data, "weight_scale_2": factor, "input_scale": torch.ones(())}
    else:
        stored = {"weight_packed": data, "weight_global_scale": 1 / factor[None]}
        stored["input_global_scale"] = torch.ones(1)
    return stored | {"weight_scale": scale}, E2M1[codes] * scale.float().repeat_interleave(16, 1) * factor


def quantized(folder, target, config, *, seed=0, order_seed=lambda name: 0, pattern=PROJECTIONS):
    """Copies a checkpoint twice: with random 4-bit projections, and with the same values in float32."""
    torch.manual_seed(seed)
    values = {}

    def store(tensors):
        for name in sorted(name for name in tensors if re.fullmatch(pattern, name)):
            stored, values[name] = encode(config, *tensors.pop(name).shape, order_seed(name))
            tensors.update({name.removesuffix("weight") + end: each for end, each in stored.items()})

    packed = edited(folder, target / "packed", store, quantization_config=config)
    return packed, edited(folder, target / "plain", lambda tensors: tensors.update(values), dtype="float32")
