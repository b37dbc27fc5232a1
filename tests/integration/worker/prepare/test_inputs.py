import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from gpuq_sdk.contract.units import MIB
from gpuq_sdk.errors import FencedError
from gpuq_sdk.snapshot.http import STEP, Http
from gpuq_sdk.transport.connection import authorization
from gpuq_sdk.v1 import job_service_pb2 as api
from gpuq_worker.node.cache import Cache
from gpuq_worker.node.state_folder import Node
from tests.rig import background, until
from tests.rig.projects import make_files, wheel


def test_a_workdir_travels_as_it_was_at_the_submit_less_what_is_ignored(cluster):
    files = {
        "pkg/main.py": "import helper, os; print(helper.VALUE); os.system('find * -type f -perm -200')",
        "pkg/helper.py": "VALUE = 'as submitted'",
        ".gitignore": "\ufeff*.tmp\r\ndata/\r\n",
        ".gpuqignore": "secret*\n!wanted.tmp",
        "pkg/.gitignore": "!kept.tmp",
    }
    ignored = dict.fromkeys(["a.tmp", "data/x", "secrets", ".git/HEAD", "output/old"], "")
    workdir = make_files(
        cluster.folder / "project", files | ignored | {"wanted.tmp": "", "pkg/kept.tmp": ""}
    )
    gate = cluster.sh(cluster.gate())
    job = cluster.client.submit(script=workdir / "pkg/main.py", workdir=workdir, after=gate).id
    (workdir / "pkg/helper.py").write_text("VALUE = 'edited'")
    cluster.flag("go").touch()
    assert cluster.wait(job).state == "COMPLETED"
    value, *listed = (
        line for line in cluster.output(job).splitlines() if "__pycache__" not in line
    )
    assert (value, sorted(listed)) == (
        "as submitted",
        ["pkg/.gitignore", "pkg/helper.py", "pkg/kept.tmp", "pkg/main.py", "wanted.tmp"],
    )
    assert any("output/ is left out" in note for note in cluster.notes)


@pytest.mark.parametrize(
    ("name", "content", "mended"),
    [
        ("crlf.sh", b"#!/bin/bash\r\nif true; then\r\necho ran $1\r\nfi\r\n", True),
        ("bom.sh", b"\xef\xbb\xbf#!/bin/sh\necho ran $1\n", True),
        ("notepad.py", "import sys\r\nprint('ran', sys.argv[1])\r\n".encode("utf-16"), True),
        ("no shebang é.sh", b"[[ 1 ]] && echo ran $1", False),
        ("noext", b"#!/usr/bin/env python3\nimport sys; print('ran', sys.argv[1])", False),
        ("$(reboot);'.sh", b"echo ran $1", False),
    ],
)
def test_scripts_run_as_people_write_them(cluster, name, content, mended):
    make_files(cluster.folder, {name: content})
    done = cluster.ctl("submit", "--follow", name, "--", "--arg")
    assert done.stdout == "ran --arg\n"
    assert ("mended" in done.stderr) == mended


def test_the_same_data_is_uploaded_once_and_downloaded_once_for_a_node(rig):
    up, down = rig.link(), rig.link()
    rig.add_workers("a", "b", "c", node="box", link=down)
    client = rig.client_for(rig.through(up))
    content = {"big.bin": os.urandom(10 * MIB), "sub/small": "x"}
    data, size = make_files(rig.folder / "data", content), 10 * MIB
    check = ["bash", "-c", f"diff -r input/dataset/ {data} && {rig.gate()}"]
    jobs = client.submit_many(check, dataset=data, params={"i": "1..3"})
    rig.flag("go").touch()
    objects = rig.objects()
    jobs += [
        client.submit(check, dataset=where)
        for where in (data, make_files(rig.folder / "copy", content))
    ]
    assert {job.state for job in client.wait_all([job.id for job in jobs])} == {"COMPLETED"}
    assert rig.objects() == objects
    assert size < up.sent < 1.1 * size and size < down.received < 1.1 * size

    (data / "sub/small").write_text("changed")
    assert rig.wait(client.submit(check, dataset=data).id).state == "COMPLETED"
    assert up.sent < 1.1 * size


