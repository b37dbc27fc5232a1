"""The client. Its methods make the requests; what takes more than that is in the modules beside it.

Those, and the models that few commands need, are imported on first use, to keep the start quick.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from gpuq_sdk import join as joins
from gpuq_sdk.client import logs, submission
from gpuq_sdk.contract import values
from gpuq_sdk.contract.limits import MAX_POOL_NODES, ROLES
from gpuq_sdk.contract.machines import install
from gpuq_sdk.contract.options import Duration, Options, PathLike, SweepOptions
from gpuq_sdk.contract.selection import Ids, Jobs, one_id, selector, utf8
from gpuq_sdk.contract.units import format_duration, parse_dollars, parse_duration, parse_size
from gpuq_sdk.errors import InvalidArgumentError, NotFoundError, StateError, WaitTimeoutError
from gpuq_sdk.models.fleet import Cluster, Finding, Receiver, Secret, Token, Worker
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.models.logs import LogPart
from gpuq_sdk.transport.connection import PATIENCE, Connection, Stubs
from gpuq_sdk.v1 import fleet_pb2, pool_pb2
from gpuq_sdk.v1 import fleet_service_pb2 as fleet
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api

if TYPE_CHECKING:
    from gpuq_sdk.client.fetch import Fetch
    from gpuq_sdk.models.pools import Node, Offer, Pool
    from gpuq_sdk.models.results import Series, Usage
    from gpuq_sdk.transport.tunnels import Tunnel

log = logging.getLogger("gpuq_sdk")

EVERY_JOB = Jobs()
Progress = Callable[[str, int, int], None]
"""Takes what is being transferred, the bytes done, and the bytes in all."""


class Client:
    """A connection to a cluster. Safe to share between threads.

    `join` defaults to GPUQ_JOIN, then to the saved login. A call waits `patience` seconds for a
    coordinator that is away. Warnings go to `on_note`, or else to the logger `gpuq_sdk`.
    A `target` is a worker's or a node's name, and money is in dollars.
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
        jobs = self.submit_many(command, scripts=scripts, file=file, **cast(SweepOptions, options))
        return jobs[0]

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
        if options.get("image") == "" and file is None:
            raise InvalidArgumentError("--image is empty; name an image, or leave the option out")
        if file is not None:
            from gpuq_sdk.project import job_file

            job = job_file.read(file).overridden(command, scripts, options)
            gathered = submission.gather(job.command, job.scripts, job.options, self._note)
        else:
            gathered = submission.gather(command, scripts, options, self._note)
        response = self._connection.call(lambda to: to.jobs.SubmitJob, gathered.request)
        return self._upload(gathered, response)

    def rerun(
        self, job_id: int | Job, arguments: Sequence[str] = (), **options: Unpack[SweepOptions]
    ) -> list[Job]:
        """Queues a job's stored code, inputs and options again, as a new job or a sweep.

        `options` override the job's own, and `arguments` are added to its command.
        """
        gathered = submission.gather(arguments, (), options, self._note)
        request = submission.rerun(self._get(job_id), gathered.request, options, self._note)
        response = self._connection.call(lambda to: to.jobs.RerunJob, request)
        return self._upload(gathered, response.submitted)

    def get(self, job_id: int | Job) -> Job:
        """One job, with its spec."""
        return Job.of(self._get(job_id))

    def jobs(
        self, jobs: Jobs | Ids = EVERY_JOB, *, limit: int | None = None, with_specs: bool = False
    ) -> list[Job]:
        """Jobs in the order of their ids; with no argument, all of them."""
        request = api.ListJobsRequest(
            selector=selector(jobs), page_size=limit or 0, with_specs=with_specs
        )
        if _names_no_job(jobs, request.selector):
            return []
        listed = self._pages(lambda to: to.jobs.ListJobs, request, "jobs")
        return _jobs(islice(listed, limit))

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
        until = _deadline(timeout)
        found = self.jobs(jobs)
        for index, job in enumerate(found):
            try:
                if not job.is_settled:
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
        yield from logs.read(self._connection, request)

    def metrics(
        self, jobs: Jobs | Ids, names: Sequence[str] = (), *, with_readings: bool = False
    ) -> list["Series"]:
        """The jobs' series across their attempts: those with these names, or else all that they log.

        `with_readings` adds the series that gpuq measures itself, such as gpu/utilization.
        """
        from gpuq_sdk.models.results import Series

        wanted = [names] if isinstance(names, str) else names
        found = []
        for job in self.jobs(jobs):
            if job.metrics or job.readings:
                request = api.GetSeriesRequest(
                    job_id=job.id, names=map(utf8, wanted), with_readings=with_readings
                )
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
        if _names_no_job(jobs, request.selector):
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
        max_cost: float | str | None = None,
        export: str | None = None,
        dry_run: bool = False,
    ) -> list[Job]:
        """`classes` or `worker` replaces both old values; worker="" lets a job run anywhere.
        `exclude` adds to the job's patterns. `share` and `export` alone also change finished jobs,
        and export="" gives one up. `max_cost` holds for all jobs of the same submit.
        """
        request = api.UpdateJobsRequest(
            selector=selector(jobs),
            priority=priority,
            time_limit_seconds=None if time_limit is None else parse_duration(time_limit),
            classes=map(utf8, classes),
            target=worker and utf8(worker),
            exclude=exclude and values.EXCLUDED.parse(exclude),
            share=share,
            export=export and utf8(export),
            max_cost=None if max_cost is None else parse_dollars(max_cost),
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
        if older_than is not None and _names_no_job(jobs, request.selector):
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
        return self._fetch(include, checkpoint, code).sizes(one_id(job_id))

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
        self._fetch(include, checkpoint, code, force).run({"": one_id(job_id)}, Path(destination))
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
        return self._fetch(include, checkpoint, code, force).run(chosen, Path(destination))

    def set_secret(self, name: str, value: str) -> None:
        """A submit takes a stored secret if its `secrets` name one that has no value here."""
        values.SECRETS.parse({name: value})
        request = api.SetSecretRequest(name=utf8(name), value=value)
        self._connection.call(lambda to: to.jobs.SetSecret, request)

    def secrets(self) -> list[Secret]:
        found = self._connection.call(lambda to: to.jobs.ListSecrets, api.ListSecretsRequest())
        return [Secret.of(secret) for secret in found.secrets]

    def remove_secret(self, name: str) -> None:
        """Jobs that were submitted with it keep their copy."""
        request = api.RemoveSecretRequest(name=utf8(name))
        self._connection.call(lambda to: to.jobs.RemoveSecret, request)

    def add_receiver(self, url: str, *, on: Sequence[str] = ()) -> Receiver:
        """Has these events, or else all, sent to one of Apprise's URLs."""
        events = [on] if isinstance(on, str) else on
        request = api.AddReceiverRequest(url=utf8(url), events=map(utf8, events))
        return Receiver.of(self._connection.call(lambda to: to.jobs.AddReceiver, request).receiver)

    def receivers(self) -> list[Receiver]:
        found = self._connection.call(lambda to: to.jobs.ListReceivers, api.ListReceiversRequest())
        return [Receiver.of(each) for each in found.receivers]

    def remove_receiver(self, receiver: int | str) -> None:
        """Takes its id or its URL."""
        request = api.RemoveReceiverRequest(receiver=utf8(str(receiver)))
        self._connection.call(lambda to: to.jobs.RemoveReceiver, request)

    def test_receivers(self, receiver: int | str = "") -> list[Receiver]:
        """Sends a message now. Each receiver that has not taken it has `trouble`."""
        request = api.TestReceiversRequest(receiver=utf8(str(receiver)))
        found = self._connection.call(lambda to: to.jobs.TestReceivers, request)
        return [Receiver.of(each) for each in found.receivers]

    def cluster(self) -> Cluster:
        found = self._summary()
        counts = (found.queued_jobs, found.jobs_in_review, found.running_jobs)
        caller = Token.of(found.caller)
        return Cluster(found.cluster_id, found.version, caller, *counts, found.worker_ttl_seconds)

    def check_store(self) -> None:
        """Raises UnavailableError unless the store can be read from this machine."""
        from gpuq_sdk.client import doctor

        doctor.check_store(self._connection)

    def workers(self, target: str = "") -> list[Worker]:
        request = fleet.ListWorkersRequest(target=utf8(target))
        return _workers(self._pages(lambda to: to.fleet.ListWorkers, request, "workers"))

    def drain(self, target: str, *, now: bool = False) -> list[Worker]:
        """Gives the target no new jobs. With `now`, checkpoints and moves the running ones."""
        return self._set_drain(fleet.SetDrainRequest(target=utf8(target), drained=True, now=now))

    def undrain(self, target: str) -> list[Worker]:
        return self._set_drain(fleet.SetDrainRequest(target=utf8(target)))

    def forget(self, target: str) -> list[Worker]:
        """Drops the target's lost workers, with their drains and rosters."""
        request = fleet.ForgetWorkersRequest(target=utf8(target))
        return _workers(self._connection.call(lambda to: to.fleet.ForgetWorkers, request).workers)

    def edit_class(
        self, name: str, targets: Sequence[str], *, remove: bool = False
    ) -> list[Worker]:
        request = fleet.EditClassRequest(name=utf8(name), targets=map(utf8, targets), remove=remove)
        return _workers(self._connection.call(lambda to: to.fleet.EditClass, request).workers)

    def create_token(self, name: str, role: str, *, expires: str | float = 0) -> str:
        """Creates a token and returns its join string, which cannot be retrieved later."""
        if role not in ROLES:
            raise InvalidArgumentError(f"{role!r} is not a role; use one of {', '.join(ROLES)}")
        request = fleet.CreateTokenRequest(
            name=utf8(name),
            role=fleet_pb2.Role.Value(f"ROLE_{role.upper()}"),
            expires_in_seconds=parse_duration(expires),
            request_id=secrets.token_hex(8),
        )
        return joins.encode(self._connection.call(lambda to: to.fleet.CreateToken, request).join)

    def tokens(self) -> list[Token]:
        listed = self._pages(lambda to: to.fleet.ListTokens, fleet.ListTokensRequest(), "tokens")
        return [Token.of(token) for token in listed]

    def revoke_token(self, name: str, *, force: bool = False) -> None:
        request = fleet.RevokeTokenRequest(name=utf8(name), force=force)
        self._connection.call(lambda to: to.fleet.RevokeToken, request)

    def dashboard(self) -> str:
        """A link that signs one browser in to the web page, within ten minutes."""
        self.cluster()  # This finds the leader, whose address the link must have.
        request = fleet.CreateSignInRequest(address=self._connection.route.address)
        return self._connection.call(lambda to: to.fleet.CreateSignIn, request).url

    def backup(self, file: PathLike, *, force: bool = False) -> None:
        """Saves the queue's state: jobs with their encrypted secrets, workers and tokens, but no outputs."""
        from gpuq_sdk.client import backups

        backups.save(self._connection, Path(file), force)

    def restore(self, file: PathLike) -> int:
        """Fills a cluster that has never had a job. Returns how many jobs it has now."""
        from gpuq_sdk.client import backups

        return backups.load(self._connection, Path(file), self._note)

    def adopt_store(self) -> None:
        """Lets a restored cluster delete what its backup does not know, such as later results."""
        self._connection.call(lambda to: to.fleet.AdoptStore, fleet.AdoptStoreRequest())

    def diagnose(self) -> list[Finding]:
        """Checks the links from here, those of the coordinator, and the workers."""
        from gpuq_sdk.client import doctor

        return list(doctor.examine(self, self._connection))

    def install_line(self, join: str, flags: Sequence[str] = (), *, web_address: str = "") -> str:
        """The line of sh that joins a bare Linux machine with this worker's join string.

        `web_address` is the HOST:PORT at which that machine reaches the web port, as through a tunnel.
        """
        cluster = self._summary()
        if not cluster.installer.urls:
            raise StateError("the coordinator serves no HTTP; start it without --web-listen off")
        if web_address:
            scheme = "https" if cluster.installer.pin else "http"
            cluster.installer.urls[:] = [f"{scheme}://{web_address}/join"]
        return install.line(cluster.installer, join, flags)

    def upgrade(self, target: str = "") -> None:
        """Asks workers to move to the coordinator's version. `workers` shows how each one fares."""
        request = fleet.UpgradeWorkersRequest(target=utf8(target), request_id=secrets.token_hex(8))
        self._connection.call(lambda to: to.fleet.UpgradeWorkers, request)

    def nodes(self, *, departed: bool = False) -> "list[Node]":
        from gpuq_sdk.models.pools import Node

        request = fleet.ListNodesRequest(departed=departed)
        return list(map(Node.of, self._pages(lambda to: to.fleet.ListNodes, request, "nodes")))

    def remove_node(self, node: str, *, now: bool = False) -> list[Worker]:
        """Drains a node and stops its workers. Repeat it until it returns no worker."""
        request = fleet.RemoveNodeRequest(node=utf8(node), now=now)
        return _workers(self._connection.call(lambda to: to.fleet.RemoveNode, request).workers)

    def add_pool(
        self,
        name: str,
        *,
        provider: str,
        max_nodes: int,
        max_price: float,
        gpu: Sequence[str] = (),
        on_demand: bool = False,
        on_demand_after: str | float = 0,
        shared_network: bool = False,
        trusted: bool | None = None,
        idle: str | float = "5m",
        join_timeout: str | float = "10m",
        budget: float | None = None,
        disk: str | int = 0,
        image: str = "",
        options: Mapping[str, str] | None = None,
    ) -> "Pool":
        """Makes a pool, or replaces the limits and filters of the one with this name.

        A pool keeps its budget unless another is given, and math.inf lifts it.
        """
        if not 1 <= max_nodes <= MAX_POOL_NODES:
            raise InvalidArgumentError(f"--max-nodes must be from 1 to {MAX_POOL_NODES:,}")
        # On the wire, 0 stands for the default.
        if budget == 0 or not (parse_duration(idle) and parse_duration(join_timeout)):
            raise InvalidArgumentError("--budget, --idle and --join-timeout must be more than 0")
        spec = pool_pb2.PoolSpec(
            name=utf8(name),
            provider=utf8(provider),
            max_nodes=max_nodes,
            max_price=max_price,
            gpu_models=map(utf8, [gpu] if isinstance(gpu, str) else gpu),
            on_demand=on_demand,
            on_demand_after_seconds=parse_duration(on_demand_after),
            shared_network=shared_network,
            trusted=trusted,
            idle_seconds=parse_duration(idle),
            join_timeout_seconds=parse_duration(join_timeout),
            budget=budget or 0,
            disk_bytes=parse_size(disk),
            image=utf8(image),
            options={utf8(key): utf8(value) for key, value in (options or {}).items()},
        )
        response = self._connection.call(
            lambda to: to.fleet.AddPool, fleet.AddPoolRequest(spec=spec)
        )
        for warning in response.warnings:
            self._note(warning)
        return _pools([response.pool])[0]

    def pools(self) -> "list[Pool]":
        request = fleet.ListPoolsRequest()
        return _pools(self._connection.call(lambda to: to.fleet.ListPools, request).pools)

    def offers(self, pool: str) -> "list[Offer]":
        """What the pool would rent now, the best first."""
        from gpuq_sdk.models.pools import Offer

        request = fleet.ListOffersRequest(pool=utf8(pool))
        response = self._connection.call(lambda to: to.fleet.ListOffers, request)
        return [Offer.of(offer) for offer in response.offers]

    def resume_pool(self, name: str) -> "Pool":
        """Lets a pool rent again that has stopped, or that waits for the keys of its machines."""
        request = fleet.ResumePoolRequest(pool=utf8(name))
        return _pools([self._connection.call(lambda to: to.fleet.ResumePool, request).pool])[0]

    def remove_pool(self, name: str, *, now: bool = False) -> None:
        """Drains and releases its machines. The pool is listed until the provider has none."""
        request = fleet.RemovePoolRequest(pool=utf8(name), now=now)
        self._connection.call(lambda to: to.fleet.RemovePool, request)

    def release_machines(self) -> "list[Pool]":
        """Moves the jobs off all rented machines and releases those. Renting pauses for a minute."""
        request = fleet.ReleaseMachinesRequest()
        return _pools(self._connection.call(lambda to: to.fleet.ReleaseMachines, request).pools)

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
        from gpuq_sdk.client import upload

        first = response.jobs[0].id
        for name in response.awaited_inputs:
            upload.send(self._connection, first, gathered.uploads[name], self._note, self._progress)
        return self.jobs(f"{first}-{response.jobs[-1].id}")

    def _fetch(
        self, include: Sequence[str], checkpoint: int | None, code: bool, force: bool = False
    ) -> "Fetch":
        from gpuq_sdk.client.fetch import Choice, Fetch

        choice = Choice(values.EXCLUDED.parse(include or ()), checkpoint, code)
        return Fetch(self._connection, choice, force, self._note, self._progress)

    def _pages(self, method: Callable[[Stubs], Any], request: Any, field: str) -> Iterator[Any]:
        """Yields what a listing has in this field of its pages, and asks for each only when it is due."""
        while True:
            page = self._connection.call(method, request)
            yield from getattr(page, field)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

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

    def _set_drain(self, request: fleet.SetDrainRequest) -> list[Worker]:
        return _workers(self._connection.call(lambda to: to.fleet.SetDrain, request).workers)

    def _summary(self) -> fleet.GetClusterResponse:
        return self._connection.call(lambda to: to.fleet.GetCluster, fleet.GetClusterRequest())


def _jobs(jobs: Iterable[pb.Job]) -> list[Job]:
    return [Job.of(job) for job in jobs]


def _workers(workers: Iterable[fleet_pb2.Worker]) -> list[Worker]:
    return [Worker.of(worker) for worker in workers]


def _names_no_job(jobs: Jobs | Ids, selected: api.Selector) -> bool:
    """Whether it is an empty list of ids, which as a selector would match every job."""
    return not selected.ids and not isinstance(jobs, Jobs)


def _deadline(timeout: Duration | None) -> float:
    return math.inf if timeout is None else time.monotonic() + parse_duration(timeout)


def _pools(found: Sequence[pool_pb2.Pool]) -> "list[Pool]":
    if not found:  # Most clusters have none, and `status` then starts sooner.
        return []
    from gpuq_sdk.models.pools import Pool

    return [Pool.of(pool) for pool in found]
