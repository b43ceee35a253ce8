"""Which NIC each rank takes, and what is said when there is none."""

import json
import shutil
import tomllib
from types import SimpleNamespace

import pytest
import torch
import yaml
from packaging.requirements import Requirement

from atomlike.config import make_config
from atomlike.deploy.layout import servers
from atomlike.deploy.recipe import load_recipe
from atomlike.deploy.rehearsal import rehearsal
from atomlike.errors import ConfigError
from atomlike.kv_transfer.rdma import probe, topology
from atomlike.kv_transfer.rdma.selection import select_nics
from tests.support.mooncake import need_mooncake
from tests.support.processes import ROOT
from tests.support.sysfs import Host, eight_rails, mooncake_finds


def transfer(**settings):
    settings = {"kv_role": "kv_producer", "kv_connector": "mooncake", **settings}
    return make_config(model="m", kv_transfer_config=settings).kv_transfer_config


def refusal(root, **settings):
    with pytest.raises(ConfigError, match="needs a usable NIC") as raised:
        select_nics(transfer(protocol="rdma", **settings), root=root)
    return str(raised.value)


def by_gpu(host, **settings):
    return [",".join(select_nics(transfer(**settings), gpu, host.root)) for gpu in host.gpus]


@pytest.fixture
def rails(tmp_path, monkeypatch):
    host = eight_rails(tmp_path)
    mooncake_finds(monkeypatch, host.nics)
    return host


def test_with_no_device_rdma_is_refused_and_the_default_is_tcp(tmp_path, caplog):
    assert "lists no RDMA device (fix: load the NIC's RDMA driver" in refusal(tmp_path)
    assert select_nics(transfer(protocol="tcp"), root=tmp_path) == [] and not caplog.text
    assert select_nics(transfer(), root=tmp_path) == []
    [warning] = caplog.records
    assert warning.levelname == "WARNING" and "over TCP" in caplog.text and "no RDMA device" in caplog.text


def test_the_real_mooncake_does_not_take_a_sysfs_entry_for_a_nic(tmp_path):
    need_mooncake()
    Host(tmp_path).add_nic("absent_0")
    message = refusal(tmp_path)
    assert "absent_0: libibverbs has no verbs provider that works with the ionic driver" in message
    assert "libionic1" in message


