"""Says why a job waits: a code, and a sentence with numbers."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches

from gpuq_coordinator.rules.lifecycle import jobs
from gpuq_coordinator.rules.model.lanes import MEMORY_SLACK, Needs
from gpuq_coordinator.rules.model.records import FINAL, seconds_of
from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.worker import Worker
from gpuq_coordinator.rules.scheduler import placement
from gpuq_coordinator.rules.views import access
from gpuq_coordinator.rules.views.secrets import KEY_REMEDY
from gpuq_sdk.contract.limits import WORKDIR
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.contract.members import is_group
from gpuq_sdk.contract.units import format_dollars, format_duration, format_ids, format_size, plural
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.records_pb2 import JobRecord, SubmissionRecord

Explanation = tuple[pb.Reason.ValueType, str]


class Memo(dict[object, Explanation]):
    """The explanations that the jobs of one listing share, so that each is worked out once."""

    def __init__(self) -> None:
        self.first_in_line: dict[Worker, int] = {}


def explain(state: State, now: float, job: JobRecord, memo: Memo) -> Explanation:
    if job.state in FINAL:
        return job.reason, job.message
    if job.state != pb.JOB_STATE_QUEUED:
        return _explain_open(state, now, job)
    needs = state.queue.ready_needs(job, state.submission(job))
    submission = state.submission(job)
    if needs is None:
        return _explain_hold(state, now, job, memo)
    is_throttled = 0 < submission.record.max_parallel <= submission.running
    key = needs, submission.running if is_throttled else 0
    if key not in memo:
        reason, message = _explain_ready(state, *key)
        supplying = [] if is_throttled else state.supplier.explain(now, needs)
        memo[key] = reason, "; ".join(dict.fromkeys([*supplying, message]))
    worker = state.workers.get(job.target)
    if worker is not None and memo[key][0] == pb.REASON_WORKERS_BUSY:
        if worker not in memo.first_in_line:
            memo.first_in_line[worker] = placement.first_in_line(state, worker)
        if (first := memo.first_in_line[worker]) not in (0, job.id):
            ahead = plural(max(state.queue.pinned[job.target].index(job.id), 1), "job")
            return pb.REASON_IN_LINE, f"behind {ahead} pinned to {worker.name}; job {first} is next"
    return memo[key]


def unmet(state: State, needs: Needs) -> Explanation | None:
    """What no present worker offers, or None if some could run the job."""
    plain = needs.is_one_worker and not (needs.target or needs.disk)
    # Usually some worker fits, and then the search ends at the first that does.
    if plain and any(not w.lost and needs.met_by(w.shape) for w in state.workers.present):
        return None
    pool = [worker for worker in state.workers.present if not worker.lost]
    if needs.target:
        known = state.workers.of_target(needs.target)
        if not known:
            hint = nearest(needs.target, [*state.workers, *state.workers.nodes])
            return pb.REASON_NO_MATCHING_WORKER, f"no worker or node is named {needs.target}{hint}"
        if all(worker.lost for worker in known):
            return pb.REASON_WORKER_LOST, (
                f"pinned to {needs.target}, which is lost; to move its jobs, run "
                f"`gpuqctl update --on {needs.target} --worker OTHER`"
            )
        near = state.workers.nodes[known[0].node] if needs.gpus > 1 else known
        pool = [worker for worker in near if not worker.lost]
        if needs.gpus > 1 and len(known) == 1 and (alone := unmet(state, needs._replace(gpus=1))):
            return alone
    if lacking := _lacking(pool, needs):
        return pb.REASON_NO_MATCHING_WORKER, lacking
    if _lacking([worker for worker in pool if not worker.shape.is_outdated], needs):
        outdated = next(worker for worker in _passing(pool, needs) if worker.shape.is_outdated)
        return pb.REASON_NEEDS_NEWER_WORKER, (
            f"needs a newer worker, since {outdated.name} runs another release than the "
            f"coordinator; run `gpuqctl upgrade {outdated.node}`"
        )
    return None


def _passing(pool: list[Worker], needs: Needs) -> list[Worker]:
    tests = [passes for passes, _ in _tests(needs)]
    return [worker for worker in pool if all(passes(worker) for passes in tests)]


def _lacking(pool: list[Worker], needs: Needs) -> str:
    """What these workers lack for the job, whatever their release, or else ""."""
    if not pool:
        return "no worker is connected"
    for passes, complaint in _tests(needs):
        left = [worker for worker in pool if passes(worker)]
        if not left:
            return complaint(pool)
        pool = left
    largest = max(len(peers) for peers in _by_node(pool).values())
    if largest < needs.gpus:
        return f"needs {needs.gpus} GPUs on one node; the most that fit on any is {largest}"
    if (most := len(_best_network(pool, needs))) < needs.nodes:
        return f"needs {needs.nodes} nodes of one network; the most that fit in any is {most}"
    return ""


def _best_network(pool: Iterable[Worker], needs: Needs) -> list[list[Worker]]:
    """Each node's workers, in the network that has the most nodes with enough of these workers."""
    networks: dict[str, list[list[Worker]]] = {}
    for workers in _by_node(pool).values():
        if len(workers) >= needs.team_size:
            networks.setdefault(workers[0].shape.network, []).append(workers)
    return max(networks.values(), key=len, default=[])


