"""Hosts made of network namespaces, on two networks.

The controller's network is 10.1.0.0/24 (`eth0`), where this process is 10.1.0.1. The workers alone
share 10.2.0.0/24 (`eth1`).
"""

import ctypes
import os
import socket
import subprocess

HERE = "10.1.0.1"
_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000


def _run(command):
    subprocess.run(command.split(), check=True)


def _switch(command):
    _run(f"ip -n switches link {command}")


class Host:
    def __init__(self, number):
        self.name = f"host{number}"
        self.addresses = [f"10.{network}.0.{10 + number}" for network in (1, 2)]
        self._cables = [f"{self.name}-{network}" for network in (0, 1)]

    def create(self):
        _run(f"ip netns add {self.name}")
        _run(f"ip -n {self.name} link set lo up")
        for network, cable in enumerate(self._cables):
            _switch(f"add {cable} up type veth peer name eth{network} netns {self.name}")
            _run(f"ip -n {self.name} address add {self.addresses[network]}/24 dev eth{network}")
            _run(f"ip -n {self.name} link set eth{network} up")
        self.mend()

    def remove(self):
        for cable in self._cables:
            _switch(f"delete {cable}")
        _run(f"ip netns delete {self.name}")

    def cut(self):
        """At the switch, so that neither end is told."""
        for cable in self._cables:
            _switch(f"set {cable} nomaster")

    def mend(self):
        for network, cable in enumerate(self._cables):
            _switch(f"set {cable} master switch{network}")

    def slow_down(self, rate):
        """Its connection to the controller, in both directions."""
        shape = f"root tbf rate {rate} burst 4kb latency 200ms"
        _run(f"tc -n switches qdisc add dev {self._cables[0]} {shape}")
        _run(f"tc -n {self.name} qdisc add dev eth0 {shape}")

    def enter(self):
        """Moves the calling process there."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/run/netns/{self.name}") as namespace:
            if libc.setns(namespace.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWUTS):
                raise OSError(os.strerror(ctypes.get_errno()))
        socket.sethostname(self.name)

    def command(self, *words):
        name_it = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        return ["ip", "netns", "exec", self.name, *name_it, *words]


def create_switches():
    """In a namespace of their own, or this one would still hear a cable that was pulled out."""
    _run("ip netns add switches")
    for network in (0, 1):
        _switch(f"add switch{network} up type bridge")
    _run("ip link add eth0 up type veth peer name here netns switches")
    _switch("set here up master switch0")
    _run(f"ip address add {HERE}/24 dev eth0")
