"""This node's addresses. Peers are given numbers, never names: a name may resolve only on its own node."""

import errno
import ipaddress
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

import psutil

from torchpass_launcher.errors import UsageError

LOOPBACK = "127.0.0.1"
_BACKLOG = 4096


def listen(loopback_only: bool, ports: tuple[int, int] | None = None) -> socket.socket:
    """On a free port, for IPv4 and IPv6 alike where the host has both."""
    try:
        listener = listen_within(ports, lambda port: listen_on(port, loopback_only, _BACKLOG))
    except RangeFull as error:
        raise UsageError(f"{error}. Ask the site's admins for a wider range.") from None
    listener.setblocking(False)
    return listener


def listen_on(port: int, loopback_only: bool, backlog: int) -> socket.socket:
    if not loopback_only and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog)
    return socket.create_server((LOOPBACK if loopback_only else "", port), backlog=backlog)


def own_hosts(preferred: str | None = None) -> list[str]:
    """Where other nodes might reach this one, the likeliest first. Loopback only if there is nothing else."""
    own = [host for hosts in interfaces().values() for host in hosts if not is_loopback(host)]
    named = [host for name in filter(None, (preferred, socket.gethostname())) for host in resolve(name)]
    return list(dict.fromkeys([*(host for host in named if host in own), *own])) or [LOOPBACK]


def resolve(name: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))
    return []


def own_address_named(name: str) -> str | None:
    """The address of this node that `name` stands for, if it stands for one."""
    own = {host for hosts in interfaces().values() for host in hosts}
    return next((host for host in resolve(name) if host in own or is_loopback(host)), None)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def interfaces() -> dict[str, list[str]]:
    """The routable addresses of each interface that is up, IPv4 first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and "%" not in entry.address
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in up
    }


def interface_of(host: str) -> str:
    return next((name for name, hosts in interfaces().items() if host in hosts), host)


def fast_host(
    configured: str | None, env: Mapping[str, str], available: Mapping[str, list[str]]
) -> str | None:
    """This node's address on the network that state should cross: the one that the collectives use."""
    selectors = [f"={configured}"] if configured else []
    selectors += [env.get("NCCL_SOCKET_IFNAME", ""), "=" + env.get("GLOO_SOCKET_IFNAME", ""), "ib"]
    for selector in selectors:
        for name, hosts in available.items():
            if hosts and not is_loopback(hosts[0]) and _selects(selector, name):
                return hosts[0]
    return None


def _selects(selector: str, name: str) -> bool:
    """NCCL's syntax: prefixes with commas between, `=` before them for whole names, `^` for all others."""
    listed = selector.removeprefix("^")
    patterns = [pattern for pattern in listed.removeprefix("=").split(",") if pattern]
    matches = name in patterns if listed.startswith("=") else name.startswith(tuple(patterns))
    return bool(patterns) and matches != selector.startswith("^")


class RangeFull(OSError):
    pass


def listen_within(ports: tuple[int, int] | None, listen: Callable[[int], socket.socket]) -> socket.socket:
    """On any free port if there is no range."""
    if ports is None:
        return listen(0)
    first, last = ports
    size = last - first + 1
    # A port that has only just been closed may still be dialled by the peers of its last owner.
    start = int.from_bytes(os.urandom(4), "big")
    for offset in range(size):
        try:
            return listen(first + (start + offset) % size)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise RangeFull(f"every port of network.port_range, {first}-{last}, is taken on {socket.gethostname()}")
