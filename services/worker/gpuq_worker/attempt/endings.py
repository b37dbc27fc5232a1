"""Turns what happened to an attempt into the ending that its worker reports."""

import errno
import os
import re
import signal
from itertools import chain

from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_sdk.v1.worker_service_pb2 import Ending
from gpuq_worker.keeper.container import DID_NOT_START
from gpuq_worker.keeper.run import Exit
from gpuq_worker.prepare.environments.installer import IndexAwayError
from gpuq_worker.prepare.image import ImageError
from gpuq_worker.prepare.ranges import SourceAwayError
from gpuq_worker.prepare.restore import RestoreError
from gpuq_worker.prepare.workspace import NotAsAgreedError, Workspace
from gpuq_worker.runtime.tools import ToolError

NOT_FOUND, NOT_RUNNABLE = 127, 126
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
DISK_BROKEN = (errno.EIO, errno.EROFS)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception)(?:: .*)?)")
_COMPLAINT = re.compile(r"error|exception|fatal|not found|no such|denied|cannot|failed", re.I)
_MISSING_MODULE = re.compile(rb"^ModuleNotFoundError: No module named '([\w.]+)'", re.M)
_MISSING_FILE = re.compile(
    rb"^FileNotFoundError: .*No such file or directory: '([^/'][^']*)'", re.M
)


def lost(why: str, *, node_fault: bool = False, started: bool = True) -> Ending:
    return Ending(
        outcome=pb.OUTCOME_LOST, message=text(why), node_fault=node_fault, started=started
    )


def of_preparation(error: GpuqError | OSError, worker: str, *, has_run: bool = False) -> Ending:
    """Returns the ending of an attempt whose preparation failed.

    `has_run` says that the job's environment was built before, so its requirements are valid.
    """
    if isinstance(error, IndexAwayError | ImageError | SourceAwayError) and has_run:
        return lost(f"on {worker}, {error}", node_fault=True, started=False)
    if isinstance(error, ToolError):
        return lost(f"on {worker}, {error}", node_fault=True, started=False)
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return lost(
            f"the disk of {worker} is too full ({error.strerror})", node_fault=True, started=False
        )
    if isinstance(error, OSError) and error.errno in DISK_BROKEN:
        return lost(
            f"the disk of {worker} is failing ({error.strerror})", node_fault=True, started=False
        )
    reason = pb.REASON_RESTORE_FAILED if isinstance(error, RestoreError) else pb.REASON_START_FAILED
    ending = Ending(outcome=pb.OUTCOME_FAILED, reason=reason, message=text(str(error)))
    ending.lacks_environment = isinstance(error, NotAsAgreedError)
    return ending


def before_start(ending: Ending) -> Ending:
    """The ending of a command that came before the job's own."""
    return Ending(
        outcome=ending.outcome,
        reason=ending.reason,
        message=ending.message,
        node_fault=ending.node_fault,
    )


def of_setup(ending: Ending) -> Ending:
    found = before_start(ending)
    if ending.outcome == pb.OUTCOME_FAILED and not ending.reason:
        found.reason, found.exit_code = pb.REASON_START_FAILED, ending.exit_code
        found.message = (
            f"its --setup exited with code {ending.exit_code} at its first failing command; "
            "see the log"
        )
    return found


def unfit_gpu(worker: str, needs: pb.GpuNeeds, gpu: Gpu) -> Ending:
    has = cuda.describe(cuda.version_of(gpu.cuda_version), gpu.compute_capability)
    why = f"its software needs {cuda.Needs.of(needs)}, and {worker} has {has}"
    return Ending(outcome=pb.OUTCOME_INTERRUPTED, message=why, gpu_needs=needs)


def with_likely_cause(ending: Ending, workspace: Workspace) -> Ending:
    """Adds the remedy for the ways in which a first submit most often fails."""
    if ending.outcome != pb.OUTCOME_FAILED or ending.message:
        return ending
    spec, printed = workspace.spec, workspace.log.tail()
    if module := _MISSING_MODULE.search(printed):
        remedies = [] if spec.workdir else ["send the project with --workdir"]
        installs = spec.requirements or spec.requirements_file
        remedies.append(
            "add it to its requirements" if installs else "install it with --requirements"
        )
        ending.message = f"it lacks the module {module[1].decode()}; {', or '.join(remedies)}"
    elif file := _MISSING_FILE.search(printed):
        remedy = "if that is a file of your project, send it with --workdir or --input"
        if spec.workdir:
            remedy = (
                "if git ignores that, name it after a ! in .gpuqignore, or send it with --input"
            )
        ending.message = text(f"it lacks {os.fsdecode(file[1][:200])}; {remedy}")
    else:
        ending.message = text(_error_in(printed))
    return ending


