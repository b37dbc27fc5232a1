"""Every submit option, once.

The SDK's keywords, the flags of `submit` and `rerun`, the keys of a job file, the body of an HTTP
submit, a job's JSON and the manual's reference all come from this table. To add an option, add its
field to JobSpec and an entry here, and run `make generate`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, TypedDict

from gpuq_sdk.contract import values
from gpuq_sdk.contract.limits import MAX_NODES, MAX_RETRIES
from gpuq_sdk.contract.selection import Ids
from gpuq_sdk.v1.job_pb2 import JobSpec

PathLike = str | os.PathLike[str]
Duration = str | float
Size = str | int


class Group(Enum):
    """The headings under which --help and the manual list the options, in their order."""

    COMMON = "Common options"
    PROJECT = "Environment and data"
    SAVING = "Saving and resuming"
    PLACEMENT = "Where and when it runs"
    SWEEPS = "Several jobs"
    FAILURES = "Failures and limits"
    OTHER = "Other options"


@dataclass(frozen=True)
class Option:
    """One entry of the table."""

    usage: str
    """Its flag and what follows it, such as "--gpus N". Empty if it has no flag."""
    type: values.ValueType
    field: str
    """Where a SubmitJobRequest carries it. Empty if it only adds to another option."""
    group: Group
    help: str

    @property
    def flag(self) -> str:
        return self.usage.partition(" ")[0]

    @property
    def spec_field(self) -> str:
        return self.field.removeprefix("spec.") if self.field.startswith("spec.") else ""


# fmt: off
class Options(TypedDict, total=False):
    """The options of one job. Durations are seconds or text, and sizes are bytes or text."""

    workdir: Annotated[PathLike, Option(
        "--workdir DIR", values.UPLOAD, "spec.workdir", Group.COMMON,
        "Upload this folder, less what git ignores and what .gpuqignore names.")]
    requirements: Annotated[PathLike, Option(
        "--requirements FILE", values.FILE, "spec.requirements_file", Group.COMMON,
        "Run in an environment built from a list, pyproject.toml, lock file or environment.yml.")]
    gpus: Annotated[int, Option(
        "--gpus N", values.COUNT, "spec.gpus", Group.COMMON,
        "GPUs, on each of the job's nodes.")]
    rehearse: Annotated[bool, Option(
        "--rehearse", values.SWITCH, "spec.rehearse", Group.COMMON,
        "Kill and resume it once after its first save, and fail if that goes badly. A sweep waits.")]
    inputs: Annotated[Mapping[str, PathLike | int], Option(
        "--input NAME=PATH|URL|job:ID", values.INPUTS, "spec.inputs", Group.COMMON,
        "Appears at input/NAME. The node fetches an s3://, https:// or hf:// URL itself.")]
    env: Annotated[Mapping[str, str], Option(
        "--env K[=V]", values.VARIABLES, "spec.env", Group.COMMON,
        "A variable; without =V, its value here.")]
    secrets: Annotated[Mapping[str, str] | Sequence[str], Option(
        "--secret K", values.SECRETS, "spec.secrets", Group.COMMON,
        "A variable from the env file, from here, or stored by `gpuqctl secret set`. It is masked in logs.")]
    name: Annotated[str, Option(
        "--name N", values.TEXT, "spec.name", Group.COMMON,
        "Default: the script's or the program's name.")]

    env_file: Annotated[PathLike, Option(
        "--env-file FILE", values.FILE, "", Group.PROJECT,
        "Variables, as dotenv reads them.")]
    image: Annotated[str, Option(
        "--image IMAGE", values.IMAGE, "spec.image", Group.PROJECT,
        "Run in this container image.")]
    extras: Annotated[Sequence[str], Option(
        "--extra NAME", values.NAMES, "spec.extras", Group.PROJECT,
        "Also install this extra or dependency group.")]
    setup: Annotated[str, Option(
        "--setup COMMAND", values.TEXT, "spec.setup", Group.PROJECT,
        "Run by bash in the job's folder and environment, before each attempt.")]
    dataset: Annotated[PathLike, Option(
        "--dataset PATH|URL", values.DATASET, "", Group.PROJECT,
        "The same as --input dataset=PATH.")]
    export: Annotated[str, Option(
        "--export s3://BUCKET/PREFIX", values.TEXT, "spec.export", Group.PROJECT,
        "Copy the result there as plain files. {id}, {name} and parameters are filled in.")]
    dataset_ref: Annotated[str, Option(
        "--dataset-ref TEXT", values.TEXT, "spec.dataset_ref", Group.PROJECT,
        "A name that the job loads itself: GPUQ_DATASET_REF.")]

    on_resume: Annotated[str | Sequence[str], Option(
        "--on-resume ARGS", values.ARGUMENTS, "spec.on_resume", Group.SAVING,
        "Resume with these arguments, and not as gpuq finds. {checkpoint} is the save, {step} its number.")]
    no_hook: Annotated[bool, Option(
        "--no-hook", values.SWITCH, "spec.no_hook", Group.SAVING,
        "Load nothing into its Python. gpuq then neither finds how it resumes nor checks that.")]
    save: Annotated[Sequence[PathLike], Option(
        "--save PATH", values.SAVED_PATHS, "spec.save", Group.SAVING,
        "Checkpoints hold only this folder, file or glob, and output/. Default: all that it writes.")]
    exclude: Annotated[Sequence[str], Option(
        "--exclude GLOB", values.EXCLUDED, "spec.exclude", Group.SAVING,
        "Neither store nor restore what this names, in gitignore's syntax.")]
    start_over: Annotated[bool, Option(
        "--start-over", values.SWITCH, "spec.start_over", Group.SAVING,
        "Begin every attempt in a clean folder.")]
    checkpoint_every: Annotated[Duration, Option(
        "--checkpoint-every D", values.INTERVAL, "spec.checkpoint_every_seconds", Group.SAVING,
        "Least time between checkpoints, or off. Default: auto, which is 60s where traffic is free.")]
    keep_checkpoints: Annotated[int, Option(
        "--keep-checkpoints N", values.whole_number(1, 100), "spec.keep_checkpoints", Group.SAVING,
        "How many checkpoints to keep (3).")]
    resume_from: Annotated[int, Option(
        "--resume-from JOB", values.JOB, "spec.resume_from", Group.SAVING,
        "Start from that job's newest good checkpoint.")]
    resume_checkpoint: Annotated[int, Option(
        "--resume-checkpoint N", values.COUNT, "spec.resume_checkpoint", Group.SAVING,
        "With --resume-from, start from the checkpoint of this number.")]

    nodes: Annotated[int, Option(
        "--nodes N", values.whole_number(1, MAX_NODES), "spec.nodes", Group.PLACEMENT,
        "Run on N nodes of one network at once, with torchrun's variables set.")]
    vram: Annotated[Size, Option(
        "--vram S", values.SIZE, "spec.vram_bytes", Group.PLACEMENT,
        "Least memory of each GPU, such as 80G.")]
    ram: Annotated[Size, Option(
        "--ram S", values.SIZE, "spec.ram_bytes", Group.PLACEMENT,
        "Least memory of the node.")]
    disk: Annotated[Size, Option(
        "--disk S", values.SIZE, "spec.disk_bytes", Group.PLACEMENT,
        "Least free disk space of the node.")]
    cuda: Annotated[str, Option(
        "--cuda VERSION", values.CUDA, "spec.cuda", Group.PLACEMENT,
        "Least CUDA version of the driver; 0: any GPU. Default: what its packages or image need.")]
    classes: Annotated[Sequence[str], Option(
        "--class C", values.NAMES, "spec.classes", Group.PLACEMENT,
        "Run on the next idle member of C.")]
    worker: Annotated[str, Option(
        "--worker TARGET", values.TEXT, "spec.target", Group.PLACEMENT,
        "Pin to a worker, where jobs run in order, or to a node.")]
    after: Annotated[Ids, Option(
        "--after JOBS", values.JOBS, "spec.after", Group.PLACEMENT,
        "Start once these have completed.")]
    after_any: Annotated[Ids, Option(
        "--after-any JOBS", values.JOBS, "spec.after_any", Group.PLACEMENT,
        "Start once these have ended in any way.")]
    priority: Annotated[int, Option(
        "--priority N", values.whole_number(-(2**31), 2**31 - 1), "spec.priority", Group.PLACEMENT,
        "Higher runs first.")]
    preemptible: Annotated[bool, Option(
        "--preemptible", values.SWITCH, "spec.preemptible", Group.PLACEMENT,
        "May be checkpointed and requeued for a higher priority.")]

    retries: Annotated[int, Option(
        "--retries N", values.whole_number(0, MAX_RETRIES), "spec.retries", Group.FAILURES,
        "Further attempts after a failure. Default: none.")]
    time_limit: Annotated[Duration, Option(
        "--time-limit D", values.DURATION, "spec.time_limit_seconds", Group.FAILURES,
        "Run time allowed to each attempt; 0: no limit.")]
    silence_limit: Annotated[Duration, Option(
        "--silence-limit D", values.DURATION, "spec.silence_limit_seconds", Group.FAILURES,
        "End an attempt that neither prints nor saves for this long; 0: no limit.")]
    idle_limit: Annotated[Duration, Option(
        "--idle-limit D", values.DURATION, "spec.idle_limit_seconds", Group.FAILURES,
        "End an attempt that does nothing for this long; 0: no limit. Default: 1h on a rented machine.")]
    max_cost: Annotated[float | str, Option(
        "--max-cost DOLLARS", values.DOLLARS, "spec.max_cost", Group.FAILURES,
        "For the whole submit. At this limit its jobs are checkpointed and held; 0: no limit.")]
    keep_failed: Annotated[Duration, Option(
        "--keep-failed D", values.DURATION, "spec.keep_failed_seconds", Group.FAILURES,
        "How long its folder stays open to exec after a failure (1h).")]
    stop_signal: Annotated[str, Option(
        "--stop-signal SIG", values.SIGNAL, "spec.stop_signal", Group.FAILURES,
        "Sent in place of SIGTERM, such as USR1 or INT.")]
    grace: Annotated[Duration, Option(
        "--grace D", values.DURATION, "spec.grace_seconds", Group.FAILURES,
        "Time from the stop signal to SIGKILL (30s).")]
    lost_after: Annotated[Duration, Option(
        "--lost-after D", values.DURATION, "spec.lost_after_seconds", Group.FAILURES,
        "How long its worker may be silent.")]
    no_requeue: Annotated[bool, Option(
        "--no-requeue", values.SWITCH, "spec.no_requeue", Group.FAILURES,
        "Fail rather than run again after a loss or interruption.")]
    no_overlap: Annotated[bool, Option(
        "--no-overlap", values.SWITCH, "spec.no_overlap", Group.FAILURES,
        "A cut-off worker kills it before it starts elsewhere.")]

    metrics: Annotated[Mapping[str, str], Option(
        "--metric NAME=REGEX", values.PATTERNS, "spec.metrics", Group.OTHER,
        "The first group of each match in the log is a value of the metric NAME.")]
    share: Annotated[bool, Option(
        "--share", values.SWITCH, "spec.share", Group.OTHER,
        "Let every user read its files and log, and take it as an input.")]
    request_id: Annotated[str, Option(
        "--request-id ID", values.TEXT, "request_id", Group.OTHER,
        "The same id never makes a second job.")]
    git_commit: Annotated[str, Option(
        "", values.TEXT, "spec.git_commit", Group.OTHER,
        "The commit, for the record. Default: that of the workdir's checkout.")]


class SweepOptions(Options, total=False):
    """The options of one job, and those that make several."""

    params: Annotated[Mapping[str, str | Iterable[object]], Option(
        "--param K=a,b,c|K=0..9", values.PARAMS, "params", Group.COMMON,
        "Sweep; {K} is replaced in arguments.")]
    each: Annotated[Ids, Option(
        "--each JOBS", values.JOBS, "each", Group.SWEEPS,
        "One job after each, with its parameters and output.")]
    chain: Annotated[bool, Option(
        "--chain", values.SWITCH, "chain", Group.SWEEPS,
        "Each script after the one before, with its output at input/previous.")]
    max_parallel: Annotated[int, Option(
        "--max-parallel N", values.COUNT, "max_parallel", Group.SWEEPS,
        "Run at most N at once.")]
    stop_worst: Annotated[str, Option(
        "--stop-worst [-]METRIC", values.TEXT, "spec.stop_worst", Group.SWEEPS,
        "Stop the runs that fall behind, or log NaN. Lower is better; with a dash, higher.")]
    dry_run: Annotated[bool, Option(
        "--dry-run", values.SWITCH, "dry_run", Group.SWEEPS,
        "Only list the jobs that this would make.")]
# fmt: on


TABLE: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in SweepOptions.__annotations__.items()
}
"""The options by their names in the SDK and over HTTP."""
_NAMES = {option.spec_field: name for name, option in TABLE.items() if option.spec_field}


def set_in(spec: JobSpec) -> dict[str, Any]:
    """The options that a spec sets, as JSON values. Secrets are only named."""
    found: dict[str, Any] = {"requirements": True} if spec.requirements else {}
    for field, value in spec.ListFields():
        if field.name == "secrets":
            value = sorted(value)
        elif field.name == "inputs":
            value = {e.name: f"job:{e.job_id}" if e.job_id else e.url or True for e in value}
        elif isinstance(value, Mapping):
            value = dict(sorted(value.items()))
        elif not isinstance(value, str | int | float):
            value = list(value) if field.name in _NAMES else None
        if field.name in _NAMES and TABLE[_NAMES[field.name]].flag:
            found[_NAMES[field.name]] = value
    return found
