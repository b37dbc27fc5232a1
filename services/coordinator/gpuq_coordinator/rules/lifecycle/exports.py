"""Which results are to be copied into their users' buckets. leader/exporter.py copies them."""

from collections import Counter
from collections.abc import Sequence

from gpuq_coordinator.rules.model import specs
from gpuq_coordinator.rules.model.records import Table
from gpuq_coordinator.rules.model.state import State
from gpuq_sdk.contract.sources import parse_bucket
from gpuq_sdk.errors import InvalidArgumentError
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import ExportRecord, JobRecord


def planned(job: JobRecord, template: str) -> pb.Export:
    known = {"id": str(job.id), "name": job.name, **job.params}
    if unknown := set(specs.PLACEHOLDER.findall(template)) - known.keys():
        raise InvalidArgumentError(
            f"--export has {{{min(unknown)}}}, which is no parameter; it takes {', '.join(sorted(known))}"
        )
    url = specs.fill(template, known).rstrip("/")
    parse_bucket(url)
    return pb.Export(url=url, state=pb.EXPORT_STATE_PENDING)


def check_apart(urls: Sequence[str]) -> None:
    for url, count in Counter(urls).most_common(1):
        if count > 1:
            raise InvalidArgumentError(
                f"{count:,} jobs would overwrite each other's files in {url[:200]}; give --export "
                "with {id} in it"
            )


def is_due(job: JobRecord) -> bool:
    is_wanted = job.export.state in (pb.EXPORT_STATE_PENDING, pb.EXPORT_STATE_FAILING)
    return is_wanted and job.state == pb.JOB_STATE_COMPLETED


def mark_if_due(state: State, job: JobRecord) -> None:
    if is_due(job):
        state.exports[str(job.id)] = ExportRecord(job_id=job.id)
        state.touch(Table.EXPORTS, str(job.id))


def change(state: State, job: JobRecord, template: str) -> None:
    if template:
        job.export.CopyFrom(planned(job, template))
    else:
        job.ClearField("export")
    if str(job.id) in state.exports:  # This calls off a copy that is under way.
        state.touch(Table.EXPORTS, str(job.id))
    mark_if_due(state, job)
