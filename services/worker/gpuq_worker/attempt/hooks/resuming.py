"""Loads the hook into the job's Python, gives the verdict on a resume, and asks for a save before a stop."""

import asyncio
import os
import time
from contextlib import suppress
from dataclasses import replace

from gpuq_hook import names
from gpuq_hook.state.compare import WEIGHTS
from gpuq_sdk.contract import resumes
from gpuq_sdk.files import remove_tree
from gpuq_sdk.v1 import job_pb2 as pb
from gpuq_sdk.v1 import worker_service_pb2 as wire
from gpuq_sdk.v1.handover_pb2 import RunningAttempt
from gpuq_sdk.v1.manifest_pb2 import HookRecord
from gpuq_worker.attempt import endings, verdicts
from gpuq_worker.attempt.hooks.base import Context, Hook
from gpuq_worker.attempt.runner import Task
from gpuq_worker.checkpoint import saves
from gpuq_worker.checkpoint.selection import OWN_SAVES
from gpuq_worker.keeper.clock import now
from gpuq_worker.keeper.run import Exit
from gpuq_worker.prepare import hook_orders
from gpuq_worker.resuming.evidence import FIRST_STEP_SECONDS
from gpuq_worker.threads import blocking

READ_SECONDS = 0.5
ANSWER_SECONDS = 0.05
# A save that has begun on request may take this many times the job's --grace, unless the node is going.
GRACES_TO_SAVE = 10


