"""Turns what happened to an attempt into the ending that its worker reports."""

import errno
import os
import signal
from pathlib import Path

from google.protobuf.message import DecodeError

from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import EndingRecord
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.keeper.run import Exit
from gpuq_worker.workspace import RestoreError

NOT_FOUND, NOT_RUNNABLE = 127, 126
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)

RECORD_VERSION = 1


def lost(why: str, node_fault: bool = False, started: bool = True) -> Ending:
    return Ending(
        outcome=pb.OUTCOME_LOST, message=text(why), node_fault=node_fault, started=started
    )


def of_preparation(error: GpuqError | OSError, worker: str) -> Ending:
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return lost(f"the disk of {worker} is too full ({error.strerror})", True, started=False)
    reason = pb.REASON_RESTORE_FAILED if isinstance(error, RestoreError) else pb.REASON_START_FAILED
    return Ending(outcome=pb.OUTCOME_FAILED, reason=reason, message=text(str(error)))


def output_failed(why: str) -> Ending:
    return Ending(outcome=pb.OUTCOME_FAILED, reason=pb.REASON_OUTPUT_FAILED, message=text(why))


def of_exit(
    exit: Exit, stop: pb.Outcome.ValueType, program: str, worker: str, fault: str
) -> Ending:
    """`stop` is why it was asked to end, if it was; `fault` what is wrong with the node."""
    if exit.cause:
        return lost(exit.cause, started=exit.started)
    if exit.errno:
        return _of_failed_start(exit.errno, program, worker)
    ending = Ending(started=exit.started)
    if exit.started:
        ending.signal = max(-exit.status, 0)
        ending.exit_code = 128 + ending.signal if ending.signal else exit.status
    if exit.asked:
        # Never a success, even if it exits 0 on SIGTERM.
        ending.outcome = stop
    elif exit.status == 0:
        ending.outcome = pb.OUTCOME_COMPLETED
    elif fault:
        ending.MergeFrom(lost(f"{worker}: {fault}", node_fault=True))
    else:
        ending.outcome = pb.OUTCOME_FAILED
        if ending.signal:
            hint = "; the node may have run out of memory" * (ending.signal == signal.SIGKILL)
            ending.message = (
                f"died of signal {ending.signal} ({signal.strsignal(ending.signal)}){hint}"
            )
    return ending


def _of_failed_start(number: int, program: str, worker: str) -> Ending:
    if number in DISK_FULL:
        return of_preparation(OSError(number, os.strerror(number)), worker)
    if number != errno.ENOENT:
        why = f"cannot run {program!r} on {worker}: {os.strerror(number)}"
    elif " " in program:
        why = f"{program!r} was not found on {worker}; no shell is used, so write -- bash -c '...'"
    else:
        why = f"{program!r} was not found on {worker}; install it there, or send it with --workdir"
    return Ending(
        outcome=pb.OUTCOME_FAILED,
        reason=pb.REASON_START_FAILED,
        exit_code=NOT_FOUND if number == errno.ENOENT else NOT_RUNNABLE,
        message=text(why),
    )


def text(message: str) -> str:
    """File names need not be UTF-8, and the protocol's strings must."""
    return message.encode(errors="backslashreplace").decode()[:1000]


def save(record: EndingRecord, folder: Path) -> None:
    with open(draft := f"{folder}/ending.new", "wb") as file:
        file.write(record.SerializeToString())
    os.rename(draft, f"{folder}/ending")


def recover(folder: Path, boot_id: str, worker: str) -> EndingRecord:
    """What an earlier process saved, if its output can be trusted. Else the attempt is lost."""
    try:
        found = EndingRecord.FromString((folder / "ending").read_bytes())
    except (FileNotFoundError, DecodeError):
        found = EndingRecord()
    if found.version == RECORD_VERSION and (found.stored or found.boot_id == boot_id):
        return found
    ending = lost(f"{worker} was restarted")
    return EndingRecord(version=RECORD_VERSION, boot_id=boot_id, ending=ending, stored=True)
