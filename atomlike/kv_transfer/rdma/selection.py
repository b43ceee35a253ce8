"""Turn `protocol` and `ib_device` into the protocol and the NICs that one rank uses."""

import logging
from pathlib import Path

from atomlike import envs
from atomlike.config import KVTransferConfig
from atomlike.errors import ConfigError
from atomlike.kv_transfer.rdma import topology
from atomlike.kv_transfer.rdma.nics import listed_nics, split_names, survey, survey_files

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


def select_mori_nic(config: KVTransferConfig, gpu: str | None, root: Path) -> str:
    """The one NIC of a rank that uses MoRI, which has no TCP to fall back on."""
    if config.protocol == "tcp":
        raise ConfigError('the moriio connector works only over RDMA; "protocol": "tcp" needs mooncake')
    gpus = topology.host_gpus(gpu, root) if gpu else []
    found = survey_files(_allowed(config.ib_device, gpu, gpus) or _allowed_by_mori(root), root)
    if not found.usable:
        raise ConfigError(
            f"the moriio connector needs a usable RDMA NIC, and there is none: {found.explain()}. "
            "To go without RDMA, use the connector mooncake or shm"
        )
    if found.faults:
        logger.info("some RDMA NICs are not usable: %s", found.explain())
    return topology.nearest_nics(gpus, found.usable, root)[gpu] if gpu and gpus else found.usable[0]


def _allowed_by_mori(root: Path) -> list[str]:
    """MoRI's own variable lists the NICs to use, or after a ^ those to leave out."""
    listed = envs.foreign("MORI_RDMA_DEVICES") or ""
    if not listed.startswith("^"):
        return split_names(listed)
    present = listed_nics(root)
    others = [name for name in present if name not in split_names(listed[1:])]
    if present and not others:
        raise ConfigError(f"MORI_RDMA_DEVICES={listed!r} leaves out every NIC")
    return others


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
