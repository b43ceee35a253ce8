"""A proxy on loopback that breaks a stream where a test says."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

from atomlike.kv_transfer.channel import background_loop, run_in_background


@contextlib.contextmanager
def cutter(service):
    """A proxy for a server, which breaks off the next stream after `.events` events and a few more bytes.

    While `.may_close` is clear, it keeps the broken connection open, so that those events get read.
    """
    state = SimpleNamespace(events=None, cuts=0, may_close=threading.Event())
    state.may_close.set()

    async def upward(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", service.port, limit=1 << 24)
        asking = asyncio.create_task(upward(near_reader, far_writer))
        with contextlib.closing(near_writer), contextlib.suppress(OSError):
            while data := await far_reader.read(1 << 16):
                first, *events = data.split(b"data: {")
                near_writer.write(first)
                for event in events:
                    if state.events == 0:
                        state.events, state.cuts = None, state.cuts + 1
                        near_writer.write(b"data: {" + event[:5])
                        await asyncio.to_thread(state.may_close.wait, 120)
                        asking.cancel()
                        return
                    state.events = state.events and state.events - 1
                    near_writer.write(b"data: {" + event)

    server = run_in_background(asyncio.start_server(relay, "127.0.0.1", 0))
    state.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    try:
        yield state
    finally:
        background_loop().call_soon_threadsafe(server.close)
