import io
import json
import os
import socket
import tarfile

import pytest

from gpuq_sdk.contract.units import MIB
from tests.rig import background, until


def unpack(archive):
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:gz") as tar:
        return {each.name: tar.extractfile(each).read() for each in tar if each.isfile()}


def post(rig, **options):
    return rig.curl("/jobs", "-d", json.dumps(options))


def test_curl_alone_submits_uploads_sees_a_requeue_and_downloads_a_checkpoint(make_rig):
    rig = make_rig(worker_ttl=3)
    rig.add_workers("a", "b")
    (rig.folder / "train.sh").write_text(
        f"echo resumed=$GPUQ_RESUMED; cp -n input/dataset output/model.pt; {rig.gate()}"
    )
    (rig.folder / "data.bin").write_bytes(data := os.urandom(3 * MIB))
    options = 'options={"dataset": true, "checkpoint_every": "1s"}'
    made = rig.curl("/jobs", "-F", "script=@train.sh", "-F", options)
    assert (made.status, made.headers["location"]) == (201, "/jobs/1")
    assert (made.json[0]["name"], made.json[0]["reason"]) == ("train", "AWAITING_UPLOAD")
    assert rig.curl("/jobs/1/artifact").status == 404
    assert rig.curl("/jobs/1/upload", "--data-binary", "@data.bin").status == 200

    until(lambda: rig.curl("/jobs/1").json["checkpoint"] and rig.curl("/jobs/1/logs").body)
    first = rig.curl("/jobs/1").json["worker"]
    rig.kill(first)
    until(lambda: rig.curl("/jobs/1").json["attempt"] == 2)
    job = rig.curl("/jobs/1").json
    assert (job["state"], job["attempts"][0]["outcome"]) == ("RUNNING", "LOST")
    assert job["worker"] != first
    assert unpack(rig.curl("/jobs/1/artifact").body) == {"model.pt": data}

    with background() as pool:
        following = pool.submit(rig.curl, "/jobs/1/logs?follow")
        rig.flag("go").touch()
        assert following.result(60).body == b"resumed=0\nresumed=1\n"
    assert rig.curl("/jobs/1/logs?tail=1").body == b"resumed=1\n"
    assert rig.curl("/jobs/1/logs?json").body.decode() == rig.ctl("--json", "logs", 1).stdout
    # A job that has just ended can still change between two reads, as its checkpoints are deleted.
    until(lambda: [rig.curl("/jobs/1").json] == rig.curl("/jobs").json == rig.json("status", 1))
    assert [w["name"] for w in rig.curl("/workers").json] == ["a", "b"]


@pytest.mark.parametrize(
    "how", [["-T", "w.tgz"], ["-F", "file=@w.tgz"], ["--data-binary", "@w.tgz"]]
)
def test_a_folder_is_uploaded_as_an_archive(cluster, how):
    (cluster.folder / "run.sh").write_text("echo from the workdir")
    with tarfile.open(cluster.folder / "w.tgz", "w:gz") as tar:
        tar.add(cluster.folder / "run.sh", "run.sh")
    (job,) = post(cluster, command=["bash", "run.sh"], workdir=True).json
    assert cluster.curl(f"/jobs/{job['id']}/upload?input=.&unpack", *how).status == 200
    cluster.wait(job["id"])
    assert cluster.output(job["id"]) == "from the workdir\n"


def test_an_upload_that_is_cut_off_or_malformed_stores_nothing(cluster):
    (job,) = post(cluster, command=["cat", "input/dataset"], dataset=True).json
    path = f"/jobs/{job['id']}/upload"
    with socket.create_connection(("127.0.0.1", cluster.config.port + 2)) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {cluster.join.token}\r\n"
        connection.sendall(f"{head}Content-Length: 100\r\n\r\nhalf".encode())
        until(lambda: cluster.submission(job["id"]).awaited["dataset"].id)
    cut_form = [
        "-H",
        "Content-Type: multipart/form-data; boundary=b",
        "--data-binary",
        '--b\r\nContent-Disposition: form-data; name="f"; filename="f"\r\n\r\nhalf',
    ]
    for query, arguments, cause in [
        ("?unpack", ["-d", "no archive"], "not a whole tar archive"),
        ("?input=other", ["-d", "x"], "it awaits: dataset"),
        ("", ["-X", "POST"], "no body"),
        ("", ["-F", f"a=@{__file__}", "-F", f"b=@{__file__}"], "one file"),
        ("", ["-F", "file=data.bin"], "-F file=@FILE"),
        ("", cut_form, "malformed or cut off"),
    ]:
        answer = cluster.curl(path + query, *arguments)
        assert 400 <= answer.status < 500 and cause in answer.error
    assert cluster.job(job["id"]).reason == "AWAITING_UPLOAD"
    cluster.curl(path, "-d", "whole")
    cluster.wait(job["id"])
    assert cluster.output(job["id"]) == "whole"
    assert cluster.curl(path, "-d", "again").status == 409


