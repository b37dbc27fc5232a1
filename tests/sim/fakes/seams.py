"""Puts the fakes in the place of the real things, for the rest of this process's life."""

import asyncio
import fcntl
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import psutil

from gpuq_coordinator import server
from gpuq_coordinator.leader import courier as real_courier
from gpuq_coordinator.store import bucket
from gpuq_host import clock
from gpuq_sdk.contract.units import GIB, KIB
from gpuq_sdk.snapshot.http import Http
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_worker.agent import settings
from gpuq_worker.attempt.hooks import group
from gpuq_worker.checkpoint import reads
from gpuq_worker.keeper import tree
from gpuq_worker.node import cache, gpu, health, pieces, usage
from gpuq_worker.node.python import hook_code, interpreter
from tests.sim.fakes import courier, disk, keeper, kernel, peers, rpc, store, threads
from tests.sim.fakes.kernel import EPOCH, current, loop

# Work takes no virtual time. Code that paces itself by its processor time is told that it took this.
WORK_SECONDS = 0.005


def install(seed):
    _chance(seed)
    _clock()
    _threads()
    _transport()
    _store()
    _processes()
    _disk()
    _machine()


def _chance(seed):
    kernel.dice.seed(f"{seed} delays")
    random.seed(f"{seed} jitter")
    os.urandom = random._urandom = random.Random(f"{seed} secrets").randbytes


def _clock():
    time.monotonic = threading._time = loop.time
    time.time = lambda: EPOCH + loop.now
    time.time_ns = disk.time_ns
    time.clock_gettime = lambda which: loop.now + (0 if which == time.CLOCK_BOOTTIME else EPOCH)
    time.clock_getres = lambda which: 0.004
    readings = iter(range(2**62))
    time.thread_time = lambda: next(readings) * WORK_SECONDS
    time.sleep = threads.sleep
    clock._OFFSET = EPOCH


def _threads():
    threading.Lock = threading._allocate_lock = threads.Lock
    threading.Thread.start = lambda thread: threads.start(thread.run)
    for name in ("__init__", "submit", "shutdown"):
        setattr(ThreadPoolExecutor, name, getattr(threads.Executor, name))
    loop.run_in_executor = threads.run_in_executor


def _transport():
    grpc.secure_channel = rpc.BlockingChannel
    grpc.aio.secure_channel = rpc.AsyncChannel
    grpc.aio.insecure_channel = lambda address, options: rpc.AsyncChannel(address, None, options)
    grpc.aio.server = rpc.Server
    grpc.ssl_channel_credentials = lambda *certificates: None
    group._listen, group._try = peers.listen, peers.reach
    asyncio.start_server = peers.start_server
    real_courier.send = courier.send


def _store():
    bucket.Minio = store.Minio
    Http._pool = lambda http, *where: store.ConnectionPool(http._timeout)


def _processes():
    subprocess.Popen, loop.create_unix_connection = keeper.Popen, keeper.connect
    os.getpid, os.getsid = keeper.own_pid, lambda pid: current().session
    os.kill, os.waitpid, os._exit = keeper.kill, keeper.waitpid, keeper.exit_now
    for name in ("look_up", "everyone", "variable", "open_for_writing", "become_subreaper"):
        setattr(tree, name, getattr(keeper, name))


def _disk():
    os.stat, os.lstat, os.fstat, os.utime = disk.stat, disk.lstat, disk.fstat, disk.utime
    os.listdir, os.scandir = disk.listdir, disk.SortedEntries
    fcntl.flock, fcntl.fcntl = disk.flock, disk.control
    stamp = FileStat.stamp.fget
    FileStat.stamp = property(lambda node: stamp(FileStat(*node[:4], disk.serial_of(node.inode))))
    reads.has_access_times = lambda scratch: True
    # So that small saves, which are quick to simulate, reach the node's cache too.
    pieces.MIN_BYTES = 16 * KIB
    cache.MAX_SAVED_ENTRIES = 4


def _machine():
    shutil.disk_usage = lambda path: SimpleNamespace(total=200 * GIB, free=100 * GIB)
    psutil.disk_partitions, psutil.net_if_addrs = lambda all: [], dict
    settings.ram_bytes = lambda: 64 * GIB
    gpu.read = lambda card: gpu.Reading()
    gpu.prove, gpu.users = lambda card: gpu.Proof("", needs_uuid=False), list
    usage.measure = lambda pids: (0, GIB)
    health.own_address, health.interface_with = lambda towards: "", lambda address: "eth0"
    psutil.net_io_counters = lambda *_, **__: {"eth0": store.counters(current().machine)}
    hook_code.HookCode.provide = lambda code: False
    interpreter.probe = lambda python, variables: None
    server.Archives = _Archives


class _Archives:
    """Simulated machines install nothing."""

    async def prepare(self, machine):
        pass
