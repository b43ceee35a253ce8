import pytest

from atomlike.server.router import worker_pool


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(worker_pool, "PROBE_EVERY_S", 0.02)
    monkeypatch.setattr(worker_pool, "PROBE_WHILE_DOWN_S", 0.02)
