"""What this process has of the machine: its cores, its memory, and where its GPU is attached.

In a container, the cores and memory are less than the host has.
"""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def usable_cores(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and the cgroup quota, rounded down."""
    cores: float = len(os.sched_getaffinity(0))
    for folder in _cgroups(root, "cpu"):
        limit = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(limit) == 2 and limit[0] > 0:
            cores = min(cores, limit[0] / limit[1])
    return max(1, math.floor(cores))


def describe_cpu() -> str:
    """The usable cores and the CPU's name, for the heading of a benchmark's results."""
    named = re.search(r"^model name\s*: (.*)", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return f"{usable_cores()} cores of {named[1] if named else platform.machine()}"


def numa_nodes(root: Path = Path("/")) -> dict[int, set[int]]:
    """The CPUs that this process may use, by NUMA node. A node that has none of them is left out.

    There are none if the process has been given a memory policy, as by `numactl`, since that should stand.
    """
    if _text(root / "proc/self/numa_maps").split()[1:2] != ["default"]:
        return {}
    allowed, nodes = os.sched_getaffinity(0), dict[int, set[int]]()
    for link in root.glob("sys/devices/system/node/node[0-9]*/cpu[0-9]*"):
        if (cpu := int(link.name.removeprefix("cpu"))) in allowed:
            nodes.setdefault(int(link.parent.name.removeprefix("node")), set()).add(cpu)
    return nodes


def memory_limit(root: Path = Path("/")) -> int:
    """Bytes in all: the host's, or the cgroup's limit."""
    return min(
        [_table(root / "proc/meminfo")["MemTotal:"] * 1024, *(limit for limit, _ in _memory_groups(root))]
    )


def free_memory(root: Path = Path("/")) -> int:
    """Bytes that can still be taken. The page cache counts as free."""
    on_host = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    return min([on_host, *(limit - held for limit, held in _memory_groups(root))])


def pci_address(properties: Any) -> str:
    """The PCI address of the GPU with these `torch.cuda` properties, in sysfs's form: 0000:05:00.0."""
    return f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"


def _memory_groups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of each cgroup around this process, and what it holds that cannot be reclaimed."""
    for folder in _cgroups(root, "memory"):
        for limit in _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes"):
            stat = _table(folder / "memory.stat")
            yield limit, sum(stat.get(key, 0) for key in ("anon", "shmem", "total_rss", "total_shmem"))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup (v1 or v2) and its ancestors, any of which may set a limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())  # The name of a cgroup may be any bytes.
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.lstrip("-").isdigit()]


def _table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines())}
