import gc
import os
from unittest import mock

import pytest

from atomlike.kv_transfer.transports import mooncake
from atomlike.kv_transfer.transports.mooncake import load_engine_class
from tests.kv_transfer import rig
from tests.support.mori import mori_folder, with_mori  # noqa: F401

SPARE_ENGINES = []


class BorrowedEngine:
    """A real Mooncake engine that the next test reuses, because destroying one takes a second."""

    def initialize(self, *settings):
        self._addresses, self._engine = [], None
        if SPARE_ENGINES:
            self._engine = SPARE_ENGINES.pop()
            return 0
        engine = load_engine_class()()
        status = engine.initialize(*settings)
        self._engine = None if status else engine  # one that failed to start must not become a spare
        return status

    def register_memory(self, address, nbytes):
        self._addresses.append(address)
        return self._engine.register_memory(address, nbytes)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def __del__(self):
        for address in self._addresses:
            self._engine.unregister_memory(address)
        if self._engine:
            SPARE_ENGINES.append(self._engine)


@pytest.fixture(autouse=True)
def close_sides(monkeypatch, with_mori):  # noqa: F811
    """Each side has sockets and mappings, which go when it is collected."""
    monkeypatch.setattr(mooncake, "load_engine_class", lambda: BorrowedEngine)
    yield
    while rig.OPEN:
        rig.OPEN.pop().close()
    gc.collect()


@pytest.fixture(autouse=True)
def restore_environment():
    """A transport sets Mooncake's environment variables, which must not leak into the next test."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="package")
def quick_collections():
    gc.freeze()
    yield
    SPARE_ENGINES.clear()
