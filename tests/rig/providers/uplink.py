"""A machine's own network: a namespace behind a shaped link, whose far end counts the bytes for the bill."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

from gpuq_sdk import join as joins
from tests.rig.link import Link

IP, TC = (shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") for name in ("ip", "tc"))
IS_POSSIBLE = os.geteuid() == 0 and bool(IP and TC)
_numbers = itertools.count()


class Uplink:
    """The machine reaches nothing but the ports that `lead_through` opens at the far end."""

    def __init__(self, mbit):
        number = next(_numbers)
        self._name = f"gq{os.getpid():x}-{number:x}"
        # 198.18.0.0/15 is set aside for tests.
        net = f"198.{18 + os.getpid() % 2}.{os.getpid() // 2 % 256}"
        self._far, near = (f"{net}.{number % 128 * 2 + end}" for end in (0, 1))
        self._link, self._last = Link(), None
        self.prefix = [IP, "netns", "exec", self._name]
        shape = f"root tbf rate {mbit}mbit burst 256kb latency 50ms"
        for command in (
            f"{IP} netns add {self._name}",
            f"{IP} link add {self._name} type veth peer name uplink netns {self._name}",
            f"{IP} address add {self._far} peer {near} dev {self._name}",
            f"{IP} -n {self._name} address add {near} peer {self._far} dev uplink",
            f"{IP} link set {self._name} up",
            f"{IP} -n {self._name} link set uplink up",
            f"{IP} -n {self._name} link set lo up",
            f"{TC} qdisc add dev {self._name} {shape}",
            f"{TC} -n {self._name} qdisc add dev uplink {shape}",
        ):
            subprocess.run(command.split(), check=True)

    def lead_through(self, join, store_port):
        """Returns the variables with which a worker in the namespace reaches the cluster."""
        parsed = joins.decode(join)
        ports = [int(each.rpartition(":")[2]) for each in parsed.addresses]
        parsed.server_name = parsed.server_name or parsed.addresses[0].rpartition(":")[0]
        return {
            "GPUQ_JOIN": joins.encode(parsed),
            "GPUQ_COORDINATOR": ",".join(self._link.to(port, self._far) for port in ports),
            "GPUQ_STORE_ADDRESS": self._link.to(store_port, self._far),
        }

    def moved(self):
        """The bytes that have left the machine, and those that have arrived there."""
        counters = Path(f"/sys/class/net/{self._name}/statistics")
        return self._last or [int((counters / f"{way}_bytes").read_text()) for way in ("rx", "tx")]

    def close(self):
        if self._last is None:
            self._last = self.moved()
            self._link.close()
            subprocess.run([IP, "link", "delete", self._name], check=True)
            subprocess.run([IP, "netns", "delete", self._name], check=True)
