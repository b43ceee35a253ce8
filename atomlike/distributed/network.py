"""Finds the network interface that ranks on different hosts should talk over."""

import fcntl
import ipaddress
import socket
import struct

_SIOCGIFADDR = 0x8915


def interface_towards(host: str) -> str | None:
    """The interface that reaches `host`, or None if that is not known.

    Left to itself, gloo uses the address that this host's name resolves to, which peers may not reach.
    """
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((host, 9))  # for UDP, this chooses a route and sends nothing
        except OSError:
            return None
        own = probe.getsockname()[0]
        if ipaddress.ip_address(own).is_loopback:
            # A host's own name may resolve to a loopback address even though its peers are remote.
            return "lo" if host == "localhost" or host.startswith("127.") else None
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == own:
                return name
    return None
