"""Inputs by URL, against a second MinIO and servers on loopback."""

import hashlib
import os
from contextlib import closing

import pytest

from gpuq_sdk.errors import GpuqError, PermissionDeniedError
from tests.rig.rig import contents, until
from tests.rig.sources import SECRET, Buckets, Hub, Site

MB = 1 << 20
SUMS = "cd input; find -L . -type f | sort | xargs -d '\\n' md5sum"


@pytest.fixture(scope="module")
def buckets(tmp_path_factory):
    with closing(Buckets(tmp_path_factory.mktemp("buckets"))) as started:
        yield started


@pytest.fixture
def site():
    with closing(Site()) as served:
        yield served


def sums(files):
    return "".join(f"{hashlib.md5(files[name]).hexdigest()}  ./{name}\n" for name in sorted(files))


def run(rig, script=SUMS, **options):
    """What the job itself has printed."""
    job = rig.wait(rig.sh(script, env={"LC_ALL": "C"}, **options))
    assert job.state == "COMPLETED", (job.message, rig.output(job.id))
    lines = rig.output(job.id).splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith("[gpuq]"))


def refusal(rig, **options):
    before = len(rig.client.jobs())
    with pytest.raises(GpuqError) as refused:
        rig.sh("true", **options)
    assert len(rig.client.jobs()) == before
    return str(refused.value)


def test_a_bucket_reaches_the_node_once_without_its_key_and_the_result_goes_back(rig, buckets):
    files = {"big.bin": os.urandom(20 * MB), "a b/ü+%.txt": b"odd", "empty": b""}
    files |= {f"rows/{n}": b"%d" % n for n in range(600)}
    buckets.put({f"data/{name}": data for name, data in files.items()} | {"data2/no": b"x"})
    link = rig.link()
    buckets.give_keys(rig.client, link.to(buckets.port))
    rig.add_worker("a")
    inputs = {"d": "s3://lab/data", "one": "s3://lab/data/rows/7"}
    expected = sums({f"d/{name}": data for name, data in files.items()} | {"one": b"7"})
    assert run(rig, inputs=inputs) == expected
    assert "[gpuq] fetched s3://lab/data" in rig.output(1)
    assert sum(rig.objects().values()) < MB
    assert not any(SECRET.encode() in data for data in contents(rig.state_dir("a-node")).values())

    script = "cp input/d/big.bin output/model.pt; ln -s model.pt output/last; ln -s /etc output/out"
    script += "; mkdir logs; echo {lr} > logs/lr; : > output/none"
    options = {"inputs": inputs, "params": {"lr": "1,2"}, "name": "fit"}
    jobs = rig.client.submit_many(["sh", "-c", script], export="s3://lab/{name}/{lr}", **options)
    for job in rig.client.wait_all(jobs, timeout=90):
        assert "fetching" not in rig.output(job.id)
        assert job.export.state == "done" and "such as out" in job.export.message
        lr, model = job.params["lr"], files["big.bin"]
        copied = {"model.pt": model, "last": model, "none": b"", "logs/lr": f"{lr}\n".encode()}
        assert buckets.read(f"fit/{lr}/") == copied

    buckets.put({"data/rows/7": b"8"})
    rig.add_worker("b")
    changed = rig.wait(rig.client.rerun(1, worker="b")[0].id)
    assert changed.reason == "START_FAILED" and "7 has changed or gone" in changed.message
    assert run(rig, "cat input/one", inputs=inputs, worker="a") == "8"


def test_a_repeated_submit_gets_its_job_whatever_has_become_of_its_urls(cluster, buckets, site):
    buckets.give_keys(cluster.client)
    site.files["/rows"] = b"rows"
    options = {"dataset": f"{site.url}/rows", "export": "s3://lab/once", "request_id": "once"}
    job = cluster.sh("cp input/dataset output", **options)
    assert cluster.wait(job).export.state == "done"
    assert cluster.sh("cp input/dataset output", **options) == job
    del site.files["/rows"]
    assert cluster.sh("cp input/dataset output", **options) == job


def test_what_cannot_be_read_or_written_is_refused_at_the_submit(rig, buckets, site):
    buckets.give_keys(rig.client)
    site.files["/page"] = b"x"
    refusals = {
        "s3://lab/nothing": "check the prefix",
        "s3://no-such-bucket/x": "NoSuchBucket",
        "s3://lab/../x": "has . or ..",
        "gs://lab/x": "AWS_ENDPOINT_URL",
        f"{site.url}/gone?token=hush": "answers 404; check the URL",
        f"http://me:hush@{site.address}/page": "signed URL",
        "hf://org/model/file.bin": "?include=",
    }
    for url, remedy in refusals.items():
        said = refusal(rig, inputs={"d": url})
        assert remedy in said and "hush" not in said
    assert "no parameter" in refusal(rig, export="s3://lab/{seed}")
    with pytest.raises(GpuqError, match="overwrite each other"):
        rig.client.submit_many(["true"], params={"n": "1,2"}, export="s3://lab/same")
    rig.client.set_secret("AWS_SECRET_ACCESS_KEY", "wrong")
    for options in ({"dataset": "s3://lab/data"}, {"export": "s3://lab/out"}):
        assert "secret set AWS_ACCESS_KEY_ID" in refusal(rig, **options)
    site.files["/lab"] = bytes(17 * MB)
    rig.client.set_secret("AWS_ENDPOINT_URL", site.url)
    assert "has no end" in refusal(rig, dataset="s3://lab")