_Test = tuple[Callable[[Worker], bool], Callable[[list[Worker]], str]]


def _tests(needs: Needs) -> Iterable[_Test]:
    """Each need as a test of a worker, with what to say about the workers if none passes it."""

    def at_least(wanted: int, what: str, has: Callable[[Worker], int], slack: float) -> _Test:
        return (
            lambda worker: has(worker) >= wanted * slack,
            lambda pool: (
                f"needs {format_size(wanted)} of {what}; the largest of "
                f"{plural(len(pool), 'worker')} has {format_size(max(map(has, pool)))}"
            ),
        )

    def member(name: str) -> _Test:
        return (
            lambda worker: name in worker.shape.classes,
            lambda pool: (
                f"needs class {name}, and none of {plural(len(pool), 'worker')} is in it"
                + nearest(name, {each for worker in pool for each in worker.shape.classes})
            ),
        )

    yield from map(member, needs.classes)
    yield (
        lambda worker: not (needs.gpus and worker.shape.cpu_only),
        lambda pool: (
            f"needs {plural(needs.gpus, 'GPU')}, and none of {plural(len(pool), 'worker')} has one"
        ),
    )
    yield (
        lambda worker: not (needs.gpus > 1 and worker.shape.is_mig),
        lambda pool: f"needs {needs.gpus} GPUs, and CUDA cannot join MIG instances in one job",
    )
    yield at_least(needs.vram, "GPU memory", lambda w: w.shape.vram, MEMORY_SLACK)
    yield (
        lambda worker: needs.software.met_by(worker.shape.cuda_version, worker.shape.capability),
        lambda pool: (
            f"its software needs {needs.software}, and {pool[0].name} has "
            f"{cuda.describe(pool[0].shape.cuda_version, pool[0].shape.capability)}; update the "
            "driver or take a build for that GPU, or give --cuda 0 if the job does without it"
        ),
    )
    yield (
        lambda worker: not (needs.is_unlucky and worker.shape.refuses_unlucky),
        lambda pool: "it keeps losing machines, so it waits for one that cannot be interrupted",
    )
    yield (
        lambda worker: worker.shape.required_class in ("", *needs.classes),
        lambda pool: f"{pool[0].name} takes only jobs with --class {pool[0].shape.required_class}",
    )
    yield at_least(needs.ram, "RAM", lambda w: w.shape.ram, MEMORY_SLACK)
    yield (
        lambda worker: needs.has_room_on(worker.shape),
        lambda pool: (
            f"its inputs take {format_size(needs.input_bytes)}, and the largest disk of "
            f"{plural(len(pool), 'worker')} holds {format_size(max(w.shape.disk for w in pool))}"
        ),
    )
    yield at_least(needs.disk, "free disk", lambda w: w.disk_for_jobs, 1)
    yield (
        lambda worker: needs.may_go_to(worker.shape.untrusted_class),
        lambda pool: withheld_from(pool[0].shape.untrusted_class),
    )
    yield (
        lambda worker: needs.is_admins or not worker.shape.admins_only,
        lambda pool: (
            f"{pool[0].name} runs beside the cluster's keys and cannot confine a job, so it takes "
            "only admins' jobs; give it a kernel with Landlock, or run `gpuqctl up --trust-users`"
        ),
    )
    yield (
        lambda worker: not worker.shape.allowed_users or needs.user in worker.shape.allowed_users,
        lambda pool: f"user {needs.user} is allowed on none of {plural(len(pool), 'worker')}",
    )
    yield (
        lambda worker: bool(worker.shape.network) or not needs.is_group,
        lambda pool: (
            f"needs {needs.nodes} nodes of one network, and none of {plural(len(pool), 'worker')} is "
            "in any; start gpuq-worker with --network NAME on nodes that reach each other"
        ),
    )
    yield (
        lambda worker: worker.shape.runs_containers or needs.image in ("", worker.shape.image),
        lambda pool: (
            f"needs podman or docker for its --image, and none of {plural(len(pool), 'worker')} "
            "can use either; install one on a node, and restart its gpuq-worker"
        ),
    )


