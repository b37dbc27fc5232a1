"""Has the members of an attempt start together, and take their checkpoints together.

A *round* is one try at a checkpoint. Every member copies its saved files. When all have, each checks
that its files are still as it copied them. If all confirm that, there was a moment at which every
node held just what it has copied, so the copies belong to one save. A member that has completed
takes no part, since its files no longer change.

None of this is stored. A new leader learns it from the reports, and an open round is given up.
"""

from gpuq_coordinator.rules.model.state import State
from gpuq_coordinator.rules.model.tables.runs import Member, Run
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.job_pb2 import OUTCOME_COMPLETED


def observe(state: State, now: float, run: Run, member: Member, said: wire.MemberReport) -> None:
    if (group := run.group) is None:
        return
    before = group.SerializeToString()
    is_requested = said.requests != member.said.requests
    if said.staged and said.HasField("exit") and not member.said.HasField("exit"):
        # It may never store what it has staged, and its result can stand in only for a later round.
        group.round = 0
        is_requested = True
    member.said = said
    reports = [each.said for each in run.members]
    if all(each.port for each in reports):
        group.ports[:] = [each.port for each in reports]
    group.may_start |= all(each.said.is_ready or _has_run(each) for each in run.members)
    ended = [each for each in run.members if each.said.HasField("exit") or each.released]
    reports = [each.said for each in run.members if each not in ended]
    group.is_ending = not (reports and all(map(_has_completed, ended)))
    group.is_urgent = any(each.lead.leaving for each in run.unfinished)

    # A node that waits for the others to be prepared has no command whose silence it could tell of.
    passed = [{*each.passed_limits} for each in reports if group.may_start or not each.is_ready]
    group.passed_limits[:] = sorted(set.intersection(*passed)) if passed else []
    if group.round and reports and all(each.confirmed == group.round for each in reports):
        group.confirmed_round, group.round = group.round, 0
    elif group.is_ending or any(each.refused == group.round for each in reports if each.refused):
        group.round = 0
    if is_requested and not (group.round or group.is_ending):
        # The time keeps the numbers rising when another coordinator takes over.
        group.round = max(int(now * 1000), *(each.staged + 1 for each in reports))
    group.is_confirming = bool(group.round) and all(each.staged == group.round for each in reports)
    if group.SerializeToString() != before:
        for each in run.unfinished:
            state.dispatch(each.lead.name)


def _has_completed(member: Member) -> bool:
    return (member.ending or member.said.exit).outcome == OUTCOME_COMPLETED


def _has_run(member: Member) -> bool:
    """A new leader gets no report from a member that has ended."""
    return member.ending is not None and member.ending.started
