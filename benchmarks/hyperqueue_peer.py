"""HyperQueue's server, worker and client, which take orders as lines of JSON.

They get a small process of their own, since each task is forked from it.
"""

import ctypes
import json
import os
import socket
import struct
import sys
from contextlib import suppress

from hyperqueue import Client, Job
from hyperqueue.cluster import LocalCluster, WorkerConfig

_SO_ATTACH_FILTER, _BPF_RETURN = 26, 6


def submit(client: Client, command: list[str], count: int, last: list[str] | None) -> None:
    job = Job()
    tasks = [job.program(command, stdout=None, stderr=None) for _ in range(count)]
    if last:
        job.program(last, stdout=None, stderr=None, deps=tasks)
    client.submit(job)


def drop_packets(descriptors: list[str]) -> None:
    """The worker is a thread of this process, so its sockets are silenced instead."""
    accept_nothing = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(accept_nothing))
    for descriptor in descriptors:
        with suppress(OSError), socket.socket(fileno=os.dup(int(descriptor))) as each:
            if each.family != socket.AF_UNIX and each.getpeername():
                each.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def serve(folder: str, slots: int) -> None:
    with LocalCluster(folder, WorkerConfig(cores=slots)) as local:
        client, first_descriptors = local.client(), os.listdir("/proc/self/fd")
        print("ready", flush=True)
        for line in sys.stdin:
            match json.loads(line):
                case ["submit", *arguments]:
                    submit(client, *arguments)
                case ["add a spare"]:
                    local.start_worker(WorkerConfig(cores=slots))
                case ["freeze"]:
                    drop_packets(first_descriptors)


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
