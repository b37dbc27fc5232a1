"""An absolute path that a job has recorded leads to its folder, on any node and in a later job."""

import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from gpuq_worker.prepare.earlier_paths import has_namespaces
from tests.rig import until

# Like Ultralytics, it records where it saves, and goes on saving there.
TRAINER = """[ -e where ] || { mkdir runs; echo $PWD/runs > where; }
echo $GPUQ_JOB_ID.$GPUQ_ATTEMPT >> "$(cat where)/last.pt"; echo saved; """
NO_NAMESPACES = ("setpriv", "--bounding-set=-sys_admin,-setfcap", "--")


@pytest.fixture(params=["namespaces", "links"])
def prefix(request):
    """What a worker is started under. In a rented container it is root, and has no namespaces."""
    if request.param == "namespaces":
        if not has_namespaces():
            pytest.skip("this machine allows no mount namespaces")
        return ()
    with suppress(OSError):
        if os.geteuid() == 0 and not subprocess.run([*NO_NAMESPACES, "true"]).returncode:
            return NO_NAMESPACES
    return pytest.skip("needs root and setpriv")


def test_a_recorded_path_leads_to_the_job_on_two_more_nodes(rig, prefix):
    rig.add_worker("a", prefix=prefix)
    job = rig.sh(TRAINER + "[ $GPUQ_ATTEMPT = 3 ] || sleep 600", checkpoint_every=0.4)
    for attempt, (lost, following) in enumerate(["ab", "bc"], 1):
        until(lambda n=attempt: (saved := rig.job(job).checkpoint) and saved.attempt == n)
        assert rig.terminate(lost) == 0
        shutil.rmtree(rig.state_dir(f"{lost}-node"))
        rig.add_worker(following, prefix=prefix)
    assert rig.wait(job).state == "COMPLETED" and not rig.job(job).notes
    assert rig.files(job)["runs/last.pt"].split() == ["1.1", "1.2", "1.3"]
    until(lambda: not os.path.lexists(rig.state_dir("a-node") / "jobs/1"))


def test_two_jobs_that_resume_from_one_run_on_one_node_at_once(rig, prefix):
    rig.add_workers("w1", "w2", node="box", prefix=prefix)
    first = rig.wait(rig.sh(TRAINER)).id
    jobs = [rig.sh(f"echo up; {rig.gate()}; {TRAINER}", resume_from=first) for _ in range(2)]
    until(lambda: all("up" in rig.output(job) for job in jobs))
    rig.flag("go").touch()
    for job in jobs:
        assert rig.files(rig.wait(job).id)["runs/last.pt"].split() == ["1.1", f"{job}.1"]
