"""Turn `protocol` and `ib_device` into the protocol and the NICs that one rank uses."""

import logging
from pathlib import Path

from atomlike import envs
from atomlike.config import KVTransferConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.rdma import topology
from atomlike.kv_transfer.rdma.nics import split_names, survey

logger = logging.getLogger(__name__)


def select_nics(config: KVTransferConfig, gpu: str | None = None, root: Path = Path("/")) -> list[str]:
    """The NICs for the rank on the GPU at this PCI address, or for a CPU rank. With none, it uses TCP."""
    if config.protocol == "tcp":
        return []
    gpus = topology.host_gpus(gpu, root) if gpu else []
    allowed = _allowed(config.ib_device, gpu, gpus)
    found = survey(allowed, root)
    if not found.usable:
        if config.protocol == "rdma":
            raise ConfigError(
                f'"protocol": "rdma" needs a usable NIC, and there is none: {found.explain()}. '
                'To go without RDMA, set "protocol": "tcp"'
            )
        logger.warning("no RDMA NIC is usable, so KV moves over TCP, which is slower: %s", found.explain())
        return []
    if found.faults:  # Many hosts have a spare port, so this is a warning only for a NIC that was named.
        level = logging.WARNING if allowed else logging.INFO
        logger.log(level, "some RDMA NICs are not usable: %s", found.explain())
    if gpu is None or not gpus or (allowed and isinstance(config.ib_device, dict)):
        return found.usable
    if envs.foreign("MC_CUSTOM_TOPO_JSON"):  # Mooncake then follows that file, whichever NIC it is given.
        return found.usable
    return [topology.nearest_nics(gpus, found.usable, root)[gpu]]


def _allowed(ib_device: str | dict[str, str], gpu: str | None, gpus: list[str]) -> list[str]:
    if isinstance(ib_device, str):
        return split_names(ib_device)
    if gpu is None or not ib_device:
        return split_names(",".join(ib_device.values()))
    keys = [gpu, str(gpus.index(gpu))] if gpus else [gpu]
    entries = {key.lower(): names for key, names in ib_device.items()}
    for key in keys:
        if key in entries:
            return split_names(entries[key])
    raise ConfigError(f"ib_device has no entry for this rank's GPU; add the key {' or '.join(keys)}")
