"""The CPU's own 12-bit weights, integer and bfloat16 dot products, and the scale search."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from atomlike.errors import ConfigError
from atomlike.models.loader.weight_transforms import as_stack, take_columns
from atomlike.ops import calls
from atomlike.ops.backend import choose
from atomlike.ops.cpu import CpuBackend, supported_isas
from atomlike.ops.cpu.layout import Packer
from atomlike.ops.cpu.quantize import quantize_searched
from atomlike.ops.formats import INT4, INT4_COMPACT, INT8
from atomlike.ops.ops import Ops
from atomlike.ops.weights import Weight


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_ops(isa, **options):
    backend = CpuBackend(3, isa)
    return Ops(torch.device("cpu"), torch.float32, choose(backend), Packer(backend, **options))


@pytest.fixture(scope="module", params=supported_isas())
def ops(request):
    ops = make_ops(request.param)
    ops.pack._pack_bf16 = True  # a build that would be slow at it must still be right
    return ops


def backend_of(ops):
    return ops.choices[calls.Linear][0]


def bits(values):
    return values.view(torch.int32)


def every_finite_bfloat16():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    return values[values.isfinite()][torch.randperm(65280, generator=torch.Generator().manual_seed(0))]


def only_the_last_code(rows, columns):
    """The second panel's codes are all 15, which is also how an escape begins."""
    high = torch.arange(15).repeat_interleave(rows * columns // 15 + 1)[: rows * columns].view(rows, -1) + 48
    high[16:32, :4] = 47
    return (high << 8 | 5).short().view(torch.bfloat16)


MATRICES = {
    "normal": lambda: normal(150, 1157).bfloat16(),
    "every value": lambda: every_finite_bfloat16().view(-1, 255),
    "zeros": lambda: torch.zeros(3, 5, dtype=torch.bfloat16),
    "like an escape": lambda: only_the_last_code(64, 64),
    "a stack": lambda: (normal(3, 20, 70) * torch.tensor([1, 1e-9, 1e9]).view(3, 1, 1)).bfloat16(),
}


@pytest.mark.parametrize("name", MATRICES)
def test_twelve_bits_lose_nothing(ops, name):
    values = MATRICES[name]()
    packed = ops.pack(Weight.plain(values))
    assert packed.encoding == "packed12"
    assert bits(packed.dense()).equal(bits(values.float()))


@pytest.mark.parametrize("rows", [1, 3, 4, 5, 9, 16, 17, 33, 200])
def test_twelve_bits_give_the_products_of_float32_weights(ops, rows):
    values, x, bias = MATRICES["normal"](), normal(rows, 1157, seed=1), normal(150)
    values[::7, ::50] = 1e-12  # escapes
    expected = ops.linear(x, ops.pack(Weight.plain(values.float())), bias)
    in_16_bits = Packer(backend_of(ops), pack_bf16=False)(Weight.plain(values))
    for weight in (ops.pack(Weight.plain(values)), in_16_bits):
        assert bits(ops.linear(x, weight, bias)).equal(bits(expected))


def test_twelve_bits_take_under_four_fifths_and_any_update_fits(ops):
    usual, wild = normal(256, 255).bfloat16(), MATRICES["every value"]()
    packed = ops.pack(Weight.plain(usual))
    size = packed.nbytes
    assert 0.75 < size / usual.nbytes < 0.8
    for values in (wild, usual * 2**20):
        packed.copy_from(Weight.plain(values))
        assert packed.dense().equal(values.float())
    assert packed.nbytes == size


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 5, 30])
def test_a_weight_may_have_one_input(ops, dtype, rows):
    x, values = normal(rows, 1), normal(20, 1, seed=1).to(dtype)
    assert ops.linear(x, ops.pack(Weight.plain(values))).equal(x * values.float().T)


def rounded_to_int8(x, group):
    groups = F.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    size = groups.abs().amax(-1, keepdim=True)
    codes = (groups * (torch.tensor(127.0) / size)).nan_to_num().round()
    return (codes * (size / 127)).flatten(-2)[..., : x.shape[-1]]


def integer_weight(kind):
    """Returns a weight, and how many activations share a scale when they meet it."""
    format = INT8 if kind.startswith("w8a8") else INT4_COMPACT
    weight = quantize_searched(normal(150, 456) * 0.05, format)
    if kind.endswith("cut"):
        return take_columns(weight, slice(48, 408), torch.float32), 16
    if kind == "checkpoint":
        scale, zeros = weight.scale[:, ::4].half(), (normal(150, 4) * 99).byte() % 16
        return replace(weight, format=INT4, scale=scale, zeros=zeros, group=128), 32
    return weight, weight.group


@pytest.mark.parametrize("byte_dots", [True, False])
@pytest.mark.parametrize("kind", ["w8a8", "w8a8 cut", "int4", "int4 cut", "checkpoint"])
def test_integer_products_are_those_of_rounded_activations_in_any_batch(ops, kind, byte_dots, monkeypatch):
    monkeypatch.setattr(backend_of(ops).thread_pool.tuning, "byte_dots", byte_dots)
    weight, group = integer_weight(kind)
    x, bias, packed = normal(210, weight.k, seed=1), normal(150), ops.pack(weight)
    x[:, 5] *= 100
    x[3, 64:200] = 0
    assert packed.dense().equal(weight.dense())
    whole = ops.linear(x, packed, bias)
    expected = F.linear(rounded_to_int8(x, group).double(), weight.dense().double(), bias.double())
    torch.testing.assert_close(whole.double(), expected, rtol=1e-5, atol=1e-5)
    for rows in range(1, 20):
        assert ops.linear(x[7 : 7 + rows], packed, bias).equal(whole[7 : 7 + rows]), rows


