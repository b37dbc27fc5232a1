"""Nothing that is still needed leaves the store, and all else does."""

import io
import os
import shutil

from minio.versioningconfig import VersioningConfig

from gpuq_sdk.client import fetch as outputs
from gpuq_sdk.v1.job_service_pb2 import GetJobRequest
from tests.rig import until

QUICK = {"GPUQ_SECOND_LOOK": "4s"}
REFUSAL = "collection has to wait"


def stored(rig, job):
    """The job as the coordinator sends it, with its snapshots' ids."""
    return rig.client._get(job)


def snapshot_keys(rig):
    return {key for key in rig.objects() if "/snapshots/" in key}


def pin_checkpoints(rig, job):
    request = GetJobRequest(job_id=job, download_id="unending")
    rig.client._connection.call(lambda to: to.jobs.GetJob, request)


def test_a_restored_cluster_deletes_only_its_own_uploads_until_it_adopts_the_store(make_rig):
    rig = make_rig(own_servers=True)
    rig.add_worker("w")
    removed = rig.wait(rig.sh("echo old > output/a")).id
    of_removed = snapshot_keys(rig)
    steps = "for step in 1 2 3; do echo $step > output/a; sleep 1; done; exit 1"
    job = rig.sh(
        f"if [ $GPUQ_ATTEMPT = 2 ]; then {steps}; fi; {rig.gate()}; echo final > output/a",
        checkpoint_every=0.2,
        keep_checkpoints=1,
    )
    until(lambda: rig.job(job).state == "RUNNING")
    rig.ctl("backup", "queue.backup")
    rig.flag("go").touch()
    rig.wait(job)
    later = snapshot_keys(rig) - of_removed

    rig.kill("w")
    rig.kill("coordinator")
    rig.servers.kill("etcd")
    shutil.rmtree(rig.servers.folder / "etcd")
    rig.servers.start("etcd")
    rig.start("coordinator")
    assert "adopt-store" in rig.ctl("restore", "queue.backup").stderr
    rig.client.remove(removed)
    rig.start("w")
    rig.wait(job)
    until(
        lambda: all(
            stored(rig, job).result.id in key for key in snapshot_keys(rig) - later - of_removed
        )
    )
    assert later | of_removed <= snapshot_keys(rig)
    assert any("adopt-store" in finding.detail for finding in rig.client.diagnose())

    rig.ctl("adopt-store")
    until(lambda: all(stored(rig, job).result.id in key for key in snapshot_keys(rig)))


def test_a_new_leader_collects_what_arrived_late_for_a_job_that_ended_long_before(make_rig):
    rig = make_rig(coordinators={"coordinator": QUICK})
    rig.add_worker("w")
    rig.wait(rig.sh("echo 1 > output/a"))
    area = min(snapshot_keys(rig)).partition("/snapshots/")[0]
    rig.client.wait_all([job.id for job in rig.client.submit_many(["true"], params={"i": "1..21"})])
    rig.kill("coordinator")
    late = f"{area}/snapshots/{'0' * 16}/{'0' * 64}"
    rig.servers.minio.put_object("gpuq", late, io.BytesIO(b"x"), 1)
    rig.start("coordinator")
    until(lambda: late not in rig.objects())
    assert rig.job(1).stored_bytes == rig.job(1).result.uploaded_bytes


def test_a_retry_keeps_the_result_until_there_is_a_better_one(cluster):
    job = cluster.sh(
        "case $GPUQ_ATTEMPT in 1) echo model > output/final.pt; exit 1;; "
        "2) echo trying > output/run.log; exit 1;; esac"
    )
    cluster.wait(job)
    cluster.client.retry(job)
    assert cluster.wait(job).attempt == 2
    assert (cluster.fetch(job) / "final.pt").read_text() == "model\n"
    cluster.client.retry(job)
    assert cluster.wait(job).state == "COMPLETED"
    assert set(cluster.client.files(job)) == {"run.log"}