def test_cancel_retry_warnings_and_request_ids(cluster):
    options = {"script": "sleep 600", "classes": ["h200"], "request_id": "over-http"}
    made = post(cluster, **options)
    assert "needs class h200" in made.headers["gpuq-warning"]
    path = made.headers["location"]
    assert post(cluster, **options).headers["location"] == path
    assert post(cluster, **options, name="other").status == 409
    assert cluster.curl(f"{path}/retry", "-X", "POST").status == 409
    assert cluster.curl(path, "-X", "DELETE").json["state"] == "CANCELLED"
    assert cluster.curl(f"{path}/retry", "-X", "POST").json["state"] == "QUEUED"


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_cover_each_matching_job_once(rig, newest_first):
    made = post(rig, command=["true"], name="n{i}", params={"i": "1..5000"})
    assert len(made.json) == 1000 and "ids=1001-5000" in made.headers["link"]
    rig.client.cancel("3-2500 4990-4995")
    queued = [1, 2, *range(2501, 4990), *range(4996, 5001)]
    for query, expected in {
        "limit=700": range(1, 5001),
        "state=queued": queued,
        "state=cancelled&name=n*99&limit=7": range(99, 2500, 100),
        "ids=1-4&ids=4994-9000&limit=3": [1, 2, 3, 4, *range(4994, 5001)],
        "state=running": [],
    }.items():
        found, link = [], f"</jobs?{query}&newest_first={newest_first}>"
        while link:
            page = rig.curl(link[1 : link.index(">")])
            found, link = found + [job["id"] for job in page.json], page.headers.get("link")
        assert found == sorted(expected, reverse=newest_first), query


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 400, "not JSON"),
        (b'{"command": ', 400, "not JSON"),
        (b"\xff\xfe\xfa", 400, "not JSON"),
        pytest.param(b"[" * 100_000, 400, "not JSON", id="deep"),
        (b"[]", 400, "no JSON object"),
        (b"{}", 400, "nothing to run"),
        (b'{"comand": ["true"]}', 400, "did you mean command"),
        (b'{"command": "true"}', 400, "command must be a list"),
        (b'{"script": "x", "gpus": true}', 400, "gpus must be a whole number"),
        (b'{"script": "x", "gpus": -1}', 400, "gpus"),
        (b'{"script": "x", "priority": 99999999999}', 400, "priority"),
        (b'{"script": "x", "grace": NaN}', 400, "grace"),
        pytest.param(b'{"script": "x", "grace": 1%s}' % (b"0" * 400), 400, "grace", id="huge"),
        (b'{"script": "x", "vram": "lots"}', 400, "not a size"),
        (b'{"script": "\\ud800"}', 400, "not valid UTF-8"),
        (b'{"script": "x", "script_name": "../x"}', 400, "cannot be named"),
        (b'{"script": "x", "dataset": "/etc/passwd"}', 400, "must be an object"),
        (b'{"script": "x", "inputs": {"a": "/etc/passwd"}}', 400, "inputs must be"),
        (b'{"script": "x", "after": 999999}', 404, "no job 999999"),
        (b'{"script": "x", "params": {"a": "1..999", "b": "1..999"}}', 413, "100,000"),
        pytest.param(b'{"script": "%s"}' % (b"x" * 300_000), 413, "256 KiB", id="long script"),
        pytest.param(
            b'{"script": "x", "params": {"a": "%s!"}}' % (b"." * MIB), 413, "4 KiB", id="dots"
        ),
        pytest.param(
            b'{"script": "x", "grace": "%s"}' % (b"1" * MIB), 400, "duration", id="digits"
        ),
        pytest.param(b" " * (20 * MIB), 413, "2 MiB", id="long body"),
    ],
)
def test_a_bad_body_is_refused_with_its_cause_and_makes_no_job(cluster, body, status, cause):
    before = len(cluster.client.jobs())
    answer = cluster.curl("/jobs", "--data-binary", "@-", input=body)
    assert answer.status == status and cause in answer.error
    assert len(cluster.client.jobs()) == before


@pytest.mark.parametrize(
    ("path", "arguments", "status", "cause"),
    [
        ("/jobs", ["-F", f"file=@{__file__}"], 400, "script=@FILE"),
        ("/jobs", ["-F", "script=train.sh"], 400, "script=@FILE"),
        ("/jobs", ["-H", "Content-Type: multipart/form-data", "-d", "x"], 400, "malformed"),
        ("/jobs", ["-H", "Content-Encoding: gzip", "-d", "{}"], 400, "malformed"),
        ("/jobs", ["-X", "PUT"], 405, "GET, POST"),
        ("/jobs?state=done", [], 400, "not a state"),
        ("/jobs?limit=-1", [], 400, "whole number"),
        ("/jobs?page_token=x", [], 400, "page before"),
        ("/jobs?status=queued", [], 400, "it takes: ids, name, search"),
        ("/jobs/seven", [], 400, "not a job id"),
        ("/jobs/999999/logs?follow", [], 404, "no job 999999"),
        ("/job", [], 404, "no such route"),
        ("/static/../app.py", ["--path-as-is"], 404, "no such route"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(cluster, path, arguments, status, cause):
    answer = cluster.curl(path, *arguments)
    assert answer.status == status and cause in answer.error


def test_a_download_that_meets_damage_breaks_off_instead_of_ending(rig):
    rig.add_worker("w")
    rig.wait(job := rig.sh("head -c 30M /dev/urandom > output/model"))
    chunks = [key for key, size in rig.objects().items() if MIB < size < 8 * MIB]
    rig.servers.minio.remove_object("gpuq", *chunks)
    with pytest.raises(AssertionError, match=r"curl: \((18|56)\)"):
        rig.curl(f"/jobs/{job}/artifact")
