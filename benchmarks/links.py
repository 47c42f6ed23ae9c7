"""Slows torchpass's own traffic between the nodes, and leaves gloo and torch's store alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from support.slurm_cluster import Cluster

_FIRST_PORT, _PORTS = 30720, 256
"""One mask matches them. They lie below those that the kernel hands out, which gloo uses."""
_QUEUE, _LEAST_QUEUE = 0.1, 128 << 10
"""In seconds and in bytes. The default queue would hold heartbeats for many seconds, as no switch does."""

OWN_PORTS = {"network": {"port_range": f"{_FIRST_PORT}-{_FIRST_PORT + _PORTS - 1}"}}


@contextmanager
def slowed(cluster: Cluster, bytes_a_second: float, store_ports: Iterable[str]) -> Iterator[None]:
    """For jobs with the settings `OWN_PORTS`. Their stores listen in that range too."""
    matches = [(1, f"{port} 0xffff", "1:0") for port in store_ports]
    matches.append((2, f"{_FIRST_PORT} {0x10000 - _PORTS:#x}", "1:1"))
    commands = [
        "tc qdisc add dev eth0 root handle 1: htb",  # What has no class, or 1:0, goes at full speed.
        f"tc class add dev eth0 parent 1: classid 1:1 htb rate {round(8 * bytes_a_second)}bit "
        "burst 128k cburst 128k quantum 65536",
        f"tc qdisc add dev eth0 parent 1:1 bfifo limit {max(_LEAST_QUEUE, round(_QUEUE * bytes_a_second))}",
        *(
            f"tc filter add dev eth0 parent 1: protocol ip prio {priority} "
            f"u32 match ip {end} {ports} flowid {to}"
            for priority, ports, to in matches
            for end in ("sport", "dport")
        ),
    ]
    for node in cluster.nodes:
        cluster.run(" && ".join(commands), user="root", node=node)
    yield
    for node in cluster.nodes:
        cluster.run("tc qdisc delete dev eth0 root", user="root", node=node)
