import pytest

from atomlike.engine.spec_decode import speculator
from tests.engine.network import Network
from tests.engine.simulation import SimulatedWorker


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()


@pytest.fixture(autouse=True)
def row_clock(monkeypatch):
    """Makes draft lengths repeatable: a step costs 1 and a row 0.1. A step of the draft model costs 0.1."""
    now, submit = [0.0], SimulatedWorker.submit

    def timed(worker, plan):
        now[0] += 1 + 0.1 * sum(plan.query_lens) if worker.info.max_num_seqs > 4 else 0.1
        submit(worker, plan)

    monkeypatch.setattr(SimulatedWorker, "submit", timed)
    monkeypatch.setattr(speculator, "perf_counter", lambda: now[0])
    return now
