"""Exports into a second MinIO."""

import json
from contextlib import closing
from urllib.parse import unquote

import pytest

from gpuq_sdk.errors import GpuqError, StateError
from tests.rig.rig import until
from tests.rig.sources import Buckets, Site

SCRIPT = "echo first > a; echo second > b"
RESULT = {"a": b"first\n", "b": b"second\n"}


@pytest.fixture(scope="module")
def buckets(tmp_path_factory):
    with closing(Buckets(tmp_path_factory.mktemp("buckets"))) as started:
        yield started


def allow(buckets, writable, *, may_read=True):
    """Sets what a user without keys may do in the bucket."""
    rights = {"s3:PutObject": [f"lab/{writable}", "lab/*/gpuq-probe"]}
    if may_read:
        rights |= {"s3:ListBucket": ["lab"], "s3:GetObject": ["lab/*"]}
    statements = [
        {
            "Effect": "Allow",
            "Principal": "*",
            "Action": action,
            "Resource": [f"arn:aws:s3:::{name}" for name in names],
        }
        for action, names in rights.items()
    ]
    policy = {"Version": "2012-10-17", "Statement": statements}
    buckets.minio.set_bucket_policy("lab", json.dumps(policy))


def export_without_keys(rig, buckets, prefix):
    rig.client.set_secret("AWS_ENDPOINT_URL", f"http://127.0.0.1:{buckets.port}")
    rig.add_worker("a")
    return rig.wait(rig.sh(SCRIPT, export=f"s3://lab/{prefix}"))


def export_half(rig, buckets, prefix):
    allow(buckets, f"{prefix}/a")
    job = export_without_keys(rig, buckets, prefix)
    assert job.export.state == "failing" and buckets.read(f"{prefix}/") == {"a": RESULT["a"]}
    return job.id


def test_a_new_leader_copies_only_what_an_export_lacks(rig, buckets):
    job = export_half(rig, buckets, "rest")
    rig.kill("coordinator")
    allow(buckets, "rest/b")
    rig.start("coordinator")
    until(lambda: rig.job(job).export.state == "done")
    assert buckets.read("rest/") == RESULT


def test_what_was_deleted_between_two_tries_is_copied_again(rig, buckets):
    job = export_half(rig, buckets, "emptied")
    buckets.minio.remove_object("lab", "emptied/a")
    until(lambda: buckets.read("emptied/"))
    allow(buckets, "emptied/*")
    until(lambda: rig.job(job).export.state == "done")
    assert buckets.read("emptied/") == RESULT


def test_what_was_uploaded_between_two_tries_is_not_replaced(rig, buckets):
    job = export_half(rig, buckets, "taken")
    buckets.put({"taken/b": b"theirs\n"})
    until(lambda: "already holds taken/b" in rig.job(job).export.message)
    allow(buckets, "taken/*")
    rig.client.update(job, export="s3://lab/taken")
    assert "already holds taken/b" in rig.wait(job).export.message
    assert buckets.read("taken/") == RESULT | {"b": b"theirs\n"}


def test_a_key_that_may_only_write_exports(rig, buckets):
    allow(buckets, "blind/*", may_read=False)
    assert export_without_keys(rig, buckets, "blind").export.state == "done"
    assert buckets.read("blind/") == RESULT


def test_a_key_that_may_only_write_replaces_nothing(rig, buckets):
    allow(buckets, "unseen/*", may_read=False)
    buckets.put({"unseen/a": b"last week's"})
    message = export_without_keys(rig, buckets, "unseen").export.message
    assert buckets.read("unseen/")["a"] == b"last week's"
    assert "already holds unseen/a, which your key may not read" in message


