"""The rendezvous at which the ranks of one role find each other."""

import ipaddress
import os
import socket
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil

from cluster import ray_internals

_CONNECT_TIMEOUT = timedelta(seconds=30)


@dataclass(frozen=True)
class Rendezvous:
    """The address of a process group's store: a TCP port, or a file if the address is loopback."""

    address: str
    port: int = 0
    file: str | None = None

    def store(self, size: int, host: "Host | None", timeout: timedelta) -> Any:
        """The ranks' shared store. Rank 0 passes its `host`."""
        import torch.distributed as dist

        store: Any
        if self.file is not None:
            store = dist.FileStore(self.file, size)
        else:
            listener = host.listener.detach() if host else None
            # The host does not wait here, so a rank that cannot reach it is the first to fail, and is named.
            store = dist.TCPStore(
                self.address,
                self.port,
                size,
                bool(host),
                _CONNECT_TIMEOUT,
                wait_for_workers=False,
                master_listen_fd=listener,
            )
        # Torch leaves a given store's time-out alone, and NCCL waits on it for a rank that is still loading.
        store.set_timeout(timeout)
        return store


class Host:
    """Rank 0's side of a rendezvous, which holds the port or the file until all ranks have come."""

    def __init__(self, address: str) -> None:
        if _is_loopback(address):
            # A TCP store would ask a DNS server for the name of each connection, even of one on loopback.
            folder = ray_internals.session_folder()
            self.rendezvous = Rendezvous(address, file=str(Path(tempfile.mkdtemp(dir=folder)) / "rendezvous"))
        else:
            # Left to itself, torch would listen on every interface, at a port that might be taken by then.
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            self.listener = socket.create_server((address, 0), family=family)
            self.rendezvous = Rendezvous(address, self.listener.getsockname()[1])


def use_interface_of(address: str) -> None:
    """Make collectives use the network interface that has this address.

    Gloo would go by the host's name, which may resolve to an address that the other ranks cannot reach.
    """
    loopback = _is_loopback(address)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == ("127.0.0.1" if loopback else address) for entry in entries):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if loopback else ("GLOO_SOCKET_IFNAME",):
                os.environ.setdefault(variable, name)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:  # Ray also takes a host name for a node's address
        return address == "localhost"
