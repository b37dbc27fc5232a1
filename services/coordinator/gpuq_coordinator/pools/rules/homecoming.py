"""Moves the jobs of a rented machine to the cluster's own GPUs, once those are free and the move pays.

The machine is drained first, so that successors.py has the own workers fetch the jobs' files while the
jobs still run.
"""

import math

from gpuq_coordinator.pools.rules import bills, estimates, rentals
from gpuq_coordinator.pools.rules.estimates import HOUR
from gpuq_coordinator.pools.rules.market import PoolState
from gpuq_coordinator.rules.model import requirements, snapshots
from gpuq_coordinator.rules.model.lanes import MEMORY_SLACK
from gpuq_coordinator.rules.model.records import Table, seconds_of
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_sdk.contract.members import is_group
from gpuq_sdk.contract.resumes import BAD_VERDICTS
from gpuq_sdk.v1.records_pb2 import Homecoming, JobRecord, RentalRecord

IDLE_SECONDS = 120
SECONDS_BETWEEN_MOVES = HOUR
# An environment's build is not reported, so a worker gets the first at least.
WARM_SECONDS = (30, 600)
WHY = "the cluster's own GPUs are free for its jobs"

Homes = dict[int, list[Worker]]


def review(state: PoolState, now: float) -> None:
    shapes = state.workers.idle.items() if state.rentals else ()
    idle = [
        w for shape, workers in shapes if not (shape.is_rented or shape.reviewed) for w in workers
    ]
    state.idle_since = {each.name: state.idle_since.get(each.name, now) for each in idle}
    free = [each for each in idle if now - state.idle_since[each.name] >= IDLE_SECONDS]
    in_order = sorted(state.rentals.values(), key=lambda r: (not r.is_coming_home, -r.offer.price))
    for rental in in_order:
        is_open = rental.state == (rentals.DRAINING if rental.is_coming_home else rentals.RUNNING)
        if not (free and is_open and (homes := _find_homes(state, rental, free))):
            continue
        if not rental.is_coming_home and _pays(state, now, rental, homes):
            _begin(state, now, rental, homes)
        if rental.is_coming_home:
            free = [each for each in free if not any(each in team for team in homes.values())]
            if all(_is_warm(state, now, state.jobs[i], team[0]) for i, team in homes.items()):
                rentals.drain(state, now, rental, WHY, move_jobs=True)


def _find_homes(state: PoolState, rental: RentalRecord, free: list[Worker]) -> Homes:
    """The workers for each of the machine's jobs. Empty unless all of them can move."""
    homes: Homes = {}
    for job in state.jobs_on(rental.node):
        used = _use_of(state, job)
        needs = requirements.needs_of(state, job)
        needs = needs._replace(
            gpus=max(needs.gpus, bool(used.vram_bytes)),
            vram=max(needs.vram, used.vram_bytes),
            ram=max(needs.ram, used.ram_bytes),
        )
        by_node: dict[str, list[Worker]] = {}
        for worker in free:
            if worker.fits(needs) and not any(worker in team for team in homes.values()):
                by_node.setdefault(worker.node, []).append(worker)
        team = next((each for each in by_node.values() if len(each) >= needs.team_size), None)
        if team is None or not _may_move(state, job):
            return {}
        homes[job.id] = team[: needs.team_size]
    return homes


def _may_move(state: PoolState, job: JobRecord) -> bool:
    attempt = job.attempts[-1]
    has_save = any(each.holds_save for each in snapshots.resume_points(job)[:1])
    resumes = has_save and job.can_resume and attempt.resume.verdict not in BAD_VERDICTS
    is_bound = job.target or state.spec(job).no_requeue or job.homecoming.has_failed
    is_ending = job.stop or state.runs[job.id].released
    is_measured = bool(state.runs[job.id].members[0].peak_ram)
    return resumes and is_measured and not (is_bound or is_ending or is_group(attempt))


def _use_of(state: PoolState, job: JobRecord) -> Homecoming:
    """What the job has been seen to use, as needs. One that has a GPU keeps having one."""
    member = state.runs[job.id].members[0]
    shape = member.lead.shape
    return Homecoming(
        vram_bytes=min(math.ceil(max(member.peak_vram, 1) / MEMORY_SLACK), shape.vram),
        ram_bytes=min(math.ceil(member.peak_ram / MEMORY_SLACK), shape.ram),
    )


def _pays(state: PoolState, now: float, rental: RentalRecord, homes: Homes) -> bool:
    """A job is expected to run for as long again as it has, and for an hour at least."""
    jobs = [state.jobs[job_id] for job_id in homes]
    if any(job.homecoming.at > now - SECONDS_BETWEEN_MOVES for job in jobs if job.homecoming.at):
        return False
    at_home = sum(worker.record.info.price for team in homes.values() for worker in team)
    hours = max(_hours_left(now, job) for job in jobs)
    unsaved_hours = max(now - job.saved_at for job in jobs) / HOUR
    sending = sum(bills.checkpoint_cost(state, job) for job in jobs)
    return (rental.offer.price - at_home) * hours > sending + rental.offer.price * unsaved_hours


def _hours_left(now: float, job: JobRecord) -> float:
    allowed = seconds_of(job.attempts[-1].started_at) + (job.time_limit_seconds or math.inf) - now
    return min(max(estimates.hours_run(job, now), 1), allowed / HOUR)


def _begin(state: PoolState, now: float, rental: RentalRecord, homes: Homes) -> None:
    for job in (state.jobs[job_id] for job_id in homes):
        job.homecoming.CopyFrom(_use_of(state, job))
        job.homecoming.at = now
        job.homecoming.attempt = len(job.attempts)
        state.save(job)
    rental.is_coming_home = True
    state.touch(Table.RENTALS, rental.node)
    rentals.drain(state, now, rental, WHY, move_jobs=False)


def _is_warm(state: PoolState, now: float, job: JobRecord, home: Worker) -> bool:
    worker = state.workers.sent_ahead.get(job.id, home)
    inputs = (each for _, each in snapshots.inputs_of(state, job).values() if each.id)
    has_inputs = all(each.digest in worker.cached for each in inputs)
    has_files = has_inputs and any(each.digest in worker.cached for each in job.checkpoints)
    least, most = WARM_SECONDS
    return now - job.homecoming.at >= (least if has_files else most)