def test_a_job_cannot_alter_an_input_for_the_next(cluster):
    file = make_files(cluster.folder, {"table.csv": "original"}) / "table.csv"
    vandal = "stat -Lc %a input/t; chmod u+w input/t; printf altered! > input/t"
    assert cluster.output(cluster.wait(cluster.sh(vandal, inputs={"t": file})).id) == "444\n"
    assert (
        cluster.output(cluster.wait(cluster.sh("cat input/t", inputs={"t": file})).id) == "original"
    )


def test_a_worker_that_has_the_input_is_preferred(rig):
    rig.add_workers("a", "b", "c")
    data = make_files(rig.folder / "data", {"f": "x"})
    rig.wait(rig.sh("true", dataset=data, worker="b"))
    assert [rig.wait(rig.sh("true", dataset=data)).worker for _ in range(3)] == ["b"] * 3


def test_uploads_that_are_abandoned_slow_or_overtaken_by_a_cancel(make_rig):
    rig = make_rig(upload_timeout=4)
    rig.add_worker("w")

    def submit(name, link, size):
        data = make_files(rig.folder / name, {name: os.urandom(size)})
        client = rig.client_for(rig.through(link), patience=0)
        future = pool.submit(client.submit, ["true"], dataset=data)
        until(lambda: link.sent > 200_000)
        return client, future, rig.client.jobs()[-1]

    with background() as pool:
        _, slow, moving = submit("slow", rig.link(2e6), 20 * MIB)
        assert (moving.state, moving.reason, moving.attempts) == ("QUEUED", "AWAITING_UPLOAD", [])

        client, _, abandoned = submit("abandoned", link := rig.link(1e6), 9 * MIB)
        client.close()
        link.close()

        _, overtaken, cancelled = submit("cancelled", link := rig.link(1e6), 9 * MIB)
        rig.client.cancel(cancelled.id)
        link.rate = None
        with pytest.raises(FencedError, match="ended before its upload did"):
            overtaken.result(60)

        assert rig.wait(abandoned.id).reason == "UPLOAD_TIMEOUT"
        assert rig.wait(slow.result(60).id).state == "COMPLETED"
        assert rig.job(cancelled.id).state == "CANCELLED"
    until(lambda: len({key.split("/")[-2] for key in rig.objects()}) == 1)


def test_progress_on_a_slow_link_is_not_hidden_by_the_kernels_buffer(rig):
    link, unsent = rig.link(4e6), []
    url = rig.servers.minio.presigned_put_object("gpuq", f"{rig.config.prefix}/large")
    with closing(Http(link.to(rig.config.minio_port))) as http:
        ca = rig.servers.cluster.ca.read_text()
        http.put(url, ca, bytes(8 * MIB), lambda: unsent.append(len(unsent) * STEP - link.sent))
    assert max(unsent) < 3 * STEP


