"""Two prefills and two decodes under `atomlike up`, with faults, compared reply by reply with a plain server.

python -m benchmarks.chaos [--replies 5000] [--seed 0] [--layout tp1 tp2 hybrid]

It exits with 1 if a reply is wrong, a request hangs, a block is still held 2 s after the last reply, or over
1% of the requests end in an error. The seed fixes the requests and the faults. It cannot fix the instant at
which a fault meets a request.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import math
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.chaos_fleet import FAULTS, LAYOUTS, Fleet
from benchmarks.chaos_requests import Request, make_request
from tests.support import pd
from tests.support.processes import Service

CLIENTS = 12
HUNG_S = 120  # The router gives a silent worker 60 s at most.
FREED_S = 2


@dataclass
class Tally:
    compared: int = 0
    hang_ups: int = 0
    wrong: list[str] = field(default_factory=list)
    hung: list[str] = field(default_factory=list)
    held: dict[str, float] = field(default_factory=dict)
    errors: Counter[str] = field(default_factory=Counter)  # clean ones, which a client could retry
    faults: Counter[str] = field(default_factory=Counter)

    @property
    def passed(self) -> bool:
        return not (self.wrong or self.hung or self.held)


class CleanError(Exception):
    """The reply was an error status, or a stream that ended with an error event."""


def ask(port: int, request: Request) -> Any:
    """What a client makes of the reply."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=HUNG_S)) as connection:
        connection.request("POST", request.path, json.dumps(request.body))
        reply = connection.getresponse()
        data = reply.read()
    if reply.status != 200:
        raise CleanError(f"{reply.status} {data[:160].decode()}")
    if not request.body["stream"]:
        return pd.lasting(json.loads(data))
    events = [json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {")]
    if "error" in events[-1]:
        raise CleanError(json.dumps(events[-1])[:160])
    return pd.fold(events)


def hang_up(port: int, request: Request) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=HUNG_S)) as connection:
        connection.request("POST", request.path, json.dumps(request.body))
        time.sleep(request.hang_up_after_s or 0)


def run_layout(name: str, seed: int, replies: int, faults: list[str]) -> Tally:
    """Send requests until that many replies have been compared, and each of `faults` has happened."""
    tally, numbers, lock = Tally(), itertools.count(), threading.Lock()
    faults_over = threading.Event()

    def visit(fleet: Fleet, plain: Service, number: int) -> None:
        request = make_request(random.Random(f"{seed} {name} {number}"))
        if request.hang_up_after_s is not None:
            hang_up(fleet.up.port, request)
            with lock:
                tally.hang_ups += 1
            return
        expected = ask(plain.port, request)
        try:
            reply = ask(fleet.up.port, request)
        except TimeoutError:
            tally.hung.append(f"request {number}: {request}")
        except CleanError as error:
            with lock:
                tally.errors[str(error)] += 1
        else:
            with lock:
                tally.compared += 1
            if reply != expected:
                tally.wrong.append(f"request {number}: {request}\ngot {reply}\nnot {expected}")

    def client(fleet: Fleet, plain: Service) -> None:
        while tally.passed and not (faults_over.is_set() and tally.compared >= replies):
            if fleet.up.process.poll() is not None or tally.errors.total() > replies:
                raise RuntimeError(f"the fleet has stopped serving: {tally.errors}")
            visit(fleet, plain, next(numbers))

    luck = random.Random(f"{seed} {name}")
    with (
        tempfile.TemporaryDirectory() as folder,
        Fleet.running(LAYOUTS[name], Path(folder)) as (fleet, plain),
        ThreadPoolExecutor(CLIENTS) as threads,
    ):
        clients = [threads.submit(client, fleet, plain) for _ in range(CLIENTS)]
        try:
            for fault in luck.sample(faults, len(faults)):
                time.sleep(luck.random())
                fleet.inflict(fault, luck)
                tally.faults[fault] += 1
        finally:
            faults_over.set()
        for each in clients:
            each.result()
        deadline = time.monotonic() + FREED_S
        while (held := fleet.blocks_held()) and time.monotonic() < deadline:
            time.sleep(0.05)
        tally.held = held
        assert fleet.bytes_transferred(), "no KV has moved, so the decodes have done all the work"
        if not tally.passed or tally.errors:
            with tempfile.NamedTemporaryFile("w", prefix="chaos-", suffix=".log", delete=False) as log:
                log.write(fleet.up.log)
            print(f"{name}: the fleet's log is in {log.name}")
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replies", type=int, default=5000, help="at least this many, over all layouts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--layout", nargs="+", choices=list(LAYOUTS), default=list(LAYOUTS))
    parser.add_argument("--fault", nargs="+", choices=list(FAULTS), default=list(FAULTS))
    args = parser.parse_args()
    tallies = []
    for name in args.layout:
        started = time.monotonic()
        tally = run_layout(name, args.seed, math.ceil(args.replies / len(args.layout)), args.fault)
        print(
            f"{name}: {tally.compared} replies compared in {time.monotonic() - started:.0f} s, through "
            f"{tally.faults.total()} faults and {tally.hang_ups} hang-ups: {len(tally.wrong)} wrong, "
            f"{len(tally.hung)} hung, {tally.errors.total()} clean errors, "
            f"held at the end: {tally.held or 'none'}",
            flush=True,
        )
        for line in (*tally.wrong, *tally.hung, *(f"{n} x {error}" for error, n in tally.errors.items())):
            print(f"  {line[:2000]}")
        tallies.append(tally)
    return int(not all(tally.passed and tally.errors.total() <= tally.compared / 100 for tally in tallies))


if __name__ == "__main__":
    raise SystemExit(main())