@pytest.mark.parametrize("has_ranges, has_marks", [(True, True), (False, True), (False, False)])
def test_a_server_that_is_busy_or_cuts_off_is_waited_for(cluster, site, has_ranges, has_marks):
    site.has_ranges, site.has_marks = has_ranges, has_marks
    site.files["/rows"] = data = os.urandom(3 * MB)
    site.redirects["/latest"] = "/rows"
    site.faults += [] if has_marks else [None]  # The submit reads such a file.
    site.faults += [503, "cut", 429, "cut"]
    assert run(cluster, inputs={"d": f"{site.url}/latest"}) == sums({"d": data})
    assert not site.faults and (site.sent < 1.3 * len(data)) == has_ranges


@pytest.mark.parametrize("has_marks", [True, False])
def test_other_bytes_of_the_same_length_fail_the_job(cluster, site, has_marks):
    site.has_marks = has_marks
    site.files["/rows"] = b"before" + site.address.encode()
    first = cluster.sh(cluster.gate())
    job = cluster.sh("true", inputs={"d": f"{site.url}/rows"}, after=first)
    site.files["/rows"] = site.files["/rows"].upper()
    cluster.flag("go").touch()
    assert "has changed or gone since the submit" in cluster.wait(job).message


def test_a_download_shows_its_progress_and_goes_on_after_the_worker_was_killed(rig, site):
    site.files["/rows"] = data = os.urandom(48 * MB)
    site.faults.append("hold")
    rig.add_worker("a")
    job = rig.sh(SUMS, inputs={"d": f"{site.url}/rows"})
    until(lambda: f"fetching {site.url}/rows: 32" in rig.job(job).message)
    rig.kill("a")
    site.sent = 0
    rig.start("a")
    assert rig.wait(job).state == "COMPLETED" and rig.output(job).endswith(sums({"d": data}))
    assert site.sent == 16 * MB


def test_a_hub_repository_comes_by_commit_and_its_token_stays_with_the_coordinator(make_rig):
    with closing(Hub()) as hub:
        files = {"config.json": b"{}", "model.safetensors": os.urandom(5000), "onnx/m.onnx": b"1"}
        hub.repositories = {"lab/open": files, "lab/gated": files, "datasets/lab/rows": {"a": b"1"}}
        hub.gated.add("lab/gated")
        variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": hub.TOKEN}  # That is not the user's.
        rig = make_rig(coordinators={"coordinator": variables})
        rig.add_worker("a")
        assert "accept its terms" in refusal(rig, inputs={"m": "hf://lab/gated"})
        assert "no such model" in refusal(rig, inputs={"m": "hf://lab/typo"})
        assert "no revision v9" in refusal(rig, inputs={"m": "hf://lab/open@v9"})
        assert "no such file" in refusal(rig, inputs={"m": "hf://lab/open?include=*.pt"})
        inputs = {"m": "hf://lab/open?include=*.json&include=model*", "d": "hf://datasets/lab/rows"}
        chosen = {f"m/{name}": files[name] for name in ("config.json", "model.safetensors")}
        assert run(rig, inputs=inputs) == sums(chosen | {"d/a": b"1"})

        rig.client.set_secret("HF_TOKEN", hub.TOKEN)
        assert run(rig, dataset="hf://lab/gated") == sums({f"dataset/{n}": files[n] for n in files})
        assert not any("Authorization" in headers for _, headers in hub.cdn.requests)
        on_node = contents(rig.state_dir("a-node")).values()
        assert not any(hub.TOKEN.encode() in data for data in on_node)

        hub.repositories["lab/evil"] = {"../../escaped": b"1"}
        assert "cannot be a file inside" in refusal(rig, inputs={"m": "hf://lab/evil"})


def test_a_user_reaches_only_the_private_hosts_that_an_admin_allows(make_rig, site):
    with closing(Site()) as hidden:
        hidden.files["/keys"] = site.files["/rows"] = b"1"
        site.redirects["/away"] = f"{hidden.url}/keys"
        rig = make_rig(allow_host=site.address)
        rig.add_worker("a")
        join = rig.client.create_token("ann", "user")
        ann = rig.client_for(join)
        for url in (f"{hidden.url}/keys", f"{site.url}/away"):
            with pytest.raises(PermissionDeniedError, match="--allow-host"):
                ann.submit(["true"], inputs={"d": url})
        ann.set_secret("AWS_ENDPOINT_URL", hidden.url)
        with pytest.raises(PermissionDeniedError, match="--allow-host"):
            ann.submit(["true"], export="s3://lab/x")
        assert (
            rig.wait(ann.submit(["cat", "input/d"], inputs={"d": f"{site.url}/rows"}).id).exit_code
            == 0
        )

        rig.client.drain("a")
        site.files["/later"] = b"1"
        job = ann.submit(["true"], inputs={"d": f"{site.url}/later"})
        site.redirects["/later"] = f"{hidden.url}/keys"
        rig.client.undrain("a")
        assert "private address" in rig.wait(job.id).message
        assert not hidden.requests


def test_a_source_that_is_larger_than_the_disk_is_a_waiting_reason(cluster, site):
    site.answer = lambda request, path: request.reply(200, Content_Length=1 << 50, ETag='"1"')
    job = cluster.job(cluster.sh("true", inputs={"d": f"{site.url}/all"}))
    assert job.reason == "NO_MATCHING_WORKER" and "the largest disk" in job.message
    cluster.client.cancel(job.id)
