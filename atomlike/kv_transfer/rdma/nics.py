"""The RDMA NICs that a transport can use on this host, and a cause and a fix for each one that it cannot.

Mooncake alone decides what it can use, and the files under /sys and /dev only explain its refusals. MoRI
cannot be asked, so for MoRI those files decide.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from atomlike import envs
from atomlike.kv_transfer.rdma.probe import Probe, probe


@dataclass(frozen=True)
class NicFault:
    cause: str
    fix: str


@dataclass(frozen=True)
class NicSurvey:
    usable: list[str]
    faults: list[NicFault]  # This is never empty if no NIC is usable.

    def explain(self) -> str:
        return "; ".join(f"{fault.cause} (fix: {fault.fix})" for fault in self.faults)


def split_names(names: str) -> list[str]:
    """The NICs in a list that is separated by commas."""
    return [name.strip() for name in names.split(",") if name.strip()]


_NO_DEVICE = NicFault(
    "/sys/class/infiniband lists no RDMA device",
    "load the NIC's RDMA driver, and in a container use the host's network",
)


def listed_nics(root: Path) -> list[str]:
    return sorted(path.name for path in (root / "sys/class/infiniband").glob("*"))


def survey(allowed: Sequence[str] = (), root: Path = Path("/")) -> NicSurvey:
    """Ask Mooncake about the `allowed` NICs, or about all of them if none is named."""
    if not listed_nics(root):
        return NicSurvey([], [_NO_DEVICE])
    if "MC_FORCE_TCP" in envs.for_child():  # Mooncake obeys this variable even when it is empty.
        return NicSurvey([], [NicFault("MC_FORCE_TCP is set, so Mooncake opens no NIC", "unset it")])
    found = probe()
    if found.failure:
        fix = "see Mooncake's messages above, and check the NICs with `ibv_devinfo`"
        return NicSurvey([], [NicFault(f"Mooncake's search for NICs {found.failure}", fix)])
    return _examine(
        allowed, root, lambda name: None if name in found.usable else _diagnose(name, found, root)
    )


def survey_files(allowed: Sequence[str] = (), root: Path = Path("/")) -> NicSurvey:
    """As `survey`, but a NIC is usable if its port is active and this user may open it."""
    if not listed_nics(root):
        return NicSurvey([], [_NO_DEVICE])
    return _examine(allowed, root, lambda name: _fault_in_files(name, root))


def _examine(allowed: Sequence[str], root: Path, fault_of: Callable[[str], NicFault | None]) -> NicSurvey:
    present, usable = listed_nics(root), []
    unknown = NicFault(
        "ib_device names a device that this host does not have",
        f"name one of {', '.join(present)} in ib_device, or leave ib_device out",
    )
    alike: defaultdict[NicFault, list[str]] = defaultdict(list)
    for name in sorted(set(allowed)) or present:
        if fault := fault_of(name) if name in present else unknown:
            alike[fault].append(name)
        else:
            usable.append(name)
    return NicSurvey(
        usable, [NicFault(f"{', '.join(names)}: {fault.cause}", fault.fix) for fault, names in alike.items()]
    )


def _fault_in_files(name: str, root: Path) -> NicFault | None:
    folder = root / "sys/class/infiniband" / name
    # A port's state reads like "4: ACTIVE".
    states = {_read(path).rpartition(" ")[2] for path in folder.glob("ports/*/state")}
    if states and "ACTIVE" not in states:
        fix = "bring the link up (see `rdma link`); InfiniBand also needs a subnet manager"
        return NicFault(f"the port is {' or '.join(sorted(states))}, not ACTIVE", fix)
    links = (root / "sys/class/infiniband_verbs").glob("*/ibdev")
    nodes = [root / "dev/infiniband" / link.parent.name for link in links if _read(link) == name]
    if not nodes:
        return NicFault("the kernel offers no verbs interface", "run `modprobe ib_uverbs`")
    if not nodes[0].exists():
        fix = "give the container --device /dev/infiniband, or request the pod's RDMA resource"
        return NicFault("its device file is missing from /dev/infiniband", fix)
    if not os.access(nodes[0], os.R_OK | os.W_OK):
        return NicFault(
            "this user may not open its device file", "allow reading and writing /dev/infiniband/*"
        )
    return None


def _diagnose(name: str, found: Probe, root: Path) -> NicFault:
    """Why Mooncake did not open a NIC."""
    if (filters := split_names(envs.foreign("MC_TE_FILTERS") or "")) and name not in filters:
        return NicFault("left out by MC_TE_FILTERS", "unset that variable, and use ib_device")
    if fault := _fault_in_files(name, root):
        return fault
    if name not in found.with_provider:
        link = root / "sys/class/infiniband" / name / "device/driver"
        driver = f"the {link.resolve().name} driver" if link.exists() else "its driver"
        fix = (
            "install ibverbs-providers, or the vendor's provider for this kernel, such as libionic1 for ionic"
        )
        return NicFault(f"libibverbs has no verbs provider that works with {driver}", fix)
    fix = "see Mooncake's messages above; check the port's IP address, MC_GID_INDEX and `ulimit -l`"
    return NicFault("Mooncake could not open it", fix)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:  # A driver that is resetting refuses to be read.
        return "unreadable"