class ResumingHook(Hook):
    """It comes early, since it may change the attempt's ending, and the others act on that."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._workspace = context.workspace
        self._evidence = context.evidence
        self._resumption = context.resumption
        self._restored_records: list[HookRecord] = []
        self._resumed_from = pb.SavePoint()
        self._without_hook = verdicts.WithoutHook()
        self._resume: pb.Resume | None = None
        self._reported: object = None
        self._logged = ""
        self._is_rehearsed = self._has_ended = False

    async def before_setup(self) -> None:
        await self._context.take(self._watch_restored)

    async def starting(self) -> None:
        await self._context.take(self._watch_restored)
        await self._context.take(self._load_hook)

    def _watch_restored(self) -> None:
        """Call after each part of the restore, since --setup may read the first."""
        workspace, restored = self._workspace, self._context.setting.restored
        self._without_hook = verdicts.before_start(workspace, restored)
        if restored is None:
            return
        snapshot = restored.stored.snapshot
        self._resumption.number = snapshot.number if snapshot.attempt else 0
        # A job may load its save on rank 0 alone, so only that rank tells whether it has resumed.
        if workspace.fence.rank or self._resumption.has_been_read():
            return
        if workspace.launch.is_clean:
            self._resumption.start = wire.StartingPoint(
                number=self._resumption.number, ignored=True
            )
        elif save := restored.save or saves.latest(restored.progress):
            self._resumed_from.attempt = snapshot.attempt
            if snapshot.attempt and snapshot.HasField("run_seconds"):
                self._resumed_from.run_seconds = snapshot.run_seconds
            root = self._context.folder.root
            on_resume = bool(workspace.spec.on_resume)
            self._resumption.watch(root, save, restored.entries, workspace.folder, on_resume)

    def _load_hook(self) -> None:
        context, workspace = self._context, self._workspace
        if workspace.spec.no_hook or not workspace.resources.hook_code.provide():
            return
        if (restored := context.setting.restored) and not workspace.launch.is_clean:
            self._restored_records = list(restored.stored.manifest.hook_records)
            for record in self._restored_records if not restored.stored.snapshot.attempt else ():
                record.attempt = 0
        try:
            self._open_events()
            variables = hook_orders.write(workspace, context.setting, self._restored_records)
        except OSError as error:
            self._evidence.aside = f"gpuq could not load its hook ({error.strerror})"
            return
        context.setting = replace(context.setting, hook_variables=variables)

    def _open_events(self) -> None:
        may_choose = hook_orders.may_choose(self._workspace) and bool(self._restored_records)
        self._evidence.open(
            self._workspace.folder / names.EVENTS, self._restored_records, may_choose=may_choose
        )
        for record in self._restored_records:
            self._evidence.records.add(record)

    def started(self) -> None:
        self._evidence.started_at = self._context.started_at
        self._conclude()

    def beside(self) -> list[Task]:
        return [self._context.chores.run("its hook cannot be heard", self._listen)]

    async def _listen(self) -> None:
        while True:
            has_more = self._evidence.read()
            if self._evidence.declined is not None:
                self._context.discards_files = True
                self._context.runner.kill()
            self._conclude()
            await asyncio.sleep(ANSWER_SECONDS if has_more else READ_SECONDS)

    def _conclude(self) -> None:
        """Works out the verdict from what is known by now, and reports any change."""
        evidence, resumption = self._evidence, self._resumption
        found = evidence.verdict
        if found is not None and evidence.declined is None:
            if found.verdict == pb.RESUME_VERDICT_STARTED_OVER:
                resumption.note_started_over(verdicts.why_started_over(self._workspace))
            elif WEIGHTS in found.missing:
                resumption.note_started_over("it did not load its weights")
            else:
                resumption.was_read = True
                resumption.note_resumed()
        self._resume = verdicts.of_attempt(
            self._workspace, evidence, resumption, self._without_hook, has_ended=self._has_ended
        )
        if self._resume is not None and self._resume.is_final and evidence.framework_at:
            sentence = resumes.describe(self._resume)
            if sentence != self._logged and not resumption.why_started_over:
                self._logged = sentence
                self._workspace.log.say(sentence)
        news = self._resume, self._plan(), self._warnings(), len(evidence.tracked)
        if news != self._reported and (any(news) or self._reported):
            self._reported = news
            self._workspace.resources.report(urgent=False)

    def _plan(self) -> str:
        return verdicts.plan(self._workspace, self._evidence, self._resumption)

    def _warnings(self) -> list[str]:
        if self._has_ended:
            return []
        evidence = self._evidence
        plan = f"it will resume {evidence.plan}" if evidence.is_plan_a_warning else ""
        return [each for each in (self._resumption.warning, evidence.warning, plan) if each]

    async def before_stop(self) -> None:
        """Asks for a save, and waits until that has been written. The job then waits for its signal."""
        evidence, runner = self._evidence, self._context.runner

        evidence.read()
        evidence.is_stopping = True

        def is_wanted() -> bool:
            evidence.read()
            is_futile = self._context.discards_files or evidence.is_on_trial
            is_cancelled = runner.stop_outcome == pb.OUTCOME_CANCELLED
            return bool(evidence.listeners) and not (is_futile or is_cancelled)

        if not is_wanted():
            return
        with suppress(OSError):
            (self._workspace.folder / names.SAVE_REQUEST).touch()
        began, grace = now(), self._workspace.spec.grace_seconds
        while is_wanted():
            is_hurried = runner.has_notice or runner.assignment.group.is_urgent
            graces = GRACES_TO_SAVE if evidence.is_answering and not is_hurried else 1
            if now() > began + graces * grace:
                return
            await asyncio.sleep(ANSWER_SECONDS)
        if evidence.is_answering and not evidence.listeners:
            self._workspace.log.say(
                "it has saved, and is now stopped so that it can go on elsewhere"
            )

    def before_signal(self) -> None:
        with suppress(OSError):
            (self._workspace.folder / names.SAVE_REQUEST).unlink()

    def exited(self, exit: Exit) -> bool:
        context, evidence = self._context, self._evidence
        evidence.read_to_end()
        ending = context.record.ending
        declined = evidence.declined or self._declined_by(ending)
        is_nodes_fault = ending.outcome == pb.OUTCOME_LOST or ending.HasField("gpu_needs")
        if declined is not None and not is_nodes_fault:
            evidence.declined = declined
            declined.checkpoint = self._resumption.number
            ending.outcome = pb.OUTCOME_INTERRUPTED
            ending.message = endings.text(f"{declined.why}, so gpuq tries the next way to resume")
            ending.declined.CopyFrom(declined)
            ending.ClearField("reason")
            self._workspace.log.say(ending.message)
        if exit.asked and (self._is_rehearsed or ending.HasField("declined")):
            for name in ("signal", "exit_code"):  # They are those of gpuq's own kill.
                ending.ClearField(name)
        is_cut_short = exit.asked and (self._is_rehearsed or evidence.is_on_trial)
        is_void = ending.HasField("declined") or (evidence.is_on_trial and is_nodes_fault)
        context.discards_files = is_void or is_cut_short
        return False

    def _declined_by(self, ending: wire.Ending) -> wire.DeclinedWay | None:
        """A way is also declined if the job has failed, or has ended without the steps that were left."""
        for way, trial in self._evidence.trials.items():
            is_recent = time.time() - trial.since < FIRST_STEP_SECONDS
            has_failed = ending.outcome == pb.OUTCOME_FAILED and not ending.reason
            if has_failed and (is_recent or trial.needs_step):
                why = f"{trial.how}, it exited with code {ending.exit_code} before its first step"
                return wire.DeclinedWay(way=way, why=why)
            if ending.outcome == pb.OUTCOME_COMPLETED and trial.needs_step:
                why = f"{trial.how}, it ended without training on"
                return wire.DeclinedWay(way=way, why=why)
        return None

    async def complete_record(self, exit: Exit) -> None:
        """A job that has completed needs the saves that gpuq asked for no more."""
        context = self._context
        own = os.path.join(context.folder.root, OWN_SAVES)
        if context.record.ending.outcome == pb.OUTCOME_COMPLETED and self._evidence.framework_at:
            with suppress(OSError):
                await blocking(remove_tree, own)

    async def store(self) -> None:
        self._has_ended = True
        if self._context.started_at:
            self._conclude()

    async def close(self) -> None:
        self._resumption.close()
        self._evidence.close()

    def update(self, assignment: wire.Assignment) -> None:
        if assignment.stop == wire.STOP_REHEARSAL and self._context.runner.is_running:
            self._is_rehearsed = self._context.discards_files = True
            self._context.runner.kill()

    def describe(self, report: wire.AttemptReport) -> None:
        evidence, start = self._evidence, self._resumption.start
        if start.number:
            report.start.CopyFrom(start)
        verdict = self._resume.verdict if self._resume else None
        has_started_over = start.ignored or verdict == pb.RESUME_VERDICT_STARTED_OVER
        if self._context.started_at and self._resumed_from.attempt and not has_started_over:
            report.resumed_from.CopyFrom(self._resumed_from)
            # The job may have gone on from an older save than the newest.
            if (record := evidence.resumed_from) is not None and record.attempt:
                report.resumed_from.attempt = record.attempt
                report.resumed_from.run_seconds = record.run_seconds
        if self._resume is not None:
            report.resume.CopyFrom(self._resume)
        report.resumes = endings.text(self._plan())
        report.can_resume = verdicts.is_likely_to_resume(
            self._workspace, evidence, self._resumption
        )
        report.tracked.extend(evidence.tracked.values())
        report.warnings.extend(map(endings.text, self._warnings()))

    def pause(self) -> str:
        is_on_trial = self._evidence.is_on_trial
        return f"job {self._workspace.fence.job_id} to take its first step" if is_on_trial else ""

    def hand_over(self, state: RunningAttempt) -> None:
        state.read_checkpoint = self._resumption.was_read
        state.hook_records.extend(self._restored_records)
        state.restored_number = self._resumption.number

    def take_over(self, state: RunningAttempt) -> None:
        """A checkpoint that the job has not read by now stays protected. The events are read again."""
        self._resumption.start.CopyFrom(state.report.start)
        self._resumption.was_read = state.read_checkpoint
        self._resumption.number = state.restored_number or state.report.start.number
        self._resumed_from.CopyFrom(state.report.resumed_from)
        if state.report.HasField("resume"):
            self._without_hook = verdicts.WithoutHook(is_resume=True, known=state.report.resume)
            self._logged = resumes.describe(state.report.resume)
        self._restored_records = list(state.hook_records)
        with suppress(OSError):  # A job of an earlier release has no hook.
            self._open_events()
