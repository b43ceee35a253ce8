"""The real engine process over the simulated worker. `hf_overrides` says how the worker misbehaves."""

import os
import time

from atomlike.engine import loop
from atomlike.engine.main import main
from atomlike.errors import ConfigError
from tests.engine.simulation import SimulatedWorker, groups, pack, worker_info

HANG, CRASH = [30, 30, 1], [30, 30, 2]


class Worker(SimulatedWorker):
    pause, profiling = 0.0, False

    def collect(self):
        self.plans.clear()
        time.sleep(600 if pack(HANG) in self.queue[0].token_ids else self.pause)
        if pack(CRASH) in self.queue[0].token_ids:
            raise MemoryError("the card is full")
        return super().collect()

    def start_profile(self):
        self.profiling = True

    def stop_profile(self):
        if not self.profiling:
            raise ConfigError("no profile is being taken")
        return [f"trace-{os.getpid()}"]


def start(config, replica, gpu):
    asked = config.hf_overrides
    if asked.get("refuse") == replica:
        raise ConfigError("shard 2 is missing")
    if "exit" in asked:
        os._exit(asked["exit"])
    time.sleep(asked.get("load_s", 0))
    if "patience_s" in asked:
        loop._DEADLINE_S, loop._DEADLINE_PER_TOKEN_S = asked["patience_s"], 0
    Worker.pause = asked.get("pause_s", 0)
    return Worker(worker_info(groups("w", 64), depth=2, max_model_len=10**6))


if __name__ == "__main__":
    main(start)