def withheld_from(name: str) -> str:
    return (
        f"it has secrets, which the hosts of pool {name} could read; to allow that, give the job "
        f"--class {name}, or the pool --trusted"
    )


def awaited_uploads(record: SubmissionRecord) -> list[str]:
    return ["the workdir" if name == WORKDIR else name for name in sorted(record.awaited)]


def nearest(name: str, names: Iterable[str]) -> str:
    matches = get_close_matches(name, sorted(names), n=1, cutoff=0.5)
    return f" (did you mean {matches[0]}?)" if matches else ""


def _by_node(pool: Iterable[Worker]) -> dict[str, list[Worker]]:
    nodes: dict[str, list[Worker]] = {}
    for worker in pool:
        nodes.setdefault(worker.node, []).append(worker)
    return nodes


def _explain_open(state: State, now: float, job: JobRecord) -> Explanation:
    run = state.runs[job.id]
    if worker := next((each.lead for each in run.unfinished if each.lead.lost), None):
        silence = format_duration(now - worker.heard_at)
        return pb.REASON_WORKER_LOST, f"{worker.name} has been silent for {silence}"
    if job.state == pb.JOB_STATE_PENDING_REVIEW:
        worker = access.undecided(state, job)[0].lead
        waited = now - seconds_of(job.attempts[-1].started_at)
        limit = format_duration(worker.record.info.approval_timeout_seconds - waited)
        return pb.REASON_AWAITING_APPROVAL, (
            f"the owner of {worker.name} has {limit} left to run `gpuqctl approve {job.id}`"
        )
    if run.released:
        return pb.REASON_UPLOADING, "its output and log are being stored"
    phases = [member.phase for member in run.members]
    if job.stop or wire.PHASE_STOPPING in phases:
        return pb.REASON_STOPPING, job.attempts[-1].message or "its processes are being stopped"
    if wire.PHASE_PREPARING in phases:
        late = [str(member.rank) for member in run.members if not member.said.is_ready]
        where = f", on rank {', '.join(late)}" if late and is_group(job.attempts[-1]) else ""
        doing = "fetching its checkpoint and inputs, and setting up its environment"
        progress = next((member.progress for member in run.members if member.progress), "")
        return pb.REASON_PREPARING, progress or doing + where
    return pb.REASON_UNSPECIFIED, ""


def _explain_hold(state: State, now: float, job: JobRecord, memo: Memo) -> Explanation:
    reason = jobs.hold(state, now, job)
    submission = state.submission(job)
    if reason == pb.REASON_AWAITING_UPLOAD:
        names = awaited_uploads(submission.record)
        return reason, f"waits for {plural(len(names), 'upload')}: {', '.join(names)}"
    if reason == pb.REASON_KEY_MISSING:
        return reason, f"the coordinator lacks the key to its variables and secrets; {KEY_REMEDY}"
    if reason == pb.REASON_DEPENDENCY:
        if not submission.pending:
            return reason, f"waits for job {job.previous}"
        if submission not in memo:
            memo[submission] = reason, f"waits for {format_ids(list(submission.pending))}"
        return memo[submission]
    if reason == pb.REASON_REHEARSAL:
        return reason, f"waits for job {submission.record.rehearser} to rehearse a resume"
    if reason == pb.REASON_MAX_COST:
        spent, limit = map(format_dollars, (submission.record.spent, state.spec(job).max_cost))
        return reason, (
            f"its submit has cost {spent} of its --max-cost of {limit}; to go on, run "
            f"`gpuqctl update {job.id} --max-cost DOLLARS`"
        )
    pause = format_duration(job.not_before - now)
    if job.faulty_node:
        return pb.REASON_BACKOFF, f"starts again in {pause}; {job.attempts[-1].message}"
    if job.attempts and job.attempts[-1].outcome == pb.OUTCOME_LOST:
        return pb.REASON_BACKOFF, f"waits {pause} more, in case its last copy still runs"
    retries = submission.record.spec.retries
    return pb.REASON_BACKOFF, f"retry {job.failures} of {retries} is due in {pause}"


