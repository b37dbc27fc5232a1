"""The rules with nothing around them: a clock that tests set, and a dictionary for etcd."""

import itertools

from gpuq_coordinator.rules.events import commands, recovery, retry, submit, timers, workers
from gpuq_coordinator.rules.events.data import uploads
from gpuq_coordinator.rules.model.changes import Changes
from gpuq_coordinator.rules.model.records import FINAL, Caller, NotInMemory, Settings, Table
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.scheduler.assign import schedule
from gpuq_coordinator.rules.views import describe
from gpuq_sdk.client import submission
from gpuq_sdk.contract.members import members_of
from gpuq_sdk.contract.selection import id_list, selector
from gpuq_sdk.contract.units import GIB
from gpuq_sdk.errors import GpuqError
from gpuq_sdk.models.jobs import Job
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_sdk.v1 import snapshot_service_pb2 as snapshots
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.fleet_pb2 import Gpu, Readings, WorkerInfo
from gpuq_sdk.v1.records_pb2 import ClusterRecord
from tests.unit.coordinator.rules.check import check

TTL = 15
ADMIN = Caller("admin", admin=True)
READINGS = Readings(disk_free_bytes=100 * GIB)


def copy(record):
    return None if record is None else type(record).FromString(record.SerializeToString())


def info(name, node=None, vram=24, classes=(), **fields):
    """`vram` is in GiB; with 0 the worker has no GPU."""
    gpu = Gpu(uuid=name, memory_bytes=int(vram * GIB)) if vram else None
    return WorkerInfo(
        name=name, node=node or name, gpu=gpu, classes=classes, ram_bytes=64 * GIB, **fields
    )


