"""A process that only owns a shared buffer, for tests of what happens when a peer dies."""

import time

from atomlike.ops.shared_buffers import SharedBuffer
from tests.support.children import with_torch_imported


def _own_a_buffer(nbytes, handles):
    buffer = SharedBuffer.create(nbytes)
    handles.put(buffer.handle)
    time.sleep(600)


def idle_peer(nbytes):
    """The process, and its buffer mapped into this one."""
    context = with_torch_imported()
    peer = context.Process(target=_own_a_buffer, args=(nbytes, handles := context.Queue()), daemon=True)
    peer.start()
    return peer, SharedBuffer.attach(handles.get(timeout=120))