@pytest.mark.parametrize("byte_dots", [True, False])
@pytest.mark.parametrize(("format", "bytes"), [(INT8, (-128, 127)), (INT4, (0, 255))])
def test_the_largest_integer_sums_do_not_overflow(ops, format, bytes, byte_dots, monkeypatch):
    monkeypatch.setattr(backend_of(ops).thread_pool.tuning, "byte_dots", byte_dots)
    data = torch.tensor(bytes, dtype=format.dtype)[:, None].repeat(1, 128 // format.values_per_item)
    zeros = torch.tensor([[15, 15], [0, 0]], dtype=torch.uint8) if format is INT4 else None
    weight = Weight(format, data, 2, 128, torch.ones(2, 2), 64, zeros, int8_inputs=True)
    for rows in (1, 10):
        x = torch.tensor([[127.0], [-127.0]]).repeat(rows, 128)
        assert ops.linear(x, ops.pack(weight)).equal(x @ weight.dense().T)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_activation_that_is_not_finite_spoils_only_its_own_row(ops, bad):
    weight, _ = integer_weight("int4")
    x = normal(3, weight.k)
    x[1, 70] = bad
    assert ops.linear(x, ops.pack(weight)).isfinite().sum(1).tolist() == [150, 0, 150]


@pytest.mark.parametrize("format", [INT8, INT4_COMPACT])
def test_integer_experts_round_the_inputs_of_both_products(ops, format):
    gate_up = as_stack(quantize_searched(normal(4 * 128, 192) * 0.1, format), 4)
    down = as_stack(quantize_searched(normal(4 * 192, 64, seed=1) * 0.1, format), 4)
    x, ids, shares = normal(30, 192, seed=2), normal(30, 4, seed=3).topk(2)[1].int(), torch.ones(30, 2)
    silu = calls.Activation()
    out = ops.fused_moe(x, ids, shares, ops.pack(gate_up), ops.pack(down), silu)

    def expert(row, index):
        gate, up = ops.linear(x[row : row + 1], ops.pack(gate_up.select(index))).chunk(2, -1)
        return ops.linear(ops.activate(gate, up, silu), ops.pack(down.select(index)))[0]

    for row in (0, 13, 29):
        assert out[row].equal(sum(expert(row, index) for index in ids[row].tolist()))


@pytest.mark.parametrize("pack_bf16", [True, False])
def test_bfloat16_activations_are_rounded_the_same_in_any_batch(pack_bf16):
    ops = make_ops("auto", pack_bf16=pack_bf16, activation_dtype="bfloat16")
    if not backend_of(ops).native.has_bf16_dot:
        pytest.skip("this CPU lacks AVX-512 BF16")
    values, x = normal(150, 2157).bfloat16(), normal(40, 2157, seed=1)
    packed = ops.pack(Weight.plain(values))
    whole = ops.linear(x, packed)
    torch.testing.assert_close(whole.double(), x.bfloat16().double() @ values.double().T, rtol=0, atol=1e-3)
    for rows in range(1, 20):
        assert ops.linear(x[:rows], packed).equal(whole[:rows]), rows


def test_a_cpu_without_bfloat16_products_says_that_activations_stay_float32(caplog):
    ops = make_ops("portable", activation_dtype="bfloat16")
    assert ops.pack(Weight.plain(normal(4, 4).bfloat16())).inputs == "float32"
    assert "needs AVX-512 BF16" in caplog.text


def error(weight, values):
    return float((weight - values).double().norm() / values.double().norm())


@pytest.mark.parametrize("size", [1e-20, 0.05, 1e20])
def test_the_search_beats_scales_from_the_range(size):
    values = normal(200, 640) * size
    groups = values.unflatten(-1, (-1, 64))
    step = groups.abs().amax(-1, keepdim=True) / 127
    assert error(quantize_searched(values, INT8).dense(), values) < 0.97 * error(
        (groups / step).round() * step, groups
    )
    groups = values.unflatten(-1, (-1, 32))
    low = groups.amin(-1, keepdim=True)
    step = (groups.amax(-1, keepdim=True) - low) / 15
    zero = (-low / step).round()
    plain = (groups / step).round().clamp(-zero, 15 - zero) * step
    assert error(quantize_searched(values, INT4_COMPACT).dense(), values) < 0.97 * error(plain, groups)


@pytest.mark.parametrize("format", [INT8, INT4_COMPACT])
def test_the_search_takes_awkward_rows_and_is_the_same_on_every_cpu(format, monkeypatch):
    values = normal(8, 100).bfloat16()
    values[0], values[1], values[2], values[3, 70] = 0, 0.3, -values[2].abs(), torch.nan
    results = []
    for isa in supported_isas():
        monkeypatch.setenv("ATOMLIKE_CPU_ISA", isa)
        results += [
            quantize_searched(each, format).dense() for each in (values, values.float().T.contiguous().T)
        ]
    assert all(result.nan_to_num(7).equal(results[0].nan_to_num(7)) for result in results)
    assert not results[0][0].any() and results[0][3, 64:96].isnan().all()
    assert all(error(results[0][row], values[row].float()) < 0.12 for row in (1, 2, 4))


def test_four_bits_need_an_even_number_of_inputs():
    with pytest.raises(ConfigError, match=r"even number of inputs.*\[4, 7\]"):
        quantize_searched(normal(4, 7), INT4_COMPACT)
