"""The network interface on which the nodes of a SLURM job reach each other."""

import os
import socket
from contextlib import suppress

import psutil
from submitit.slurm.slurm import SlurmJobEnvironment


def point_gloo_at_other_nodes() -> None:
    """By itself Gloo listens on the address of the host's name, which on many nodes is a loopback address."""
    job = SlurmJobEnvironment()
    # SLURM lists the nodes in the order of their ranks, and the one before the first is the last.
    if "GLOO_SOCKET_IFNAME" not in os.environ and (name := interface_towards(job.hostnames[job.node - 1])):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def interface_towards(host: str) -> str | None:
    """None if there is no IPv4 route to the host."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 9))  # this only looks up the route: nothing is sent
        for name, addresses in psutil.net_if_addrs().items():
            if probe.getsockname()[0] in (entry.address for entry in addresses):
                return name
    return None
