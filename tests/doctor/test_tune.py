"""`doctor --tune`, with a timer that has favourites in the place of a card."""

import json
import logging
from dataclasses import astuple, replace

import pytest
import torch

from atomlike import cli
from atomlike.doctor.tune import time_on_card, tune
from atomlike.ops.backend import choose
from atomlike.ops.ops import Ops
from atomlike.ops.reference import REFERENCE
from atomlike.ops.triton import TRITON, cards, launches_for, tuned_tiles
from atomlike.ops.triton.cards import CARDS, Tile, card_of
from atomlike.ops.triton.launch import Launch
from atomlike.ops.triton.product_tiles import dense_product, tile_of
from tests.support import op_cases
from tests.support.devices import CUDA

CARD = CARDS["gfx950"]
OPS = Ops(torch.device("cpu"), torch.bfloat16, choose(TRITON, REFERENCE))


def build(name, device="cpu"):
    return op_cases.build(name, device, torch.bfloat16)


def widths(launches):
    return [each.args["N"] for each in launches if isinstance(each, Launch) and "K" in each.args]


def narrow_is_fast(launches):
    return float(sum(widths(launches)))


def wide_is_fast(launches):
    return 1 / narrow_is_fast(launches)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The file of a card that torch is made to report."""
    properties = type("Properties", (), {"name": "AMD Instinct MI355X", "multi_processor_count": 256})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(cards, "architecture", lambda device: "gfx950")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    yield cards.tuned_tiles_path(torch.device("cuda"))
    cards._real_card.cache_clear()


def a_new_servers_card():
    cards._real_card.cache_clear()
    return card_of(torch.device("cuda"))


@pytest.mark.parametrize("name", ["linear-fp8", "head_linear-own", "experts-own"])
@pytest.mark.parametrize(("timer", "width"), [(narrow_is_fast, 16), (wide_is_fast, 64)])
def test_a_server_takes_the_tiles_that_were_fastest(path, tmp_path, name, timer, width):
    assert tune(OPS, [build(name)], CARD, path, timer).status == "ok"
    assert set(widths(launches_for(build(name), a_new_servers_card()))) == {width}
    assert path.is_relative_to(tmp_path) and "MI355X" in path.name and "triton-3." in path.name


def test_another_models_tiles_stay_and_torchs_products_are_not_timed(path):
    tune(OPS, [build("experts-own")], CARD, path, wide_is_fast)
    before = tuned_tiles.read(path)
    tune(OPS, [build("linear-bfloat16")], CARD, path, wide_is_fast)
    after = tuned_tiles.read(path)
    assert before.items() < after.items() and len(after) == len(before) + 2  # up to 16 rows, and up to 64


@pytest.mark.parametrize(("name", "most"), [("linear-fp8", 4096), ("experts-own", 512 * 6 // 2)])
def test_the_tiles_for_the_largest_steps_are_timed_on_a_large_step(path, name, most):
    call, rows = build(name), set()
    if name == "linear-fp8":  # otherwise torch multiplies it
        call.weight = replace(call.weight, input_format="fp8")

    def timer(launches):
        rows.update(each.args.get("num_tokens", 0) for each in launches if isinstance(each, Launch))
        return 1.0

    tune(OPS, [call], CARD, path, timer)
    assert min(rows - {0}) == 1 and max(rows) == most


def test_noise_and_failures_leave_the_default(path):
    call = build("linear-bfloat16")
    default = tile_of(dense_product(call), CARD)
    times = iter([1.0, 0.99])
    finding = tune(OPS, [replace(call)], CARD, path, lambda launches: next(times))
    assert finding.status == "problem" and "cannot be timed" in finding.detail and not path.exists()
    tune(OPS, [call], CARD, path, lambda launches: 1.0 if widths(launches) == [default.n] else 0.99)
    assert tile_of(dense_product(call), a_new_servers_card()) == default


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b'{"version": 1, "til',
        b'{"version": 0, "tiles": {}}',
        b'{"version": 1, "tiles": {"a": [1]}}',
        b"\xff",
    ],
)
def test_a_damaged_file_is_ignored_with_a_warning(path, contents, caplog):
    path.parent.mkdir()
    path.write_bytes(contents)
    with caplog.at_level(logging.WARNING, "atomlike"):
        assert a_new_servers_card().tuned == {}
    assert f"ignoring the tuned tiles in {path}" in caplog.text
    assert tune(OPS, [build("linear-bfloat16")], CARD, path, wide_is_fast).status == "ok"
    assert json.loads(path.read_text())["tiles"]


def test_a_tile_that_the_kernel_cannot_use_is_passed_over(path):
    product = dense_product(build("linear-fp8"))
    tuned_tiles.add(path, {product.name: astuple(Tile(3, 5, 7))})
    assert tile_of(product, a_new_servers_card()) == tile_of(product, CARD)


def test_a_folder_that_cannot_be_written_is_a_problem(path):
    path.parent.write_text("a file is in the way")
    finding = tune(OPS, [build("linear-bfloat16")], CARD, path, wide_is_fast)
    assert finding.status == "problem" and "TRITON_CACHE_DIR" in finding.fix


def test_it_needs_a_gpu(capsys):
    assert cli.main(["doctor", "--tune", "--device", "cpu"]) == 1
    assert "--tune times kernels, which needs a GPU" in capsys.readouterr().out


@pytest.mark.parametrize("device", [CUDA])
def test_the_real_timer(device, tmp_path):
    ops = replace(OPS, device=torch.device(device))
    finding = tune(
        ops, [build("linear-bfloat16", device)], card_of(ops.device), tmp_path / "a.json", time_on_card
    )
    assert finding.status == "ok" and len(tuned_tiles.read(tmp_path / "a.json")) == 2
