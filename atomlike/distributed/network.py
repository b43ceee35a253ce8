"""Finds the network interface that ranks on different hosts should talk over."""

import fcntl
import ipaddress
import socket
import struct

_SIOCGIFADDR = 0x8915


def interface_towards(host: str) -> str | None:
    """The network interface that reaches `host`. By itself, gloo goes by this host's name."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))  # picks a route, and sends nothing
        except OSError:
            return None
        own = probe.getsockname()[0]
        if ipaddress.ip_address(own).is_loopback:  # a host's own name may resolve so, though peers are remote
            return "lo" if host == "localhost" or host.startswith("127.") else None
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == own:
                return name
    return None
