"""Plays hosts on this machine: each has its own network, name and /etc/hosts, and none has a way out."""

import shutil
import subprocess

import pytest

from support.local_job import BIN

_HOLD = ["sh", "-c", "echo; exec cat"]  # Ends with the test process, which holds its input.


class Host:
    def __init__(self, command):
        self._holder = subprocess.Popen([*command, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.is_up = bool(self._holder.stdout.readline())
        self.pid = self._holder.pid
        kinds = ["--user", "--net", "--uts", "--mount"]
        self.enter = [shutil.which("nsenter"), f"--target={self.pid}", "--preserve-credentials", *kinds]

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def command(self, directory, program):
        """The words that run one of the virtual environment's programs on this host, as the same process."""
        return [*self.enter, "env", "--chdir", directory, BIN / program]

    def close(self):
        self._holder.communicate()


class Network:
    """The nth host is 10.0.0.n and fd00::n on eth0. Only the host itself knows its name."""

    def __init__(self, directory):
        if not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
            pytest.skip("needs iproute2 and util-linux")
        self._directory = directory
        self._hosts = []
        self._switch = Host(["unshare", "--map-root-user", "--net", "--uts", "--mount"])
        if not self._switch.is_up:
            pytest.skip("needs unprivileged network namespaces")
        self._switch.shell("for name in eth0 ib0; do ip link add $name up type bridge; done")

    def add(self, name, families=(4,), knows=(), infiniband=False):
        """`knows` has more lines for /etc/hosts. With `infiniband` it is also 10.1.0.n on ib0."""
        host = Host([*self._switch.enter, "unshare", "--net", "--uts", "--mount"])
        self._hosts.append(host)
        number = len(self._hosts)
        names = self._directory / f"hosts.{name}"
        names.write_text("\n".join(["127.0.0.1 localhost", f"127.0.1.1 {name}", *knows, ""]))
        lines = [f"echo {name} >/proc/sys/kernel/hostname", f"mount --bind {names} /etc/hosts"]
        for link in ("eth0", "ib0") if infiniband else ("eth0",):
            port = f"{link}.{number}"
            self._switch.shell(f"ip link add {port} up master {link} type veth peer {link} netns {host.pid}")
        if 4 in families:
            lines.append(f"ip address add 10.0.0.{number}/24 dev eth0")
        if 6 in families:
            lines.append("ip link set eth0 addrgenmode none")
            lines.append(f"ip address add fd00::{number}/64 dev eth0 nodad")
        else:
            lines.append(
                "for f in /proc/sys/net/ipv6/conf/*/disable_ipv6; do [ ! -e $f ] || echo 1 >$f; done"
            )
        if infiniband:
            lines += [f"ip address add 10.1.0.{number}/24 dev ib0", "ip link set ib0 up"]
        host.shell("\n".join([*lines, "ip link set lo up", "ip link set eth0 up"]))
        return host

    def close(self):
        for host in [*self._hosts, self._switch]:
            host.close()
