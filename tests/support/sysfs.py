"""The files under /sys and /dev that a host with GPUs and RDMA NICs has, built in a folder."""

from atomlike.kv_transfer.rdma import nics
from atomlike.kv_transfer.rdma.probe import Probe


class Host:
    def __init__(self, root):
        self.root, self.gpus, self.nics = root, [], []

    def _write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")

    def _link(self, path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)

    def _pci_device(self, bridges, address, node, vendor):
        folder = self.root / "sys/devices" / bridges / address
        for name, value in {"numa_node": node, "vendor": vendor, "device": "0x75a3"}.items():
            self._write(folder / name, value)
        self._link(self.root / "sys/bus/pci/devices" / address, folder)
        return folder

    def add_gpu(self, bus, bridges="pci0000:00", node=0):
        self.gpus.append(f"0000:{bus:02x}:00.0")
        self._pci_device(bridges, self.gpus[-1], node, "0x1002")

    def add_nic(self, name, bridges="pci0000:00", node=0, state="4: ACTIVE"):
        number = len(self.nics)
        device = self._pci_device(bridges, f"0001:{number:02x}:00.0", node, "0x1dd8")
        folder, driver = device / "infiniband" / name, self.root / "sys/bus/pci/drivers/ionic"
        driver.mkdir(parents=True, exist_ok=True)
        self._write(folder / "ports/1/state", state)
        self._link(folder / "device", device)
        self._link(device / "driver", driver)
        self._link(self.root / "sys/class/infiniband" / name, folder)
        self._write(self.root / f"sys/class/infiniband_verbs/uverbs{number}/ibdev", name)
        self._write(self.root / f"dev/infiniband/uverbs{number}", "")
        self.nics.append(name)


def eight_rails(root):
    """Eight GPUs that each share a switch with one NIC, and a management NIC. As on real hosts, the NICs'
    names are not in the GPUs' order: GPU n is beside ionic_(7 - n)."""
    host = Host(root)
    host.add_nic("mlx5_0", "pci0000:f0")
    for number in range(8):
        switch = f"pci0000:{number}0/0000:{number}0:01.1/0000:{number}1:00.0"
        host.add_gpu(16 * number + 5, f"{switch}/0000:{number}2:00.0", node=number // 4)
        host.add_nic(f"ionic_{7 - number}", f"{switch}/0000:{number}2:01.0", node=number // 4)
    return host


def mooncake_finds(monkeypatch, usable, with_provider=()):
    """Stand in for Mooncake's search, which succeeds only on real NICs."""
    answer = Probe(list(usable), [*usable, *with_provider])
    monkeypatch.setattr(nics, "probe", lambda: answer)