def _explain_ready(state: State, needs: Needs, running_at_limit: int) -> Explanation:
    """`running_at_limit` counts the running jobs of a sweep that is at its --max-parallel."""
    if missing := unmet(state, needs):
        return missing
    pinned = state.workers.of_target(needs.target)
    if running_at_limit:
        running = plural(running_at_limit, "job")
        return pb.REASON_MAX_PARALLEL, f"its sweep runs {running}, which is its --max-parallel"
    pool = (
        pinned if needs.gpus <= 1 else [w for n in pinned[:1] for w in state.workers.nodes[n.node]]
    )
    fitting = [w for w in pool or state.workers.present if not w.lost and w.fits(needs)]
    most = max(map(len, _by_node(fitting).values()), default=0)
    are_too_few = most < needs.team_size or len(_best_network(fitting, needs)) < needs.nodes
    if are_too_few or needs.target in needs.rejected_by:
        return pb.REASON_REJECTED, (
            f"rejected by {', '.join(needs.rejected_by[:5])}, and too few other workers fit; "
            "`gpuqctl update` with --worker or --class offers it again"
        )
    usable = [worker for worker in fitting if worker.usable]
    groups = [group for group in _by_node(usable).values() if len(group) >= needs.gpus]
    if not groups or (len(pinned) == 1 and not pinned[0].usable):
        return _explain_unusable(fitting)
    if needs.is_group:
        return _explain_waiting_group(state, needs, fitting)
    if needs.gpus > 1:
        group = max(groups, key=lambda group: sum(map(state.workers.is_idle, group)))
        free = sum(map(state.workers.is_idle, group))
        return pb.REASON_WORKERS_BUSY, (
            f"needs {needs.gpus} GPUs on one node; {group[0].node} has {free} free"
            + _held_by(state, needs, group, ", the rest held by ")
        )
    if len(usable) == 1:
        which = "the 1 worker that fits is"
    else:
        which = f"all {len(usable):,} workers that fit are"
    return pb.REASON_WORKERS_BUSY, f"{which} busy{_held_by(state, needs, usable, ' with ')}"


def _explain_waiting_group(state: State, needs: Needs, fitting: list[Worker]) -> Explanation:
    nodes = _best_network((worker for worker in fitting if worker.usable), needs)
    if len(nodes) < needs.nodes:
        return _explain_unusable(fitting)
    if reserved := state.lanes.by_needs[needs].reserved_nodes:
        network = state.workers.nodes[reserved[0]][0].shape.network
        nodes = (
            _best_network((w for w in fitting if w.usable and w.shape.network == network), needs)
            or nodes
        )
    free = sum(sum(map(state.workers.is_idle, workers)) >= needs.team_size for workers in nodes)
    workers = [worker for each in nodes for worker in each]
    return pb.REASON_WORKERS_BUSY, (
        f"needs {needs.nodes} nodes of one network; {workers[0].shape.network} has {free} free"
        + _held_by(state, needs, workers, ", the rest held by ")
    )


def _held_by(state: State, needs: Needs, workers: list[Worker], lead_in: str) -> str:
    running = [job_id for worker in workers for job_id in worker.on_gpu]
    text = lead_in + format_ids(list(set(running))) if running else ""
    holders = (state.workers.reservations.get(worker.node) for worker in workers)
    if kept := [lane.first for lane in holders if lane is not None and lane.needs != needs]:
        text += f"; free GPUs are kept for {format_ids(list(set(kept)))}"
    lane = state.lanes.by_needs[needs]
    if lane.vacating:
        text += f"; {plural(len(lane.vacating), 'GPU')} being vacated for it"
    return text


def _explain_unusable(fitting: list[Worker]) -> Explanation:
    stuck = [worker for worker in fitting if not worker.usable]
    worker = next(
        (worker for worker in stuck if worker.occupied), stuck[0] if stuck else fitting[0]
    )
    count = f"of {plural(len(fitting), 'suitable worker')}, {len(stuck)} cannot take it"
    if worker.occupied:
        return pb.REASON_GPU_OCCUPIED, f"{count}; {worker.name} is occupied: {worker.occupied}"
    trouble = worker.unhealthy or worker.quarantine_reason
    if trouble:
        how = f"unhealthy: {trouble}"
    elif worker.drained:
        how = "drained"
    else:
        how = "out of touch"
    return pb.REASON_WORKERS_UNAVAILABLE, f"{count}; {worker.name} is {how}"
