"""Tests that need Mooncake skip without it, except in CI."""

import os
from pathlib import Path

import pytest

from atomlike.errors import ConfigError
from atomlike.kv_transfer.transports.mooncake import load_engine_class


def need_mooncake():
    try:
        load_engine_class()
    except ConfigError as error:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


def need_no_nic():
    """For tests of what Mooncake does on a host without RDMA."""
    need_mooncake()
    if any(Path("/sys/class/infiniband").glob("*")):
        pytest.skip("this host has an RDMA device")
