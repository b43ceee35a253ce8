"""Ask Mooncake and libibverbs which RDMA NICs they find.

Mooncake answers by starting a whole engine, which opens every NIC and GPU and fixes Mooncake's settings for
the life of the process. The question is therefore asked in a child process, which runs this module.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from atomlike import children, envs

TIMEOUT_S = 120.0


class Probe(msgspec.Struct, frozen=True):
    usable: list[str] = []  # the NICs that Mooncake opened
    with_provider: list[str] = []  # the NICs for which libibverbs has a provider
    failure: str = ""  # why the child gave no answer, if it gave none


def probe() -> Probe:
    with tempfile.NamedTemporaryFile(prefix="atomlike-nics-") as reply:
        with children.start(__name__, os.fsencode(reply.name)) as child:
            try:
                status = child.wait(TIMEOUT_S)
            except subprocess.TimeoutExpired:
                return Probe(failure=f"did not finish within {TIMEOUT_S:g} s")
            finally:
                child.kill()
        if answer := reply.read():
            return msgspec.json.decode(answer, type=Probe)
    return Probe(failure=f"ended with status {status}")


def _opened_by_mooncake() -> list[str]:
    envs.offer("MC_LOG_LEVEL", "WARNING")
    from mooncake.engine import TransferEngine

    # For each memory location, such as "cpu:0", Mooncake lists the preferred NICs and then the others.
    topology = msgspec.json.decode(
        TransferEngine().get_local_topology(""), type=dict[str, tuple[list[str], list[str]]] | None
    )
    return sorted({name for near, far in (topology or {}).values() for name in near + far})


def _listed_by_libibverbs() -> list[str]:
    verbs, count = ctypes.CDLL("libibverbs.so.1"), ctypes.c_int(0)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    verbs.ibv_get_device_name.argtypes = [ctypes.c_void_p]
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    return [verbs.ibv_get_device_name(devices[index]).decode() for index in range(count.value)]


def _main() -> None:
    reply = Path(os.fsdecode(sys.stdin.buffer.readline().rstrip(b"\n")))
    reply.write_bytes(msgspec.json.encode(Probe(_opened_by_mooncake(), _listed_by_libibverbs())))


if __name__ == "__main__":
    _main()
