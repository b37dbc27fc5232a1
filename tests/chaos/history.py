"""What a chaos run recorded, and its check against each promise."""

import json
import threading
from collections import Counter, defaultdict
from itertools import combinations, pairwise

from gpuq_coordinator.etcd.election import LEADER_TTL
from gpuq_coordinator.rules.model.records import FINAL, OPEN, seconds_of
from gpuq_sdk.contract.members import workers_of
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.records_pb2 import JobRecord

TTL = 6
MAX_LOSSES = 10
TABLE_BYTES = 2_000_000
RESTART_SECONDS = 5
KILLS = ("kill", "kill keeper", "kill both", "stop")


class History:
    def __init__(self, folder, seed, table_bytes=TABLE_BYTES):
        self.folder, self._table_bytes, self._lock = folder, table_bytes, threading.Lock()
        folder.mkdir(parents=True)
        (folder / "jobs").touch()
        (folder / "seed").write_text(f"{seed}\n")

    def note(self, kind, **fields):
        with self._lock, (self.folder / f"{kind}.jsonl").open("a") as file:
            file.write(json.dumps(fields) + "\n")

    def read(self, kind):
        file = self.folder / f"{kind}.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def versions(self):
        found = defaultdict(list)
        for entry in self.read("records"):
            record = JobRecord.FromString(bytes.fromhex(entry["record"]))
            found[record.id].append(record)
        return found

    def sightings(self):
        """What the jobs themselves wrote: (time, job, attempt, event, its words)."""
        lines = (line.split() for line in (self.folder / "jobs").read_text().splitlines())
        return [
            (float(at), int(job), int(attempt), event, rest)
            for at, job, attempt, _, event, *rest in lines
        ]

    def figures(self):
        final = [versions[-1] for versions in self.versions().values()]
        attempts = [attempt for job in final for attempt in job.attempts]
        return {
            "faults": len(self.read("faults")),
            "by target": dict(Counter(_role(fault["target"]) for fault in self.read("faults"))),
            "by kind": dict(Counter(fault["how"] for fault in self.read("faults"))),
            "jobs": dict(Counter(pb.JobState.Name(job.state)[10:] for job in final)),
            "attempts": dict(Counter(pb.Outcome.Name(each.outcome)[8:] for each in attempts)),
            "resumes": sum(event == "resumed" for _, _, _, event, _ in self.sightings()),
            "ranks resumed": sum(event == "rejoined" for _, _, _, event, _ in self.sightings()),
            "deaths in mid-save": sum(event == "died" for _, _, _, event, _ in self.sightings()),
            **self.read("cache")[0],
            "refused writes": sum(attempt.refused_writes for attempt in attempts),
        }

    def violations(self):
        versions, sightings = self.versions(), self.sightings()
        yield from self._submits(versions)
        yield from self._fencing(versions, sightings)
        yield from self._losses(versions)
        yield from self._failures(versions, sightings)
        yield from self._resumes(versions, sightings)
        for _, job_id, _, event, _ in sightings:
            if event == "overlap":
                yield f"promise 6: job {job_id} started beside the last"
            elif event == "doubled":
                yield f"job {job_id} has --no-overlap, and ran twice at one time"
        for damage in self.read("damage"):
            yield f"promise 8: a snapshot of job {damage['id']} is gone: {damage['error']}"
        (end,) = self.read("end")
        yield from (f"promise 6: process {pid} was left behind" for pid in end["processes"])
        yield from (f"promise 7: {path} holds a key" for path in end["leaks"])

    def _submits(self, versions):
        final = {job_id: each[-1] for job_id, each in versions.items()}
        names, results = (
            Counter(job.name for job in final.values()),
            {r["id"]: r["saved"] for r in self.read("results")},
        )
        for submit in self.read("submits"):
            job = final.get(submit["id"])
            if job is None or job.name != submit["name"] or names[job.name] != 1:
                yield f"promise 1: {submit} did not make exactly one job"
            elif job.state not in FINAL:
                yield f"job {job.id} is stuck"
            elif job.state == pb.JOB_STATE_FAILED and not _has_had_too_many_losses(job):
                yield f"promise 4: job {job.id} failed: {job.message}"
            elif job.state == pb.JOB_STATE_COMPLETED and results.get(job.id, "").split()[:2] != [
                str(submit["steps"]),
                str(job.id),
            ]:
                yield f"promise 4: job {job.id} lost its result"

    def _fencing(self, versions, sightings):
        finished = {
            (job, attempt) for _, job, attempt, event, _ in sightings if event == "finished"
        }
        for job_id, records in versions.items():
            for old, new in pairwise(records):
                if [a.number for a in new.attempts if not a.outcome] != [len(new.attempts)] * (
                    new.state in OPEN
                ):
                    yield f"promise 2: job {job_id} has an open attempt that is not its last"
                if old.state in FINAL and new.state != old.state:
                    yield f"promise 2: job {job_id} left a final state"
                known = {checkpoint.id for checkpoint in old.checkpoints}
                for added in (each for each in new.checkpoints if each.id not in known):
                    if new.attempts[-1].peers:
                        second, first = divmod(added.bytes - 100, 1000)
                        if first != second:
                            yield f"promise 5: a checkpoint of job {job_id} has steps {first} and {second}"
                        if added.attempt != len(old.attempts) or old.attempts[-1].outcome:
                            yield f"promise 2: a closed attempt of job {job_id} committed"
                        continue
                    writer = (added.bytes - self._table_bytes) / 2 - 100
                    # A result whose files were restored, and never rewritten, bears an earlier length.
                    stale = writer != added.attempt and added.digest not in {
                        c.digest for c in old.checkpoints
                    }
                    if stale or added.attempt != len(old.attempts) or old.attempts[-1].outcome:
                        yield f"promise 2: attempt {writer:g} of job {job_id} committed as {added.attempt}"
            last = records[-1]
            if (
                last.state == pb.JOB_STATE_COMPLETED
                and (job_id, len(last.attempts)) not in finished
            ):
                yield f"promise 2: job {job_id} was completed by a stale attempt"

    def _losses(self, versions):
        faults = self.read("faults")
        outages = _outages(faults)
        no_overlap = {submit["id"] for submit in self.read("submits") if submit["no_overlap"]}
        for job in (records[-1] for records in versions.values()):
            for attempt in (each for each in job.attempts if each.outcome == pb.OUTCOME_LOST):
                began, ended = seconds_of(attempt.started_at), seconds_of(attempt.finished_at)
                own = [
                    f
                    for f in faults
                    if f["target"] in workers_of(attempt)
                    and f["began"] <= ended
                    and _reconnected_by(f, outages) >= began
                ]
                if not own and job.id not in no_overlap:
                    yield f"promise 4: attempt {attempt.number} of job {job.id} was lost for no fault"
                is_killed = any(fault["how"] in KILLS for fault in own)
                if not (is_killed or "silent" in attempt.message or job.id in no_overlap):
                    yield f"promise 4: attempt {attempt.number} of job {job.id}: {attempt.message}"
                if own and "silent" in attempt.message:
                    # Another fault may have been an outage, or part of a blackout: both give grace.
                    graces = (
                        f["ended"] + RESTART_SECONDS + LEADER_TTL + 2 * TTL
                        for f in faults
                        if f not in own and f["began"] < ended and _gives_grace(f)
                    )
                    if ended > max([*(fault["began"] + TTL for fault in own), *graces]) + 2:
                        yield f"promise 3: attempt {attempt.number} of job {job.id} was given up late"

    def _failures(self, versions, sightings):
        """Trouble with the coordinator or the store must end neither a job nor a worker."""
        died = {(job, attempt) for _, job, attempt, event, _ in sightings if event == "died"}
        for job in (records[-1] for records in versions.values()):
            for attempt in job.attempts:
                if attempt.outcome == pb.OUTCOME_FAILED and (job.id, attempt.number) not in died:
                    yield f"promise 4: attempt {attempt.number} of job {job.id} failed: {attempt.message}"
        for exit in self.read("exits"):
            yield f"promise 4: {exit['worker']} exited after the fault {exit['after']}"

    def _resumes(self, versions, sightings):
        for _, job_id, attempt, event, words in sightings:
            assigned = next(
                record for record in versions[job_id] if len(record.attempts) >= attempt
            )
            if event == "fresh" and assigned.checkpoints:
                yield f"promise 5: attempt {attempt} of job {job_id} ignored its checkpoint"
            elif event == "rejoined" and not (len(words) == 4 and words[:2] == words[2:]):
                yield f"promise 5: a rank of job {job_id} resumed from {words}"
            elif event == "altered":
                yield f"promise 5: attempt {attempt} of job {job_id} resumed from altered bytes"
            elif event == "resumed":
                size = assigned.checkpoints[0].bytes - self._table_bytes
                whole = len(words) == 7 and words[:3] == words[3:6] and int(words[1]) == job_id
                if not whole or not int(words[6]) == size == 2 * (100 + int(words[2])):
                    yield f"promise 5: attempt {attempt} of job {job_id} resumed from {words}"


