"""The transport for each value of `kv_connector`.

With several ranks the engine process loads no torch, so transports import it only inside functions.
"""

from atomlike.kv_transfer.transports import Transport
from atomlike.kv_transfer.transports.mooncake import MooncakeTransport
from atomlike.kv_transfer.transports.moriio import MoriTransport
from atomlike.kv_transfer.transports.shm import ShmTransport

TRANSPORTS: dict[str, type[Transport]] = {
    "shm": ShmTransport,
    "mooncake": MooncakeTransport,
    "moriio": MoriTransport,
}