def replace_checkpoint(rig, job):
    """Returns once the collector has been through the job's area, and has taken a bait there."""
    before = stored(rig, job).checkpoints[0].id
    area = next(key for key in snapshot_keys(rig) if before in key).partition(before)[0]
    bait = f"{area}{'f' * 16}/{'f' * 64}"  # It is the last key to be deleted.
    rig.servers.minio.put_object("gpuq", bait, io.BytesIO(b"x"), 1)
    rig.flag("again").touch()
    until(lambda: stored(rig, job).checkpoints[0].id != before)
    until(lambda: bait not in rig.objects())


def save_twice(rig):
    text = f"echo 1 > output/a; {rig.gate('again')}; echo 2 > output/a; {rig.gate()}"
    job = rig.sh(text, checkpoint_every=0.2, keep_checkpoints=1)
    until(lambda: rig.job(job).checkpoint)
    return job


def test_a_fetch_gets_the_checkpoint_that_it_was_told_of(rig, monkeypatch):
    rig.add_worker("w")
    job, run = save_twice(rig), outputs.Fetch._run
    monkeypatch.setattr(
        outputs.Fetch, "_run", lambda *args: replace_checkpoint(rig, job) or run(*args)
    )
    assert (rig.fetch(job) / "a").read_text() == "1\n"
    until(lambda: all(stored(rig, job).checkpoints[0].id in key for key in snapshot_keys(rig)))


def test_a_job_gets_the_checkpoint_of_another_that_it_was_told_of(rig):
    rig.add_workers("w", "slow")
    rig.client.drain("slow")
    source = save_twice(rig)
    rig.client.undrain("slow")
    rig.freeze("slow")
    job = rig.sh("cat output/a", resume_from=source, worker="slow")
    until(lambda: rig.job(job).state == "RUNNING")
    replace_checkpoint(rig, source)
    rig.thaw("slow")
    assert rig.wait(job).state == "COMPLETED" and rig.output(job) == "1\n"


def test_a_checkpoint_does_not_reuse_a_chunk_that_is_gone(rig):
    rig.add_worker("w")
    frozen = os.urandom(5 << 20)
    (rig.folder / "frozen").write_bytes(frozen)
    text = f"cp {rig.folder}/frozen output/a.bin; {rig.gate()}; echo 2 > output/b"
    job = rig.sh(text, checkpoint_every=0.4)
    until(lambda: rig.job(job).checkpoint)
    rig.servers.minio.remove_object("gpuq", max(rig.objects(), key=rig.objects().get))
    rig.flag("go").touch()
    rig.wait(job)
    assert (rig.fetch(job) / "a.bin").read_bytes() == frozen


def test_a_versioned_bucket_gets_its_space_back(make_rig):
    rig = make_rig(own_servers=True)
    rig.servers.minio.set_bucket_versioning("gpuq", VersioningConfig("Enabled"))
    rig.add_worker("w")
    job = rig.wait(rig.sh("echo log; echo 1 > output/a")).id
    prefix = f"{rig.config.prefix}/v1/jobs/"

    def versions():
        return list(rig.servers.minio.list_objects("gpuq", prefix, True, include_version=True))

    assert versions()
    rig.client.remove(job)
    until(lambda: not versions())


def test_small_files_do_not_keep_old_models_in_the_store(rig):
    rig.add_worker("w")
    size, saves = 1_000_000, 8
    save = f"head -c {size} /dev/urandom > output/m.pt; echo $n > output/sample-$n.txt"
    text = f"for n in $(seq {saves}); do {save}; {rig.gate('$n')}; done"
    job = rig.sh(text, checkpoint_every=0.4, keep_checkpoints=1)
    for count in range(1, saves + 1):
        until(lambda n=count: (last := rig.job(job).checkpoint) and last.files == n + 1)
        rig.flag(count).touch()
    rig.wait(job)
    until(lambda: sum(rig.objects().values()) < 3.5 * size)
    assert len(list(rig.fetch(job).iterdir())) == saves + 1