def test_an_interrupted_upload_goes_on_where_it_broke_off(rig):
    rig.add_worker("w")
    data = make_files(rig.folder / "data", {"big": os.urandom(96 * MIB)})

    def interrupt(what, done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rig.client_for(rig.env["GPUQ_JOIN"], on_progress=interrupt).submit(["true"], dataset=data)
    link = rig.link()
    job = rig.client_for(rig.through(link)).submit(
        ["cmp", "input/dataset/big", f"{data}/big"], dataset=data
    )
    assert link.sent < 48 * MIB
    rig.client.cancel(1)
    assert rig.wait(job.id).state == "COMPLETED"


def test_a_client_without_the_snapshot_code_sends_and_receives_tar(cluster):
    connection, packed = cluster.client._connection, io.BytesIO()
    stub, metadata = connection._at(connection.route.way).jobs, authorization(cluster.join)
    content = os.urandom(9 * MIB)
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
        archive.add(make_files(cluster.folder / "data", {"deep/er/file": content}), ".")
    script = {"name": "run.sh", "content": b"cp -rL input/tree/ input/plain output/"}
    spec = {"script": script, "inputs": [{"name": "tree"}, {"name": "plain"}]}
    submitted = stub.SubmitJob(api.SubmitJobRequest(spec=spec), metadata=metadata)
    job = submitted.jobs[0].id
    assert submitted.awaited_inputs == ["plain", "tree"]
    for name, data in (("tree", packed.getvalue()), ("plain", b"plain bytes")):
        parts = (data[start : start + MIB] for start in range(0, len(data), MIB))
        requests = (
            api.SendInputRequest(job_id=job, name=name, archive=name == "tree", data=p)
            for p in parts
        )
        stub.SendInput(requests, metadata=metadata)
    assert cluster.wait(job).state == "COMPLETED"

    def receive(path):
        parts = stub.ReceiveOutput(
            api.ReceiveOutputRequest(job_id=job, path=path), metadata=metadata
        )
        return b"".join(part.data for part in parts)

    assert receive("plain") == b"plain bytes"
    with tarfile.open(fileobj=io.BytesIO(receive(""))) as archive:
        assert archive.extractfile("tree/deep/er/file").read() == content


def test_eight_workers_build_one_environment_once(rig):
    wheel(rig.folder, "tiny", "1.0", code="ANSWER = 42")
    index = f"--no-index\n--find-links {rig.folder}\n"
    make_files(rig.folder, {"good.txt": f"{index}tiny==1.0", "bad.txt": f"{index}absent==1.0"})
    rig.add_workers(*(f"w{i}" for i in range(8)), node="box")
    command = ["python", "-c", "import tiny; print(tiny.ANSWER, tiny.__file__)"]
    rig.client.submit_many(command, requirements=rig.folder / "good.txt", params={"i": "1..8"})
    assert len({job.worker for job in rig.client.wait_all("1-8")}) == 8
    logs = [rig.output(job) for job in range(1, 9)]
    assert len({log.splitlines()[-1] for log in logs}) == 1 and "42 " in logs[0]
    assert sum("+ tiny==1.0" in log for log in logs) == 1

    failed = rig.wait(rig.sh("true", requirements=rig.folder / "bad.txt"))
    assert failed.reason == "START_FAILED" and "absent" in rig.output(failed.id)


def test_the_cache_is_bounded_spares_what_is_in_use_and_checks_for_space(tmp_path):
    cache, built = Cache(Node(tmp_path), limit=2500), []

    def get(key, uses, size=1000):
        def build(folder, alive):
            built.append(key)
            (folder / "file").write_bytes(bytes(size))

        return cache.get(key, size, build, lambda: None, uses)

    with ExitStack() as held, ThreadPoolExecutor() as pool:
        assert len(set(pool.map(lambda _: get("in-use", held), range(8)))) == 1
        for key in ("old", "new", "new", "in-use", "old"):
            with ExitStack() as uses:
                get(key, uses)
        assert built == ["in-use", "old", "new", "old"]
        with pytest.raises(OSError, match="are needed"):
            get("huge", held, size=1 << 60)


def test_an_input_that_is_damaged_in_the_store_is_uploaded_anew(rig):
    data = make_files(rig.folder / "data", {"f": "content"})
    first = rig.sh("true", dataset=data)
    rig.servers.minio.remove_object(
        "gpuq", next(key for key in rig.objects() if "manifest" not in key)
    )
    rig.add_worker("w")
    assert "damaged in the store" in rig.wait(first).message
    assert rig.wait(rig.sh("grep content input/dataset/f", dataset=data)).state == "COMPLETED"