class World:
    is_checked = True
    """A test or benchmark that counts work turns off the check of the indexes after each step."""
    version = ""
    new_state = State

    def __init__(self):
        self.now = 1000.0
        self.stored = {(Table.CLUSTER, ""): ClusterRecord(id="cluster")}
        self.revision = 0
        self.silent = set()
        self._infos, self._sequence = {}, itertools.count(1)
        self.restart()

    def restart(self):
        """As a new leader does: all that it knows comes from what was stored."""
        self.state = state = self.new_state(
            Settings(TTL, 600, self.version), copy(self.stored[Table.CLUSTER, ""])
        )
        joined = []
        for (table, key), record in sorted(self.stored.items(), key=lambda item: str(item[0])):
            if table is Table.WORKERS:
                joined.append(copy(record))
            elif table is Table.JOBS and record.state in FINAL:
                continue
            elif table is Table.TOKENS:
                state.tokens.put(copy(record))
            elif table not in (Table.INPUTS, Table.CLUSTER, Table.SUBMISSIONS, Table.REQUESTS):
                getattr(state, table.value)[key] = copy(record)
        state.inputs.load(copy(r) for (table, _), r in self.stored.items() if table is Table.INPUTS)
        self.apply(recovery.on_new_term, joined)

    def apply(self, rule, *args, **kwargs):
        while True:
            try:
                result = rule(self.state, self.now, *args, **kwargs)
            except NotInMemory as missing:
                assert not self.state.changes.records, (
                    "a rule changed something, then asked for more"
                )
                for key in missing.keys:
                    self.state.remember(key, copy(self.stored.get(key)))
            except (GpuqError, workers.NameInUse):
                self._commit()
                raise
            else:
                is_view = ".views" in rule.__module__
                assert not is_view or self.state.changes == Changes(), "a view changed the state"
                self._commit()
                return result

    def _commit(self):
        schedule(self.state, self.now)
        changes = self.state.take_changes()
        for key in changes.records:
            self.stored[key] = copy(self.state.record(*key))
            if self.stored[key] is None:
                del self.stored[key]
        self.revision += bool(changes.records)
        self.committed(changes)
        self.state.evict()
        if self.is_checked:
            check(self.state)

    def committed(self, changes):
        """For a subclass that plays the workers."""

    def join(self, name, **offer):
        self._infos[name] = (
            info(name, **offer) if offer or name not in self._infos else self._infos[name]
        )
        self.silent.discard(name)
        self.apply(workers.on_hello, "nodes", self.hello(name))

    def hello(self, name):
        return wire.Hello(
            protocol=1,
            cluster_id="cluster",
            process_id=name,
            node_id=self._infos[name].node,
            info=self._infos[name],
            report=self.report(name),
            readings=READINGS,
        )

    def node(self, node, count, **offer):
        for index in range(count):
            self.join(f"{node}-gpu{index}", node=node, **offer)

    def submit(self, user="admin", scripts=(), command=("train",), **options):
        """Takes the SDK's options, and returns the first job's id."""
        request = submission.gather(command, (), options, print).request
        request.scripts.extend(pb.Script(name=name, content=name.encode()) for name in scripts)
        self.response = self.apply(submit.on_submit, Caller(user), request, b"entropy")
        return self.response.jobs[0].id

    def job(self, job_id):
        return Job.of(self.apply(describe.job_by_id, job_id))

    def running(self):
        """The worker of each job that has a GPU."""
        runs = self.state.runs.items()
        return {
            job_id: run.members[0].lead.name for job_id, run in sorted(runs) if not run.released
        }

    def end(self, job_id, outcome=pb.OUTCOME_COMPLETED, rank=0, **fields):
        name = self.state.runs[job_id].members[rank].lead.name
        fields.setdefault("exit_code", int(outcome == pb.OUTCOME_FAILED))
        self.tell(name, {job_id: wire.Ending(outcome=outcome, started=True, **fields)})

    def save(self, job_id, verdict=snapshots.VERDICT_SAVED, start=None, **fields):
        """Commits a checkpoint. `fields` are its snapshot's."""
        fence = wire.Fence(job_id=job_id, generation=self.job(job_id).attempt)
        token = self.state.runs[job_id].members[0].lead.record.token
        scope, nodes = snapshots.Scope(fence=fence), Caller(token)
        begin, entropy = snapshots.BeginUploadRequest(scope=scope), f"{self.revision:016x}" * 3
        upload = self.apply(uploads.on_begin_upload, nodes, begin, entropy).upload
        snapshot = pb.Snapshot(id=upload.id, manifest_hash=bytes(32), digest=bytes(32), **fields)
        commit = snapshots.CommitUploadRequest(
            scope=scope,
            upload_id=upload.id,
            snapshot=snapshot,
            checkpoint=True,
            verdict=verdict,
            start=start,
        )
        self.apply(uploads.on_commit_upload, nodes, commit)

    def tell(self, name, endings=None, **fields):
        self.apply(workers.on_report, name, name, self.report(name, endings, **fields))

    def cancel(self, ids, caller=ADMIN):
        return self.apply(commands.on_cancel, caller, api.CancelJobsRequest(selector=selector(ids)))

    def retry(self, ids):
        request = api.RetryJobsRequest(selector=selector(ids))
        return [job.id for job in self.apply(retry.on_retry, ADMIN, request, id_list(ids))]

    def update(self, jobs, **changes):
        request = api.UpdateJobsRequest(selector=selector(jobs), **changes)
        return self.apply(commands.on_update, ADMIN, request)

    def pass_time(self, seconds):
        """Workers go on beating, but for the silent ones, whose leases run out."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.now + 0.5, end)
            for worker in self.state.workers.values():
                if worker.name not in self.silent and worker.connected:
                    workers.on_beat(self.state, self.now, worker.name, READINGS)
                elif self.now - worker.heard_at >= TTL:
                    timers.on_lease_expired(self.state, self.now, worker.name)
            self.apply(timers.on_tick)

    def report(self, name, endings=None, **fields):
        endings = endings or {}
        report = wire.Report(sequence=next(self._sequence), **fields)
        worker = self.state.workers.get(name)
        for job_id in sorted(worker.holding.keys() | worker.reopenable_jobs) if worker else ():
            record = self.stored[Table.JOBS, job_id]
            mine = [
                wire.Fence(job_id=job_id, generation=attempt.number, rank=rank)
                for attempt in record.attempts
                for rank, member in enumerate(members_of(attempt))
                if member.worker == name
            ]
            if mine and record.state != pb.JOB_STATE_PENDING_REVIEW:
                report.attempts.add(
                    fence=mine[-1],
                    phase=wire.PHASE_DONE if job_id in endings else wire.PHASE_RUNNING,
                    ending=endings.get(job_id),
                )
        return report
