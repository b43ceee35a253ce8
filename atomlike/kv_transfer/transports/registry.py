"""The transport for each value of `kv_connector`.

The engine process imports this module and must not load torch, so transports import torch inside functions.
"""

from atomlike.kv_transfer.transports import Transport
from atomlike.kv_transfer.transports.mooncake import MooncakeTransport
from atomlike.kv_transfer.transports.shm import ShmTransport

TRANSPORTS: dict[str, type[Transport]] = {"shm": ShmTransport, "mooncake": MooncakeTransport}
