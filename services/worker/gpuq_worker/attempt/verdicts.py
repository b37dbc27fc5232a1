"""Words how an attempt has resumed and how its job will, from the hook's evidence or else from its files."""

import os
import re
from dataclasses import dataclass

from gpuq_sdk.contract.checkpoints import holds_save
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1.manifest_pb2 import ENTRY_KIND_FILE
from gpuq_worker.checkpoint import kinds
from gpuq_worker.checkpoint.resumption import Resumption
from gpuq_worker.checkpoint.saves import Save
from gpuq_worker.prepare.workspace import Restored, Workspace
from gpuq_worker.resuming import records
from gpuq_worker.resuming.evidence import Evidence

MIN_NUMBER = 10
_NO_SAVE = "no save of it had been stored"
_WHAT_IS_CHECKED = "gpuq can check only the state of PyTorch and Keras"


@dataclass(frozen=True)
class WithoutHook:
    """What is known of an attempt's start before its job has done anything."""

    is_resume: bool = False
    known: pb.Resume | None = None
    holds_save: bool = True
    save: Save | None = None


def before_start(workspace: Workspace, restored: Restored | None) -> WithoutHook:
    if restored is None and workspace.fence.generation == 1:
        return WithoutHook()
    if workspace.spec.start_over:
        why = "as its --start-over asks"
    elif workspace.launch.is_clean:
        why = "; ".join([*_declined(workspace), "it failed among its restored files"])
    elif restored is None or not (restored.progress or _has_table(restored)):
        why = _NO_SAVE
    else:
        return WithoutHook(True, None, holds_save(restored.stored.snapshot), restored.save)
    return WithoutHook(True, _started_over(why))


def of_attempt(
    workspace: Workspace,
    evidence: Evidence,
    resumption: Resumption,
    start: WithoutHook,
    *,
    has_ended: bool,
) -> pb.Resume | None:
    """Returns None for an attempt that is no resume, and while the hook's verdict is awaited."""
    if evidence.verdict is not None:
        return _of_hook(workspace, evidence, start.save)
    if not start.is_resume or workspace.fence.rank:
        return None
    if resumption.why_started_over:
        return _started_over(resumption.why_started_over)
    if start.known is not None:
        return start.known
    if evidence.training_at and not start.holds_save:  # What it has read was its data.
        return _started_over(_NO_SAVE)
    is_awaited = evidence.trials or (evidence.is_verdict_awaited and not evidence.aside)
    if is_awaited and not has_ended:
        return None
    if is_awaited:
        why = "it ended before its first step"
    else:
        why = _why_unchecked(workspace, evidence)
    if resumption.was_read:
        why = f"it has read its save, and {why}"
    is_final = evidence.declined is None and (has_ended or not resumption.is_undecided)
    return pb.Resume(verdict=pb.RESUME_VERDICT_UNCHECKED, how=why, is_final=is_final)


def why_started_over(workspace: Workspace) -> str:
    if declined := _declined(workspace):
        return "no way resumed it whole: " + "; ".join(declined)
    despite = ", although its --on-resume was added" if workspace.spec.on_resume else ""
    return f"its first step had none of the saved state{despite}"


def plan(workspace: Workspace, evidence: Evidence, resumption: Resumption) -> str:
    """How the job will resume. It is empty until the job has saved."""
    if not (evidence.plan or evidence.first_save):
        return ""
    if workspace.spec.start_over:
        return "by starting over, as its --start-over asks"
    if evidence.plan:
        return evidence.plan
    why = _why_unchecked(workspace, evidence)
    if workspace.spec.on_resume:
        return f"with its --on-resume, unchecked, since {why}"
    if resumption.was_read:
        return f"it finds its own save, unchecked, since {why}"
    return (
        f"only if it finds its own save, or is given --on-resume. Nothing is guessed, since {why}"
    )


def is_likely_to_resume(workspace: Workspace, evidence: Evidence, resumption: Resumption) -> bool:
    """Whether a move that nothing forces would cost the job no more than its unsaved work."""
    if workspace.spec.start_over or evidence.is_plan_a_warning or resumption.why_started_over:
        return False
    return bool(evidence.plan or workspace.spec.on_resume or resumption.was_read)


def _of_hook(workspace: Workspace, evidence: Evidence, restored: Save | None) -> pb.Resume:
    resume = pb.Resume()
    resume.CopyFrom(evidence.verdict or resume)
    resume.is_final &= evidence.declined is None
    if resume.verdict == pb.RESUME_VERDICT_WHOLE and _counts_anew(evidence, restored, resume.step):
        resume.verdict = pb.RESUME_VERDICT_PARTIAL
        resume.missing.append("step count")
    if resume.how:
        return resume
    if resume.verdict == pb.RESUME_VERDICT_STARTED_OVER:
        resume.how = why_started_over(workspace)
    else:
        resume.how = "with its --on-resume" if workspace.spec.on_resume else "by itself"
    return resume


def _counts_anew(evidence: Evidence, restored: Save | None, resumed_at: int) -> bool:
    """Whether the job numbers its saves from zero again, so that it will do all its steps once more.

    The restored save shows how many steps go to one in its number, which may begin at 0 or at 1.
    """
    new = evidence.first_save
    if not (new and restored and resumed_at) or new.number is None or restored.step is None:
        return False
    names = {re.sub(rb"\d+", b"", os.path.basename(each.path)) for each in (new, restored)}
    # A few low numbers may also be a ring of files that are overwritten in turn.
    if len(names) > 1 or new.number >= restored.step or restored.step < MIN_NUMBER:
        return False
    since = (
        records.step_at(evidence.records.kept_with([new.written_ns]), new.written_ns) or 0
    ) - resumed_at
    expected = [(restored.step + first) * since / resumed_at - first for first in (0, 1)]
    return any(abs(new.number - number) <= 0.1 * number + 1e-6 for number in expected)


def _why_unchecked(workspace: Workspace, evidence: Evidence) -> str:
    if workspace.spec.no_hook:
        return "it has --no-hook"
    if evidence.aside:
        return evidence.aside
    return "the hook has no fingerprint of that save" if evidence.training_at else _WHAT_IS_CHECKED


def _declined(workspace: Workspace) -> list[str]:
    return [each.why for each in workspace.launch.declined[-2:]]


def _has_table(restored: Restored) -> bool:
    files = (path for path, entry in restored.entries.items() if entry.kind == ENTRY_KIND_FILE)
    return any(map(kinds.is_table, files))


def _started_over(why: str) -> pb.Resume:
    return pb.Resume(verdict=pb.RESUME_VERDICT_STARTED_OVER, step=0, how=why, is_final=True)
