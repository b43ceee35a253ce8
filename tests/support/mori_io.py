"""A strict stand-in for `mori.io`, which moves the bytes over loopback TCP.

It has only what the transport uses, and takes MoRI's least helpful course wherever MoRI's source leaves one:

- A write reads its source and sends it only when it is waited for, with its pieces in reverse order.
- An engine's descriptor has a port only once the back end exists, and peers are known only to that back end.
- A connection is kept under the peer's key, and after one failure it fails for ever.

What would end MoRI's process, or make it hang, fails an assertion here.
"""

import contextlib
import ctypes
import enum
import itertools
import os
import socket
import struct
import threading
import weakref
from dataclasses import dataclass, field

import msgspec

MAX_REGISTRATION_BYTES = (2 << 30) - (64 << 10)
_HEADER = struct.Struct("<3Q")  # the memory's id, the offset and the size
_ANSWER_S = 60


class BackendType(enum.Enum):
    RDMA = 2


@dataclass(slots=True)
class IOEngineConfig:
    host: str = ""
    port: int = 0


@dataclass(slots=True)
class RdmaBackendConfig:
    qp_per_transfer: int = 1
    post_batch_size: int = -1
    num_worker_threads: int = -1
    poll_cq_mode: object = None
    enable_notification: bool = True
    max_send_wr: int = field(default=0, init=False)
    max_cqe_num: int = field(default=0, init=False)
    max_msg_sge: int = field(default=0, init=False)


class _Descriptor(msgspec.Struct, frozen=True, array_like=True):
    def pack(self):
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed, /):
        assert type(packed) is bytes
        try:
            return msgspec.msgpack.decode(packed, type=cls)
        except msgspec.DecodeError:
            raise RuntimeError("std::bad_cast") from None


class EngineDesc(_Descriptor):
    key: str
    host: str
    port: int


class MemoryDesc(_Descriptor):
    engine_key: str
    id: int
    data: int
    size: int


class TransferStatus:
    def __init__(self, run):
        self._run, self._error = run, None

    def _finish(self):
        self._error, self._run = self._run(), None

    def Succeeded(self):
        return self._run is None and not self._error

    def Message(self):
        return self._error or ""


class _QueuePair:
    def __init__(self, peer):
        try:
            self._socket = socket.create_connection((peer.host, peer.port), _ANSWER_S)
        except OSError as error:
            raise RuntimeError(f"connect({peer.host}:{peer.port}): {error}") from None
        weakref.finalize(self, self._socket.close)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._lock = threading.Lock()

    def write(self, local, remote, pieces):
        """Returns what went wrong, if anything did."""
        with self._lock:
            with contextlib.suppress(OSError):
                for start, target, size in reversed(pieces):
                    data = ctypes.string_at(local.data + start, size)
                    self._socket.sendall(_HEADER.pack(remote.id, target, size) + data)
                self._socket.sendall(_HEADER.pack(0, 0, 0))
                if self._socket.recv(1):
                    return None
            self.break_down()
            return "transport retry counter exceeded"

    def break_down(self):
        self._socket.close()


class IOEngineSession:
    def __init__(self, engine, pair, local, remote):
        self._engine = weakref.ref(engine)  # A session does not keep its engine alive.
        self._pair, self._local, self._remote = pair, local, remote

    def allocate_transfer_uid(self):
        return next(self._engine().uids)

    def batch_write(self, local_offsets, remote_offsets, sizes, transfer_uid, /):
        columns = local_offsets, remote_offsets, sizes
        assert all(type(column) is list and column for column in columns)
        assert all(type(each) is int and each >= 0 for each in itertools.chain(*columns, [transfer_uid]))
        assert self._engine() is not None and min(sizes) > 0
        pieces = list(zip(*columns, strict=True))
        if any(at + size > self._local.size or to + size > self._remote.size for at, to, size in pieces):
            return TransferStatus(lambda: "length out of range")
        return TransferStatus(lambda: self._pair.write(self._local, self._remote, pieces))


class IOEngine:
    def __init__(self, key, config):
        assert type(key) is str and type(config) is IOEngineConfig
        self._own = EngineDesc(key, config.host, config.port)
        self._tensors, self._peers = [], None
        self.config, self.pairs, self.uids = None, {}, itertools.count()
        self.given_to_nic = set()  # the ids of the memory that a session has used

    def create_backend(self, type, config=None):
        assert type is BackendType.RDMA and isinstance(config, RdmaBackendConfig)
        assert len(os.environ["MORI_RDMA_DEVICES"].split(",")) == 1, "workers post with the first NIC's keys"
        assert socket.inet_aton(self._own.host)[0] == 127
        listener = socket.create_server((self._own.host, self._own.port))
        weakref.finalize(self, listener.shutdown, socket.SHUT_RDWR)
        threading.Thread(target=_accept, args=(listener, self._tensors), daemon=True).start()
        self._own = msgspec.structs.replace(self._own, port=listener.getsockname()[1])
        self.config, self._peers = config, {}

    def get_engine_desc(self):
        return self._own

    def register_remote_engine(self, engine_desc):
        assert isinstance(engine_desc, EngineDesc)
        self._peers[engine_desc.key] = engine_desc

    def register_torch_tensor(self, tensor):
        assert self._peers is not None, "a back end knows only the memory that was registered after it"
        assert tensor.is_contiguous() and 0 < tensor.nbytes <= MAX_REGISTRATION_BYTES
        self._tensors.append(tensor)
        return MemoryDesc(self._own.key, len(self._tensors) - 1, tensor.data_ptr(), tensor.nbytes)

    def create_session(self, local_mem, remote_mem):
        assert local_mem.engine_key == self._own.key and isinstance(remote_mem, MemoryDesc)
        if (peer := self._peers.get(remote_mem.engine_key)) is None:
            return None
        if peer.key not in self.pairs:
            self.pairs[peer.key] = _QueuePair(peer)
        self.given_to_nic.add(local_mem.id)
        return IOEngineSession(self, self.pairs[peer.key], local_mem, remote_mem)

    def wait_all(self, statuses, timeout_ms=-1):
        assert timeout_ms == -1, "a write that is still queued at the deadline would go on"
        for status in reversed(statuses):
            status._finish()


def _accept(listener, tensors):
    with listener, contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_receive, args=(listener.accept()[0], tensors), daemon=True).start()


def _receive(connection, tensors):
    with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            memory_id, offset, size = _HEADER.unpack(header)
            if size:
                stream.readinto(tensors[memory_id].numpy()[offset : offset + size])
            else:
                connection.sendall(b"!")
