"""Hand-written PyTorch loops: how gpuq finds their way to resume, and its verdicts."""

import re

import pytest

from tests.frameworks.conftest import verdicts

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize(
    ("forgotten", "verdict"),
    [
        ("optimizer", ("partial", "optimizer", "learning rate")),
        ("schedule", ("partial", "learning rate")),
        ("weights", ("partial", "weights")),
        ("random", ("whole",)),
    ],
)
def test_a_rehearsal_tells_what_a_loop_forgets(lab, forgotten, verdict):
    job = lab.rehearse(f"python loop.py --forget {forgotten}", on_resume="--ckpt {checkpoint}")
    ended = lab.rig.client.wait(job, timeout=200)
    assert verdicts(ended) == [None, verdict]
    assert ended.reason == (None if verdict == ("whole",) else "REHEARSAL_FAILED")
    step = ended.attempts[1].resume.step
    assert step > 0 and f"starts at step {step}\n" in lab.rig.output(job, attempt=2)


def test_the_first_save_is_stored_at_once_under_the_default_interval(lab):
    line = ["bash", "-c", "date > notes.txt; sleep 2; python loop.py --steps 100"]
    job = lab.rehearse(line, checkpoint_every=60)
    assert verdicts(lab.end(job)) == [None, ("whole",)]


def test_a_loop_that_counts_its_steps_from_zero_again_is_told_by_its_next_save(lab):
    job = lab.submit("python loop.py --forget count --steps 150", on_resume="--ckpt {checkpoint}")
    lab.lose_node_after(job, "at-40.dat")
    assert verdicts(lab.end(job)) == [None, ("partial", "step count")]


def test_folds_in_a_spawned_process_get_the_switch_of_its_parent(lab):
    job = lab.submit("python folds.py")
    lab.lose_node_after(job, "fold1.pt")
    ended = lab.end(job)
    assert verdicts(ended) == [None, ("whole",)]
    assert f"fold 1 starts at step {ended.attempts[1].resume.step}\n" in lab.rig.output(
        job, attempt=2
    )


def test_wrong_guesses_cost_no_retry_and_no_state_and_the_right_one_is_kept(lab):
    job = lab.submit("python loop.py --misleading --steps 100")
    lab.lose_node_after(job, "last-0.pt")
    lab.until(job, lambda found: found.attempt == 5 and found.checkpoint.attempt == 5)
    lab.lose_node()
    ended = lab.end(job)
    messages = [each.message for each in ended.attempts[1:4]]
    assert len(ended.attempts) == 6
    assert "--resume-from=last-0.pt, it lacked its optimizer" in messages[0]
    assert "--restore-model=last-0.pt, it ended without training on" in messages[1]
    assert "--restore-file=last-0.pt, it exited with code 1" in messages[2]
    resume = ended.attempts[-1].resume
    assert (resume.verdict, resume.how) == ("whole", "with --ckpt=last-0.pt") and resume.step
    sentence = f"resumed at step {resume.step}; weights, optimizer and learning rate match"
    assert sentence in lab.rig.output(job) and sentence in lab.rig.ctl("status", job).stdout


def test_a_loop_that_no_way_resumes_whole_starts_over_and_says_why(lab):
    job = lab.submit("python loop.py --forget optimizer")
    lab.lose_node_after(job, "last-0.pt")
    ended = lab.end(job)
    assert [each.outcome for each in ended.attempts] == ["LOST", "INTERRUPTED", "COMPLETED"]
    first, _, last = ended.attempts
    assert last.resume.verdict == "started_over" and "it lacked its optimizer" in last.resume.how
    assert any(each.unread and each.attempt == 1 for each in ended.checkpoints)
    assert first.unsaved_since == first.stored.program_started_at.ToDatetime(
        first.unsaved_since.tzinfo
    )
    assert not any("cancel this job" in note for note in ended.notes)


def test_each_run_of_a_shell_loop_gets_its_own_save_and_ends_as_if_undisturbed(lab):
    line = ["bash", "-c", "export PYTHONPATH=.; for s in 1 2; do python loop.py --seed $s; done"]
    job = lab.submit(line)
    lab.until(job, lambda found: "seed 1 ends" in lab.rig.output(job))
    lab.lose_node_after(job, "last-2.pt")
    assert verdicts(lab.end(job)) == [None, ("whole",)]
    first, second = (lab.rig.output(job, attempt=number) for number in (1, 2))
    assert "seed 1 starts at step 60" in second and "seed 2 starts at step 0" not in second
    assert re.search("seed 1 ends .*", first)[0] in second
    undisturbed = lab.end(lab.submit("python loop.py --seed 2", no_hook=True))
    assert re.search("seed 2 ends .*", lab.rig.output(undisturbed.id))[0] in second
