"""The client's calls about jobs. admin.py has those about the fleet."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from gpuq_sdk import join as joins
from gpuq_sdk.client import submission
from gpuq_sdk.client.fleet import FleetCalls
from gpuq_sdk.client.secrets import SecretCalls
from gpuq_sdk.contract import request as requests
from gpuq_sdk.contract import values
from gpuq_sdk.contract.options import Duration, Options, PathLike, SweepOptions
from gpuq_sdk.contract.selection import Ids, Jobs, one_id, selector, utf8
from gpuq_sdk.contract.units import format_duration, parse_duration
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError, StateError, WaitTimeoutError
from gpuq_sdk.models.jobs import Job, LogPart
from gpuq_sdk.transport.connection import PATIENCE, Connection
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api

if TYPE_CHECKING:
    from gpuq_sdk.client.fetch import Choice
    from gpuq_sdk.models.results import Series, Usage
    from gpuq_sdk.transport.tunnels import Tunnel

log = logging.getLogger("gpuq_sdk")

EVERY_JOB = Jobs()
Progress = Callable[[str, int, int], None]
"""Takes what is being transferred, the bytes done, and the bytes in all."""


class Client(SecretCalls, FleetCalls):
    """A connection to a cluster. Safe to share between threads.

    `join` defaults to GPUQ_JOIN, then to the saved login. A call waits `patience` seconds for a
    coordinator that is away. Warnings go to `on_note`, or else to the logger `gpuq_sdk`.
    """

    def __init__(
        self,
        join: str | None = None,
        *,
        patience: float = PATIENCE,
        on_note: Callable[[str], None] | None = None,
        on_progress: Progress | None = None,
    ) -> None:
        self._connection = Connection(joins.find(join), patience)
        self._note = on_note or (lambda note: log.warning("%s", note))
        self._progress = on_progress or (lambda what, done, total: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        command: Sequence[str] = (),
        *,
        script: PathLike | None = None,
        file: PathLike | None = None,
        **options: Unpack[Options],
    ) -> Job:
        """Queues a command, a script with `command` as its arguments, or the job in a job file."""
        scripts = [] if script is None else [script]
        return self.submit_many(command, scripts=scripts, file=file, **cast(SweepOptions, options))[
            0
        ]

    def submit_many(
        self,
        command: Sequence[str] = (),
        *,
        scripts: Sequence[PathLike] = (),
        file: PathLike | None = None,
        **options: Unpack[SweepOptions],
    ) -> list[Job]:
        """Queues a sweep, a chain or several scripts. It returns once their inputs are stored.

        What is given here overrides the job file.
        """
        given: Mapping[str, Any] = options
        if file is not None:
            from gpuq_sdk.project import job_file

            job = job_file.read(file).overridden(command, scripts, options)
            command, scripts, given = job.command, job.scripts, job.options
        gathered = submission.gather(command, scripts, given, self._note)
        response = self._connection.call(lambda to: to.jobs.SubmitJob, gathered.request)
        return self._upload(gathered, response)

    def rerun(
        self, job_id: int | Job, arguments: Sequence[str] = (), **options: Unpack[SweepOptions]
    ) -> list[Job]:
        """Queues a job's stored code, inputs and options again, as a new job or a sweep.

        `options` override the job's own, and `arguments` are added to its command.
        """
        gathered = submission.gather(arguments, (), options, self._note)
        changes = gathered.request
        job = self._get(job_id)
        if changes.spec.workdir and job.spec.HasField("script"):
            script = submission.script_in(options["workdir"], job.spec.script.name)
            changes.scripts.extend([script] if script else [])
        if changes.spec.workdir and job.spec.requirements and not options.get("requirements"):
            self._note(
                f"it keeps job {job.id}'s requirements as they were; to read them again, add "
                "--requirements FILE"
            )
        request = requests.rerun(job.id, changes, options)
        response = self._connection.call(lambda to: to.jobs.RerunJob, request)
        return self._upload(gathered, response.submitted)

    def get(self, job_id: int | Job) -> Job:
        """One job, with its spec."""
        return Job.of(self._get(job_id))

    def jobs(
        self, jobs: Jobs | Ids = EVERY_JOB, *, limit: int | None = None, with_specs: bool = False
    ) -> list[Job]:
        """Jobs in the order of their ids; with no argument, all of them."""
        request, found = (
            api.ListJobsRequest(
                selector=selector(jobs), page_size=limit or 0, with_specs=with_specs
            ),
            [],
        )
        if not (request.selector.ids or isinstance(jobs, Jobs)):
            return []
        while True:
            page = self._connection.call(lambda to: to.jobs.ListJobs, request)
            found += _jobs(page.jobs)
            if not page.next_page_token or (limit and len(found) >= limit):
                return found[:limit]
            request.page_token = page.next_page_token

    def recently_finished(self, *, with_specs: bool = False) -> list[Job]:
        """The 20 jobs that ended last."""
        request = api.ListJobsRequest(recently_finished=True, with_specs=with_specs)
        return _jobs(self._connection.call(lambda to: to.jobs.ListJobs, request).jobs)

    def watch(self, job_id: int | Job, *, timeout: Duration | None = None) -> Iterator[Job]:
        """The job now and after each change, until it ends. It outlasts any outage."""
        return self._watch(self._get(job_id), _deadline(timeout))

    def wait(self, job_id: int | Job, *, timeout: Duration | None = None) -> Job:
        """Returns the job once it has ended, in whatever way. It outlasts any outage."""
        return self.wait_all(job_id, timeout=timeout)[0]

    def wait_all(self, jobs: Jobs | Ids, *, timeout: Duration | None = None) -> list[Job]:
        """Waits for the jobs that match now."""
        until, found = _deadline(timeout), self.jobs(jobs)
        for index, job in enumerate(found):
            try:
                if not job.state.final:
                    *_, found[index] = self._watch(pb.Job(id=job.id), until)
            except WaitTimeoutError:
                waited = format_duration(parse_duration(timeout or 0))
                raise WaitTimeoutError(f"job {job.id} has not ended after {waited}") from None
        return found

    def logs(
        self,
        job_id: int | Job,
        *,
        follow: bool = False,
        attempt: int | None = None,
        tail: int | None = None,
        rank: int = 0,
    ) -> Iterator[LogPart]:
        """All attempts in order. With `follow` it ends with the job, and outlasts any outage."""
        request = api.ReadLogRequest(
            job_id=self._get(job_id).id,
            attempt=attempt or 0,
            single_attempt=bool(attempt),
            follow=follow,
            tail_lines=tail,
            rank=rank,
        )
        began = 0
        for part in self._connection.stream(
            lambda to: to.jobs.ReadLog, lambda: request, persist=follow
        ):
            # The request now says where to go on if the stream breaks.
            request.attempt, request.offset = part.attempt, part.next_offset
            request.ClearField("tail_lines")
            if part.HasField("ended"):
                request.attempt, request.offset = part.attempt + 1, 0
            if not part.HasField("began") or part.attempt > began:
                began = part.attempt
                yield LogPart.of(part)
            if attempt and part.HasField("ended"):
                return

    def metrics(self, jobs: Jobs | Ids, names: Sequence[str] = ()) -> list["Series"]:
        """The jobs' series across their attempts: all of them, or those with these names."""
        from gpuq_sdk.models.results import Series

        wanted, found = [names] if isinstance(names, str) else list(names), []
        for job in self.jobs(jobs):
            if job.metrics:
                request = api.GetSeriesRequest(job_id=job.id, names=map(utf8, wanted))
                answer = self._connection.call(lambda to: to.jobs.GetSeries, request)
                found += [Series.of(job.id, each) for each in answer.series]
        return found

    def usage(
        self, jobs: Jobs | Ids = EVERY_JOB, *, since: Duration = 0, by: str = "user"
    ) -> list["Usage"]:
        """GPU time, lost time and cost, by "user", "node" or "job". Removed jobs count too.

        `since` is how far back to count. Without `jobs`, there are also rows for the time that pools
        paid for and no job used.
        """
        from gpuq_sdk.models.results import Usage, grouping

        request = api.GetUsageRequest(
            selector=selector(jobs), since_seconds=parse_duration(since), by=grouping(by)
        )
        if not (request.selector.ids or isinstance(jobs, Jobs)):
            return []
        rows = self._connection.call(lambda to: to.jobs.GetUsage, request).rows
        return [Usage.of(row) for row in rows]

    def cancel(self, jobs: Jobs | Ids, *, dry_run: bool = False) -> list[Job]:
        """Returns the jobs that are cancelled or stopping now; ended ones stay as they are."""
        request = api.CancelJobsRequest(selector=selector(jobs), dry_run=dry_run)
        return _jobs(self._connection.call(lambda to: to.jobs.CancelJobs, request).jobs)

    def retry(
        self,
        jobs: Jobs | Ids,
        *,
        fresh: bool = False,
        checkpoint: int | None = None,
        dry_run: bool = False,
    ) -> list[Job]:
        """Queues failed or cancelled jobs again. Each resumes from its newest checkpoint.

        `checkpoint` picks another checkpoint by its number, and `fresh` starts from nothing. A job
        whose result could not be stored does not run again, but has that stored.
        """
        request = api.RetryJobsRequest(
            selector=selector(jobs),
            fresh=fresh,
            checkpoint=checkpoint or 0,
            dry_run=dry_run,
            request_id=secrets.token_hex(8),
        )
        return _jobs(self._connection.call(lambda to: to.jobs.RetryJobs, request).jobs)

    def update(
        self,
        jobs: Jobs | Ids,
        *,
        priority: int | None = None,
        time_limit: Duration | None = None,
        classes: Sequence[str] = (),
        worker: str | None = None,
        exclude: Sequence[str] = (),
        share: bool | None = None,
        dry_run: bool = False,
    ) -> list[Job]:
        """`classes` or `worker` replaces both old values; worker="" lets a job run anywhere.
        `exclude` adds to the job's patterns. `share` alone also changes finished jobs.
        """
        request = api.UpdateJobsRequest(
            selector=selector(jobs),
            priority=priority,
            time_limit_seconds=None if time_limit is None else parse_duration(time_limit),
            classes=map(utf8, classes),
            target=worker and utf8(worker),
            exclude=exclude and values.EXCLUDED.parse(exclude),
            share=share,
            dry_run=dry_run,
        )
        response = self._connection.call(lambda to: to.jobs.UpdateJobs, request)
        for warning in response.warnings:
            self._note(warning)
        return _jobs(response.jobs)

    def remove(
        self,
        jobs: Jobs | Ids = EVERY_JOB,
        *,
        older_than: Duration | None = None,
        checkpoints: bool = False,
        dry_run: bool = False,
    ) -> list[Job]:
        """Deletes finished jobs and their data, or with `checkpoints` only their checkpoints.

        With `older_than`, it takes only the jobs that ended at least so long ago.
        """
        request = api.RemoveJobsRequest(
            selector=selector(jobs),
            older_than_seconds=None if older_than is None else parse_duration(older_than),
            checkpoints=checkpoints,
            dry_run=dry_run,
        )
        if older_than is not None and not (request.selector.ids or isinstance(jobs, Jobs)):
            return []

        def mark() -> None:
            request.repeated = True

        return _jobs(self._connection.call(lambda to: to.jobs.RemoveJobs, request, None, mark).jobs)

    def reviews(self) -> list[Job]:
        """The jobs in PENDING_REVIEW that this token may decide, with their specs."""
        request = api.ListReviewsRequest()
        return _jobs(self._connection.call(lambda to: to.jobs.ListReviews, request).jobs)

    def approve(self, job_id: int | Job, *, attempt: int | None = None) -> Job:
        """Lets a job in PENDING_REVIEW run.

        Given `attempt`, or a Job in PENDING_REVIEW, this call and `reject` decide only that
        attempt's review, and never a later one.
        """
        return self._review(job_id, attempt, approve=True)

    def reject(self, job_id: int | Job, *, attempt: int | None = None) -> Job:
        return self._review(job_id, attempt, approve=False)

    def files(
        self,
        job_id: int | Job,
        *,
        include: Sequence[str] = (),
        checkpoint: int | None = None,
        code: bool = False,
    ) -> dict[str, int]:
        """The sizes of the files that `fetch` would bring, by path."""
        from gpuq_sdk.client import fetch as outputs

        choice = self._choice(include, checkpoint, code)
        with ExitStack() as pins:
            return outputs.sizes(self._connection, self._get_to_read(job_id, pins), choice)

    def fetch(
        self,
        job_id: int | Job,
        destination: PathLike,
        *,
        include: Sequence[str] = (),
        force: bool = False,
        checkpoint: int | None = None,
        code: bool = False,
    ) -> Path:
        """Brings a job's result, or its newest checkpoint, into a folder or a .tar.gz file.

        `checkpoint` picks one by its number, and `code` brings the workdir and script instead.
        A differing local file is an error, unless `force` lets it be overwritten.
        """
        self._fetch(
            {"": one_id(job_id)}, destination, self._choice(include, checkpoint, code), force
        )
        return Path(destination)

    def fetch_all(
        self,
        jobs: Jobs | Ids,
        destination: PathLike,
        *,
        include: Sequence[str] = (),
        force: bool = False,
        checkpoint: int | None = None,
        code: bool = False,
    ) -> list[int]:
        """Like `fetch`, with each job under its id. Returns those that had something to bring."""
        chosen = {str(job.id): job.id for job in self.jobs(jobs)}
        if not chosen:
            raise NotFoundError("no job matches; `gpuqctl status --all` lists the jobs")
        return self._fetch(chosen, destination, self._choice(include, checkpoint, code), force)

    def _open_tunnel(self, job_id: int, rank: int | None = None) -> "Tunnel":
        """Connects to the SSH server inside a job."""
        from gpuq_sdk.transport.tunnels import Tunnel

        first = api.OpenTunnelRequest(job_id=job_id, rank=rank)
        tunnel = Tunnel(self._connection, lambda to: to.jobs.OpenTunnel, first)
        tunnel.wait_for_answer()
        tunnel.start()
        return tunnel

    def _upload(
        self, gathered: submission.Submission, response: api.SubmitJobResponse
    ) -> list[Job]:
        """Sends the inputs that newly submitted jobs wait for."""
        for warning in response.warnings:
            self._note(warning)
        if not response.awaited_inputs:
            return _jobs(response.jobs)
        from gpuq_sdk.client import upload as inputs

        first, last = response.jobs[0].id, response.jobs[-1].id
        for name in response.awaited_inputs:
            inputs.send(self._connection, first, gathered.uploads[name], self._note, self._progress)
        return self.jobs(f"{first}-{last}")

    def _choice(self, include: Sequence[str], checkpoint: int | None, code: bool) -> "Choice":
        from gpuq_sdk.client.fetch import Choice

        if code and checkpoint is not None:
            raise InvalidArgumentError("give --code or --checkpoint, not both")
        return Choice(include, checkpoint, code)

    def _fetch(
        self, jobs: dict[str, int], destination: PathLike, choice: "Choice", force: bool
    ) -> list[int]:
        from gpuq_sdk.client import fetch as outputs

        fetch = outputs.Fetch(self._connection, choice, force, self._note, self._progress)
        with ExitStack() as pins:
            found = {name: self._get_to_read(job_id, pins) for name, job_id in jobs.items()}
            return fetch.run(found, Path(destination).expanduser())

    def _get_to_read(self, job_id: int | Job, pins: ExitStack) -> pb.Job:
        """Returns the job. If it is unfinished, its checkpoints stay pinned until `pins`
        is closed.
        """
        from gpuq_sdk.snapshot.remote import end_download

        request = api.GetJobRequest(job_id=one_id(job_id), download_id=secrets.token_hex(8))
        job = self._connection.call(lambda to: to.jobs.GetJob, request).job
        if job.checkpoints and not job.HasField("finished_at"):
            pins.callback(end_download, self._connection, request.download_id)
        return job

    def _get(self, job_id: int | Job) -> pb.Job:
        request = api.GetJobRequest(job_id=one_id(job_id))
        return self._connection.call(lambda to: to.jobs.GetJob, request).job

    def _watch(self, job: pb.Job, until: float) -> Iterator[Job]:
        request = api.WatchJobRequest(job_id=job.id)
        stream = self._connection.stream(lambda to: to.jobs.WatchJob, lambda: request, until, True)
        return (Job.of(response.job) for response in stream)

    def _review(self, job: int | Job, attempt: int | None, approve: bool) -> Job:
        job_id = one_id(job)
        if not attempt and isinstance(job, Job) and job.state == "PENDING_REVIEW":
            attempt = job.attempt
        # Without its attempt, a rejection that is sent twice would also end the job's next review.
        attempt = attempt or next((j.attempt for j in self.reviews() if j.id == job_id), None)
        if not attempt:
            raise StateError(
                f"job {job_id} awaits no review of yours; `gpuqctl reviews` lists those that do"
            )
        request = api.ReviewJobRequest(job_id=job_id, approve=approve, attempt=attempt)
        return Job.of(self._connection.call(lambda to: to.jobs.ReviewJob, request).job)


def _jobs(jobs: Iterable[pb.Job]) -> list[Job]:
    return [Job.of(job) for job in jobs]


def _deadline(timeout: Duration | None) -> float:
    return math.inf if timeout is None else time.monotonic() + parse_duration(timeout)
