"""The chaos benchmark's deployment, and the faults that it suffers."""

import contextlib
import json
import random
import re
import signal
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from tests.support import pd
from tests.support.checkpoints import tiny
from tests.support.processes import Service, wait_until

_WORKERS = ("prefill-0", "prefill-1", "decode-0", "decode-1")
_STARTED = re.compile(r"^\[up\] (\S+) started with pid (\d+) at (\S+)$", re.MULTILINE)
_HOLDING = ("kv_cache_blocks_used", "kv_cache_blocks_quarantined", "kv_transfers_held")
_RECOVERY_S = 300


@dataclass(frozen=True)
class Layout:
    family: str
    tp: int
    connector: str
    switches: dict[str, str]


LAYOUTS = {
    "tp1": Layout("llama", 1, "shm", pd.ALL_ON),
    "tp2": Layout("llama", 2, "mooncake", pd.ALL_ON),
    "hybrid": Layout("qwen3_5", 1, "mooncake", {}),
}


def _kill_server(family: list[psutil.Process]) -> None:
    family[0].kill()
    psutil.wait_procs(family[:1])


def _kill_rank(family: list[psutil.Process]) -> None:
    """With only one rank, that is the engine."""
    modules = {"atomlike.engine.main", "atomlike.worker.main"}
    [process for process in family if modules & set(process.cmdline())][-1].kill()
    psutil.wait_procs(family[:1])


def _terminate(family: list[psutil.Process]) -> None:
    family[0].terminate()
    psutil.wait_procs(family[:1])


def _freeze(seconds: float) -> Callable[[list[psutil.Process]], None]:
    def freeze(family: list[psutil.Process]) -> None:
        for number, pause_s in ((signal.SIGSTOP, seconds), (signal.SIGCONT, 0)):
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):  # a grammar's trial, which has ended
                    process.send_signal(number)
            time.sleep(pause_s)

    return freeze


def _cap_memory(family: list[psutil.Process]) -> None:
    """For 3 s, the API process can get no more memory than it has. It may fail requests, or exit."""
    api, limits = family[0], family[0].rlimit(psutil.RLIMIT_AS)
    api.rlimit(psutil.RLIMIT_AS, (api.memory_info().vms // 2, limits[1]))
    time.sleep(3)
    with contextlib.suppress(psutil.NoSuchProcess):
        api.rlimit(psutil.RLIMIT_AS, limits)


# A fault's name is the role that it hits, a colon, and what happens.
_HARMS = {
    "kill": _kill_server,
    "kill-rank": _kill_rank,
    "terminate": _terminate,
    "pause": _freeze(0.5),
    "freeze": _freeze(13),  # Peers and the router give up on it after 10 s.
    "cap-memory": _cap_memory,
}
FAULTS = {f"{role}:{name}": (role, harm) for role in ("prefill", "decode") for name, harm in _HARMS.items()}


class Fleet:
    def __init__(self, up: Service) -> None:
        self.up = up

    @classmethod
    @contextlib.contextmanager
    def running(cls, layout: Layout, folder: Path) -> Iterator[tuple[Self, Service]]:
        """Yields the fleet, and a plain server of the same model with the same `-tp`."""
        model = tiny(layout.family)
        # The pools are small, so that requests queue for blocks and are preempted.
        flags = {"threads": 1, "num-kv-blocks": 96, "tensor-parallel-size": layout.tp}
        transfer = {"kv_connector": layout.connector, "protocol": "tcp"}
        role = {"replicas": 2, "flags": flags | {"kv-transfer-config": transfer}, "switches": layout.switches}
        recipe = {
            "version": 1,
            "model": {"name": str(model)},
            "hardware": {"device": "cpu"},
            "roles": {"prefill": role, "decode": role},
            "secrets": {"ATOMLIKE_PD_SECRET": {}},
            "restarts": {"limit": 100, "backoff_s": 0.2, "max_backoff_s": 0.2},
        }
        (folder / "chaos.yaml").write_text(json.dumps(recipe))
        with pd.running(Service("up", folder / "chaos.yaml"), pd.server(model, "-tp", layout.tp)) as (
            up,
            plain,
        ):
            wait_until(lambda: "is ready at" in up.log, "the fleet", _RECOVERY_S)
            yield cls(up), plain
            up.process.terminate()
            assert up.process.wait(60) == 0, up.log[-4000:]

    def inflict(self, fault: str, luck: random.Random) -> None:
        """Harm one worker, and wait until the router has all four again."""
        role, harm = FAULTS[fault]
        server = psutil.Process(self._workers()[f"{role}-{luck.randrange(2)}"][0])
        harm([server, *server.children(recursive=True)])
        wait_until(self._is_whole, f"the fleet to recover from {fault}", _RECOVERY_S)

    def blocks_held(self) -> dict[str, float]:
        return {f"{name} {gauge}": n for gauge in _HOLDING for name, n in self._metric(gauge).items() if n}

    def bytes_transferred(self) -> float:
        return sum(self._metric("kv_transfer_bytes_total").values())

    def _workers(self) -> dict[str, tuple[int, str]]:
        """Each worker's latest pid, and its URL."""
        latest = {name: (int(pid), url) for name, pid, url in _STARTED.findall(self.up.log)}
        return {name: latest[name] for name in _WORKERS}

    def _metric(self, metric: str) -> dict[str, float]:
        pages = {name: _get(f"{url}/metrics") for name, (_, url) in self._workers().items()}
        pattern = re.compile(rf"^atomlike:{metric} (\S+)$", re.MULTILINE)
        return {name: float(pattern.findall(page)[0]) for name, page in pages.items()}

    def _is_whole(self) -> bool:
        time.sleep(0.3)
        try:
            for _, url in self._workers().values():
                _get(f"{url}/health")
        except OSError:
            return False
        return self.up.metric("router_worker_healthy") == len(_WORKERS)


def _get(url: str) -> str:
    with urllib.request.urlopen(url, timeout=30) as reply:
        return reply.read().decode()
