"""Makes a prefill's TransferDone messages late, repeated, lost or cut off, by a seeded random draw."""

import asyncio
import random

from atomlike.kv_transfer.channel import SideChannel
from atomlike.kv_transfer.pd.messages import TransferDone
from atomlike.kv_transfer.pd.producer import Producer

FAULTS = {"none": 8, "late": 2, "twice": 2, "lost": 2, "cut": 1}


def install(seed, patch=setattr):
    """Returns the set of faults that have been drawn so far."""
    draw, seen, decodes = random.Random(seed), set(), set()
    real_send, real_handle = SideChannel.send, Producer.handle

    def handle(self, decode, first):
        decodes.add(decode)
        return real_handle(self, decode, first)

    def send(self, message):
        fault = "none"
        if isinstance(message, TransferDone) and self in decodes:
            seen.add(fault := draw.choices(list(FAULTS), list(FAULTS.values()))[0])
        if fault in ("none", "twice"):
            real_send(self, message)
        if fault in ("late", "twice"):
            asyncio.get_running_loop().call_later(0.02, real_send, self, message)
        if fault == "cut":
            self.close()

    patch(SideChannel, "send", send)
    patch(Producer, "handle", handle)
    return seen
