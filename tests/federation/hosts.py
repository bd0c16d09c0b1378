"""Network namespaces as hosts. Each station has a cable to the coordinator, and no other route."""

import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from fl5g_shared.service import children
from tests.processes import wait_for

COORDINATOR = "10.55.0.1"


class Hosts(ExitStack):
    def __init__(self, *stations):
        super().__init__()
        if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            pytest.skip("making network namespaces needs CAP_SYS_ADMIN")
        self.pids = {name: self._new_host() for name in ("coordinator", *stations)}
        self.addresses = {name: f"10.55.0.{number}" for number, name in enumerate(self.pids, 1)}
        for name in self.pids:
            self.ip(name, "link set lo up")
        for name in stations:
            self.ip("coordinator", f"link add {name}0 type veth peer name uplink netns {self.pids[name]}")
            self.ip("coordinator", f"address add {COORDINATOR} peer {self.addresses[name]} dev {name}0")
            self.ip(name, f"address add {self.addresses[name]} peer {COORDINATOR} dev uplink")
            self.ip(name, "link set uplink up")
            self.plug(name)

    def within(self, name):
        return ["nsenter", "--target", str(self.pids[name]), "--net"]

    def ip(self, name, command):
        subprocess.run([*self.within(name), "ip", *command.split()], check=True)

    def plug(self, name):
        self.ip("coordinator", f"link set {name}0 up")

    def unplug(self, name):
        self.ip("coordinator", f"link set {name}0 down")

    def strays(self, name):
        """Attempts to reach anything off the cables, and any UDP datagram, such as a DNS query."""
        net = Path(f"/proc/{self.pids[name]}/net")
        lines = [line.split() for line in (net / "snmp").read_text().splitlines()]
        counts = {
            keys[0] + key: int(value)
            for keys, values in zip(lines[::2], lines[1::2], strict=True)
            for key, value in zip(keys[1:], values[1:], strict=True)
        }
        if (net / "snmp6").exists():
            counts |= {
                key: int(value) for key, value in map(str.split, (net / "snmp6").read_text().splitlines())
            }
        watched = ("Ip:OutNoRoutes", "Udp:OutDatagrams", "Ip6OutNoRoutes", "Udp6OutDatagrams")
        return {key: counts[key] for key in watched if counts.get(key)}

    def _new_host(self):
        holder = children.spawn(["unshare", "--net", "sleep", "infinity"])
        self.callback(children.stop, holder)
        wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        return holder.pid