def _has_had_too_many_losses(job):
    """_losses() checks that each of them had a fault of its own."""
    since = job.attempts[max((each.attempt for each in job.checkpoints), default=1) - 1 :]
    losses = sum(attempt.outcome == pb.OUTCOME_LOST for attempt in since)
    return job.reason == pb.REASON_TOO_MANY_LOSSES and losses >= MAX_LOSSES


def _role(target):
    return {"node": "worker", "etcd": "etcd", "stor": "store"}.get(target[:4], "coordinator")


def _outages(faults):
    """The spans in which the cluster may not take a worker's Hello, by their beginnings."""
    of_etcd = [fault for fault in faults if _role(fault["target"]) == "etcd"]
    spans = [
        (max(one["began"], other["began"]), min(one["ended"], other["ended"]))
        for one, other in combinations(of_etcd, 2)
    ]
    spans += ((f["began"], f["ended"]) for f in faults if _role(f["target"]) == "coordinator")
    return sorted((began, ended) for began, ended in spans if began < ended)


def _reconnected_by(fault, outages):
    """Until the coordinator has a restarted worker's Hello, it may give the dead process a job."""
    back = fault["ended"] + RESTART_SECONDS
    for began, ended in outages:
        if began < back and ended > fault["ended"]:
            back = max(back, ended + RESTART_SECONDS)
    return back


def _gives_grace(fault):
    return (
        not fault["target"].startswith(("node", "store"))
        or fault["ended"] - fault["began"] > TTL / 2
    )
