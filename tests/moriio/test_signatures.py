"""What the transport takes from `mori.io`, as read in MoRI's source at `moriio.COMMIT`.

The stand-in must agree with this record, and so must MoRI itself where it is installed.
"""

import inspect

import pytest

from tests.support import mori_io

# From python/mori/io/engine.py. A session's calls take *args there, so they have no keywords.
PARAMETERS = {
    "IOEngine.__init__": ["key", "config"],
    "IOEngine.create_backend": ["type", "config=None"],
    "IOEngine.get_engine_desc": [],
    "IOEngine.register_remote_engine": ["engine_desc"],
    "IOEngine.register_torch_tensor": ["tensor"],
    "IOEngine.create_session": ["local_mem", "remote_mem"],
    "IOEngine.wait_all": ["statuses", "timeout_ms=-1"],
    "IOEngineSession.allocate_transfer_uid": [],
}
# From src/pybind/pybind_io.cpp. Each class's keywords come with their defaults.
KEYWORDS = {
    "IOEngineConfig": {"host": "", "port": 0},
    "RdmaBackendConfig": {
        "qp_per_transfer": 1,
        "post_batch_size": -1,
        "num_worker_threads": -1,
        "enable_notification": True,
    },
}
ATTRIBUTES = {
    "BackendType": ["RDMA"],
    "RdmaBackendConfig": ["max_send_wr", "max_cqe_num", "max_msg_sge"],
    "EngineDesc": ["key", "host", "port", "pack", "unpack"],
    "MemoryDesc": ["engine_key", "id", "size", "pack", "unpack"],
    "IOEngineSession": ["batch_write"],
}


@pytest.fixture(params=["stand-in", "MoRI"])
def io(request):
    return mori_io if request.param == "stand-in" else pytest.importorskip("mori.io", exc_type=ImportError)


def test_the_calls_have_the_recorded_signatures(io):
    for name, recorded in PARAMETERS.items():
        owner, method = name.split(".")
        _, *parameters = inspect.signature(getattr(getattr(io, owner), method)).parameters.values()
        assert [str(each.replace(annotation=each.empty)) for each in parameters] == recorded, name
    for name, defaults in KEYWORDS.items():
        for made in getattr(io, name)(), getattr(io, name)(**defaults):
            assert {key: getattr(made, key) for key in defaults} == defaults
    for name, attributes in ATTRIBUTES.items():
        assert [each for each in attributes if not hasattr(getattr(io, name), each)] == []
