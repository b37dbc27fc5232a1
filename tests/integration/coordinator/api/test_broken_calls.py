"""Callers that vanish, and coordinators that stop, at awkward moments.

Closing a rig fails the test if a process has logged a traceback.
"""

import itertools
import signal
import sys
import threading
import time

import grpc

from gpuq_sdk.transport.connection import Stubs, authorization, channel_arguments
from gpuq_sdk.v1 import job_service_pb2 as api
from tests.rig import until

PAIR = {"one": {}, "two": {}}
# Each of these holds open a moment that is otherwise very short.
SLOW_TO_END_CALLS = """
async def abort(*arguments, real=Gate._abort):
    try:
        await real(*arguments)
    finally:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            print("the end of the loop cancelled a call", flush=True)
Gate._abort = abort
"""
STOPPED_AS_IT_IS_DEPOSED = """
async def hold(self, real=Leadership.hold):
    try:
        await real(self)
    except Deposed:
        os.kill(os.getpid(), signal.SIGTERM)
        raise
Leadership.hold = hold
"""
FIRST_LEADER_FREEZES = """
def start(self, group, real=Term.start):
    if not os.path.exists(mark := os.environ["GPUQ_HOME"] + "-frozen"):
        os.mkdir(mark)
        print("freezing", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    real(self, group)
Term.start = start
"""
LATE_NEWS_OF_A_CANCEL = """
async def send_input(call, requests):
    async def noted():
        async for request in requests:
            print("a part arrived", flush=True)
            yield request
    work = asyncio.create_task(archives.send_input(call, noted()))
    try:
        await asyncio.shield(work)
    finally:
        await asyncio.wait([work], timeout=2)
        work.cancel()
        print("the call is over", flush=True)
jobs.ROUTES["SendInput"] = jobs.ROUTES["SendInput"][0], send_input
"""


def patched(patch):
    imports = """
import asyncio, os, signal
from gpuq_coordinator.api import archives, jobs
from gpuq_coordinator.api.gate import Gate
from gpuq_coordinator.etcd.election import Deposed, Leadership
from gpuq_coordinator.leader.term import Term
from gpuq_coordinator.main import main
"""
    return [sys.executable, "-c", f"{imports}{patch}main()"]


def dial(rig):
    credentials, options = channel_arguments(rig.join, ping_seconds=15)
    # A small window, so that the coordinator soon waits to write.
    options.append(("grpc.http2.bdp_probe", 0))
    return grpc.secure_channel(rig.join.addresses[0], credentials, options)


def test_a_reader_that_vanishes_in_mid_stream_is_no_error(rig):
    rig.add_worker("w")
    job = rig.wait(rig.sh("head -c 20M /dev/zero | tee output/large")).id
    calls = {"ReadLog": api.ReadLogRequest, "ReceiveOutput": api.ReceiveOutputRequest}
    for pause, method in itertools.product(range(10), calls):
        with dial(rig) as channel:
            call = getattr(Stubs(channel).jobs, method)
            stream = call(calls[method](job_id=job), metadata=authorization(rig.join))
            next(stream)
            time.sleep(pause / 100)
            stream.cancel()
    assert len(rig.output(job)) == 20 << 20
    assert "ERROR" not in rig.log("coordinator")


def test_a_coordinator_that_stops_cuts_no_call_short(make_rig):
    rig = make_rig(launcher=patched(SLOW_TO_END_CALLS))
    next(states := rig.client.watch(rig.sh("true")))
    assert rig.terminate("coordinator") == 0
    assert "cancelled a call" not in rig.log("coordinator")
    states.close()


def test_a_coordinator_stops_however_often_it_is_told_to(rig):
    rig.client.cluster()

    def ended():
        rig.signal("coordinator", signal.SIGTERM)
        return rig.children["coordinator"].poll() is not None

    until(ended)
    assert rig.exit_code("coordinator") == 0


def test_a_coordinator_stops_although_it_loses_the_lead_just_then(make_rig):
    rig = make_rig(coordinators=PAIR, launcher=patched(STOPPED_AS_IT_IS_DEPOSED))
    rig.freeze(old := rig.leader())
    assert rig.leader() != old
    rig.thaw(old)
    assert rig.exit_code(old) == 0


def test_a_leader_deposed_before_its_first_commit_stands_by(make_rig):
    rig = make_rig(coordinators=PAIR, launcher=patched(FIRST_LEADER_FREEZES))
    (old,) = (name for name in PAIR if "freezing" in rig.log(name))
    rig.thaw(old)
    until(lambda: "standing by" in rig.log(old).partition("freezing")[2])
    assert "ERROR" not in rig.log(old)


def test_an_input_whose_sender_vanishes_is_never_taken_for_whole(make_rig):
    rig = make_rig(launcher=patched(LATE_NEWS_OF_A_CANCEL))
    over = threading.Event()

    def parts():
        yield api.SendInputRequest(job_id=1, name="dataset", data=b"the first half")
        over.wait()

    rig.curl("/jobs", "-d", '{"command": ["true"], "dataset": true}')
    with dial(rig) as channel:
        sending = Stubs(channel).jobs.SendInput.future(parts(), metadata=authorization(rig.join))
        until(lambda: "a part arrived" in rig.log("coordinator"))
        sending.cancel()
        over.set()
    until(lambda: "the call is over" in rig.log("coordinator"))
    assert rig.job(1).reason == "AWAITING_UPLOAD"