def _error_in(printed: bytes) -> str:
    """The last exception of a traceback, or else the last line if that speaks of an error."""
    lines = _COLOUR.sub("", printed.decode(errors="replace")).replace("\r", "\n").split("\n")
    lines = [line.strip() for line in lines if line.strip() and not line.startswith("[gpuq]")]
    exceptions = (found[1] for line in reversed(lines) if (found := _EXCEPTION.fullmatch(line)))
    # A launcher's own exception says only that a rank has failed.
    own = (
        each for each in exceptions if not re.search("ChildFailedError|CalledProcessError", each)
    )
    last = [line for line in lines[-1:] if _COMPLAINT.search(line)]
    has_traceback = any("Traceback" in line or line.startswith('File "') for line in lines)
    return next(chain(own if has_traceback else (), last), "")[:200]


def output_failed(own: Ending, job_id: int, worker: str, cause: str) -> Ending:
    """`own` is how the job's command has ended."""
    ending = Ending()
    ending.CopyFrom(own)
    ending.outcome, ending.reason = pb.OUTCOME_FAILED, pb.REASON_OUTPUT_FAILED
    ending.has_unstored_files, ending.failed_on_restored_files = True, False
    ending.message = text(
        f"its files could not be stored ({cause[:400]}), and are on {worker}; `gpuqctl fetch {job_id}` "
        f"brings them from there, and `gpuqctl retry {job_id}` tries to store them again"
    )
    return ending


def filled_disk(worker: str, size: int) -> Ending:
    why = (
        f"it filled the disk of {worker} with {format_size(size)}; have it delete old saves, or ask "
        "for a node with more room with --disk"
    )
    return Ending(message=text(why))


def of_exit(
    exit: Exit, stop: pb.Outcome.ValueType, program: str, worker: str, fault: str
) -> Ending:
    """Returns the ending for a command's exit.

    `stop` is why the command was asked to end, and `fault` is what is wrong with the node, if any.
    """
    if exit.cause:
        return lost(exit.cause, started=exit.started)
    if exit.errno == DID_NOT_START and fault:
        return lost(f"{worker}: {fault}", node_fault=True, started=False)
    if exit.errno:
        return _of_failed_start(exit.errno, program, worker)
    ending = Ending(started=exit.started)
    if exit.started:
        ending.signal = max(-exit.status, 0)
        ending.exit_code = 128 + ending.signal if ending.signal else exit.status
    if exit.asked:
        # A stopped command never counts as a success, even if it exits 0 on SIGTERM.
        ending.outcome = stop
    elif exit.status == 0:
        ending.outcome = pb.OUTCOME_COMPLETED
    elif fault:
        ending.MergeFrom(lost(f"{worker}: {fault}", node_fault=True))
    else:
        ending.outcome = pb.OUTCOME_FAILED
        if ending.signal:
            ending.message = _death(ending.signal)
        elif 128 < ending.exit_code < 128 + signal.SIGRTMIN:
            # That is how a shell reports a signal, which a program could also imitate.
            ending.message = f"a program that it ran probably {_death(ending.exit_code - 128)}"
    return ending


def _death(number: int) -> str:
    hint = "; the node may have run out of memory" if number == signal.SIGKILL else ""
    return f"died of signal {number} ({signal.strsignal(number)}){hint}"


def _of_failed_start(number: int, program: str, worker: str) -> Ending:
    if number in (*DISK_FULL, *DISK_BROKEN):
        return of_preparation(OSError(number, os.strerror(number)), worker)
    if number == DID_NOT_START:
        why = "its container could not start, since the image has no `sh`; use an image that has"
    elif number != errno.ENOENT:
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
    """Escapes and shortens a message, since file names may not be UTF-8 as the protocol needs."""
    return message.encode(errors="backslashreplace").decode()[:1000]