def test_usable_nics_are_read_from_mooncakes_topology(tmp_path, monkeypatch):
    need_mooncake()
    host = Host(tmp_path)
    for name in ("rdma0", "rdma1", "rdma2"):
        host.add_nic(name)
    answer = json.dumps({"cpu:0": [["rdma0"], ["rdma2"]], "hip:0": [[], ["rdma0", "rdma2"]]})
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").touch()
    (tmp_path / "mooncake/engine.py").write_text(
        f"class TransferEngine:\n    def get_local_topology(self, names): return {answer!r}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert select_nics(transfer(protocol="rdma"), root=tmp_path) == ["rdma0", "rdma2"]


def test_a_search_that_crashes_or_hangs_is_a_cause(tmp_path, monkeypatch):
    Host(tmp_path).add_nic("ionic_0")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mooncake.py").write_text("import os; os._exit(3)")
    assert "search for NICs ended with status 3" in refusal(tmp_path)
    (tmp_path / "mooncake.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(probe, "TIMEOUT_S", 0.5)
    assert "did not finish within 0.5 s" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("state", "missing", "variable", "cause"),
    [
        ("1: DOWN", None, None, "ionic_0, ionic_1: the port is DOWN, not ACTIVE (fix: bring the link up"),
        ("4: ACTIVE", "sys/class/infiniband_verbs", None, "modprobe ib_uverbs"),
        ("4: ACTIVE", "dev/infiniband", None, "--device /dev/infiniband"),
        ("4: ACTIVE", None, "MC_TE_FILTERS", "left out by MC_TE_FILTERS"),
        ("4: ACTIVE", None, "MC_FORCE_TCP", "MC_FORCE_TCP is set"),
        ("4: ACTIVE", None, None, "Mooncake could not open it"),
    ],
)
def test_each_cause_is_named_with_its_fix(tmp_path, monkeypatch, state, missing, variable, cause):
    host = Host(tmp_path)
    for name in ("ionic_0", "ionic_1"):
        host.add_nic(name, state=state)
    mooncake_finds(monkeypatch, [], with_provider=host.nics)
    if missing:
        shutil.rmtree(tmp_path / missing)
    if variable:
        monkeypatch.setenv(variable, "1")
    assert cause in refusal(tmp_path)


def test_a_device_that_does_not_exist_is_named(rails, caplog):
    message = refusal(rails.root, ib_device="nosuch0")
    assert "nosuch0: ib_device names a device that this host does not have" in message
    assert "name one of ionic_0, ionic_1" in message
    assert select_nics(transfer(ib_device="nosuch0, ionic_2"), root=rails.root) == ["ionic_2"]
    assert caplog.records[0].levelname == "WARNING" and "nosuch0" in caplog.text


def test_each_gpu_takes_the_nic_on_its_switch(rails):
    assert by_gpu(rails) == [f"ionic_{7 - number}" for number in range(8)]


def test_a_gpu_is_known_by_its_address_and_not_by_its_visible_index(rails, monkeypatch):
    card = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x65, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    gpu = topology.gpu_address(torch.device("cuda", 0))  # as under HIP_VISIBLE_DEVICES=6
    assert select_nics(transfer(), gpu, rails.root) == ["ionic_1"]
    assert select_nics(transfer(ib_device={"0": "ionic_7", "6": "mlx5_0"}), gpu, rails.root) == ["mlx5_0"]


def test_a_list_limits_the_choice_and_gpus_spread_over_it(rails):
    chosen = by_gpu(rails, ib_device="ionic_7,ionic_6,ionic_0")
    assert chosen == ["ionic_7", "ionic_6", "ionic_7", "ionic_6", *["ionic_0"] * 4]


def test_gpus_spread_over_equally_near_nics(tmp_path, monkeypatch):
    host = Host(tmp_path)  # A virtual machine shows one flat bus.
    for number in range(8):
        host.add_gpu(number + 1, node=-1)
    for number in range(4):
        host.add_nic(f"rdma{number}", node=-1)
    mooncake_finds(monkeypatch, host.nics)
    assert by_gpu(host) == host.nics * 2


def test_a_gpu_with_a_choice_leaves_another_gpu_its_only_near_nic(tmp_path, monkeypatch):
    host = Host(tmp_path)
    host.add_gpu(1, "pci0000:20")
    host.add_gpu(2, "pci0000:00")
    host.add_nic("rdma0", "pci0000:00")
    host.add_nic("rdma1", "pci0000:10")
    mooncake_finds(monkeypatch, host.nics)
    assert by_gpu(host) == ["rdma1", "rdma0"]


def test_without_a_pci_position_a_rank_gets_every_allowed_nic(rails):
    for gpu in (None, "0000:ee:00.0"):
        assert select_nics(transfer(ib_device="ionic_1,ionic_2"), gpu, rails.root) == ["ionic_1", "ionic_2"]


def test_a_topology_file_for_mooncake_is_left_in_charge(rails, monkeypatch):
    monkeypatch.setenv("MC_CUSTOM_TOPO_JSON", "topology.json")
    assert select_nics(transfer(), rails.gpus[0], rails.root) == sorted(rails.nics)


def test_a_map_gives_each_gpu_exactly_its_nics(rails):
    config = transfer(ib_device={"0": "ionic_0,ionic_1", "0000:15:00.0": "ionic_2"})
    assert select_nics(config, rails.gpus[0], rails.root) == ["ionic_0", "ionic_1"]
    assert select_nics(config, rails.gpus[1], rails.root) == ["ionic_2"]
    assert select_nics(config, None, rails.root) == ["ionic_0", "ionic_1", "ionic_2"]
    with pytest.raises(ConfigError, match=r"no entry for this rank's GPU; add the key 0000:25:00\.0 or 2"):
        select_nics(config, rails.gpus[2], rails.root)


def test_an_empty_map_allows_every_nic(rails):
    assert by_gpu(rails, ib_device={}) == by_gpu(rails)


@pytest.mark.parametrize("ib_device", [{"gpu0": "rdma0"}, {"01": "rdma0"}, {"0": " ,"}, ["rdma0"]])
def test_a_malformed_ib_device_is_refused(ib_device):
    with pytest.raises(ConfigError, match="ib_device"):
        transfer(ib_device=ib_device)


def recipe_with(folder, prefill, decode=None):
    """A shipped recipe whose roles have these settings in place of `protocol: rdma`."""
    text = (ROOT / "recipes/mi355x/deepseek-r1-2p1d.yaml").read_text()
    document = yaml.safe_load(text)
    for role, settings in (("prefill", prefill), ("decode", prefill if decode is None else decode)):
        own = {"kv-transfer-config": {"kv_connector": "mooncake", **settings}}
        document["roles"][role]["flags"] = document["roles"][role]["flags"] | own
    (folder / "pair.yaml").write_text(yaml.safe_dump(document))
    return load_recipe(folder / "pair.yaml")


@pytest.mark.parametrize("ib_device", ["rdma0,rdma1", {"0": "rdma0", "0000:15:00.0": "rdma1,rdma2"}])
def test_a_recipe_passes_ib_device_on_and_a_rehearsal_drops_it(tmp_path, ib_device):
    recipe = recipe_with(tmp_path, {"ib_device": ib_device})
    words = servers(recipe, "127.0.0.1")[0].args
    assert json.loads(words[words.index("--kv-transfer-config") + 1])["ib_device"] == ib_device
    small = rehearsal(recipe, tmp_path).engine_config("decode").kv_transfer_config
    assert (small.protocol, small.ib_device) == ("tcp", "")


def test_a_recipe_refuses_a_bad_key_and_protocols_that_may_differ(tmp_path):
    with pytest.raises(ConfigError, match=r"ib_device\.gpu0: expected a GPU's number, or its PCI address"):
        recipe_with(tmp_path, {"ib_device": {"gpu0": "rdma0"}})
    with pytest.raises(ConfigError, match="protocol is 'auto' here, but 'tcp' for prefill"):
        recipe_with(tmp_path, {"protocol": "tcp"}, {})
    recipe = recipe_with(tmp_path, {"protocol": "rdma"}, {})
    assert recipe.engine_config("decode").kv_transfer_config.protocol == "auto"


def test_the_rocm_extra_excludes_the_wheel_that_cannot_cross_hosts():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    [wheel] = map(Requirement, extras["mooncake-rocm"])
    assert list(wheel.specifier.filter(["0.3.13", "0.3.13.post1", "0.3.14"])) == ["0.3.14"]