def test_an_export_that_fails_is_shown_keeps_its_job_and_is_finished_by_the_next_leader(
    rig, buckets
):
    buckets.give_keys(rig.client)
    rig.add_worker("a")
    script = f"echo $GPUQ_ATTEMPT > output/by; {rig.gate()}"
    job = rig.sh(script, export="s3://lab/late/{id}")
    failed = rig.sh("echo 1 > output/by; exit 1", export="s3://lab/late/{id}")
    rig.client.set_secret("AWS_SECRET_ACCESS_KEY", "a-key-that-has-expired")
    rig.flag("go").touch()
    assert "SignatureDoesNotMatch" in rig.ctl("wait", job, expect=1).stderr
    assert "export fails" in rig.ctl("status").stdout
    with pytest.raises(StateError, match="not been exported"):
        rig.client.remove(job)
    rig.wait(failed)
    rig.kill("coordinator")
    rig.start("coordinator")
    buckets.give_keys(rig.client)
    until(lambda: rig.job(job).export.state == "done")
    until(lambda: not rig.etcd_count("exports/"))
    assert buckets.read("late/") == {f"{job}/by": b"1\n"}
    rig.ctl("update", job, "--export", "s3://lab/again")
    assert rig.wait(job).export.state == "done" and buckets.read("again/") == {"by": b"1\n"}
    rig.ctl("update", job, "--export", "s3://lab/again")
    assert rig.wait(job).export.state == "done"
    with pytest.raises(GpuqError, match="already holds again/by"):
        rig.sh("true", export="s3://lab/again")
    with pytest.raises(GpuqError, match="overwrite each other's files in s3://lab/again"):
        rig.client.rerun(job)


@pytest.mark.parametrize(("outer", "inner"), [("best", "best"), ("tree", "tree/sub")])
def test_of_two_jobs_that_export_to_one_place_the_second_replaces_nothing(
    cluster, buckets, outer, inner
):
    buckets.give_keys(cluster.client)
    gate = cluster.gate(outer)
    script = f"{gate}; mkdir sub; echo $GPUQ_JOB_ID | tee model sub/model > shard-$GPUQ_JOB_ID"
    jobs = [cluster.sh(script, export=f"s3://lab/{place}") for place in (outer, inner)]
    cluster.flag(outer).touch()
    first, second = sorted(map(cluster.wait, jobs), key=lambda job: job.export.state)
    assert first.export.state == "done" and f"already holds {outer}/" in second.export.message
    assert list(buckets.read(f"{outer}/").values()) == [b"%d\n" % first.id] * 3
    cluster.client.update(second.id, export="")


def test_a_key_that_had_expired_replaces_nothing_once_it_is_mended(rig, buckets):
    buckets.give_keys(rig.client)
    buckets.put({"mended/fit/model": b"last week's"})
    job = rig.sh("echo new > model", name="fit", export="s3://lab/mended/{name}")
    rig.client.set_secret("AWS_SECRET_ACCESS_KEY", "a-key-that-has-expired")
    rig.add_worker("a")
    assert "SignatureDoesNotMatch" in rig.wait(job).export.message
    buckets.give_keys(rig.client)
    until(lambda: "SignatureDoesNotMatch" not in rig.job(job).export.message)
    assert buckets.read("mended/") == {"fit/model": b"last week's"}
    assert "already holds mended/fit/model" in rig.job(job).export.message


def test_an_export_that_hangs_holds_up_no_other_user(make_rig):
    with closing(Site()) as site:
        site.files["/lab"], site.faults = b"", ["hold"] * 10
        rig = make_rig(allow_host=site.address)
        rig.add_worker("a")
        ann = rig.client_for(rig.client.create_token("ann", "user"))
        for client, prefix in ((ann, "runs"), (rig.client, "runs/seven")):
            client.set_secret("AWS_ENDPOINT_URL", site.url)
            job = rig.wait(client.submit(["sh", "-c", SCRIPT]).id)
            client.update(job.id, export=f"s3://lab/{prefix}")
            listing = f"prefix={prefix}/"
            until(lambda text=listing: any(text in unquote(path) for path, _ in site.requests))
