"""Reads a job's log across the breaks of its stream."""

from collections.abc import Iterator

from gpuq_sdk.models.logs import LogPart
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1.job_service_pb2 import ReadLogRequest


def read(connection: Connection, request: ReadLogRequest) -> Iterator[LogPart]:
    began = 0
    parts = connection.stream(lambda to: to.jobs.ReadLog, lambda: request, persist=request.follow)
    for part in parts:
        # The request now says where to go on if the stream breaks.
        has_ended = part.HasField("ended")
        request.attempt = part.attempt + 1 if has_ended else part.attempt
        request.offset = 0 if has_ended else part.next_offset
        request.ClearField("tail_lines")
        if not part.HasField("began") or part.attempt > began:
            began = part.attempt
            yield LogPart.of(part)
        if request.single_attempt and has_ended:
            return
