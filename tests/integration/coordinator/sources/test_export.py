"""One try of an export into a real MinIO, while something else happens to the bucket."""

import io
import threading
from contextlib import closing

import pytest
import urllib3

from gpuq_coordinator.rules.views.secrets import Account
from gpuq_coordinator.sources import export
from gpuq_coordinator.sources.buckets import PART
from gpuq_sdk.errors import AlreadyExistsError, GpuqError, UnavailableError
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.transport.web import Web
from gpuq_sdk.v1.snapshot_service_pb2 import Reach
from tests.rig.sources import KEY, SECRET, Buckets
from tests.unit.sdk.snapshot.snapshots import Bucket as Store

SIZES = pytest.mark.parametrize("size", [10, PART + 1], ids=["whole", "in parts"])


@pytest.fixture(scope="module")
def buckets(tmp_path_factory):
    with closing(Buckets(tmp_path_factory.mktemp("buckets"))) as started:
        yield started


class Bench:
    """A job's folder, and a prefix to export it to."""

    def __init__(self, buckets, folder, monkeypatch):
        self.buckets, self.folder, self.monkeypatch = buckets, folder, monkeypatch
        self.prefix = f"{folder.name}/"

    def export(self):
        store = Store()
        reader = Reader(store.store(self.folder).snapshot, store)
        secrets = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.buckets.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }
        account = Account("ada", secrets, Reach(is_unlimited=True))
        return export.copy(account, f"s3://lab/{self.prefix}", reader, "mark", lambda: None)

    def read(self):
        return self.buckets.read(self.prefix)

    def around_last_request(self, handle):
        """`handle(send, headers)` stands in for each request that would make an object."""
        urlopen = Web.urlopen

        def intercept(web, method, url, **options):
            def send():
                return urlopen(web, method, url, **options)

            is_last = method == ("POST" if "uploadId=" in url else "PUT")
            return handle(send, options["headers"]) if is_last else send()

        self.monkeypatch.setattr(Web, "urlopen", intercept)


@pytest.fixture
def bench(buckets, tmp_path, monkeypatch):
    return Bench(buckets, tmp_path, monkeypatch)


def error_answer(status, code):
    body = io.BytesIO(f"<Error><Code>{code}</Code></Error>".encode())
    headers = {"Content-Type": "application/xml"}
    return urllib3.HTTPResponse(body, headers, status, preload_content=False)


@SIZES
def test_a_file_that_arrives_meanwhile_is_not_replaced(bench, size):
    def upload_first(send, headers):
        bench.buckets.put({f"{bench.prefix}model": b"theirs"})
        return send()

    (bench.folder / "model").write_bytes(b"m" * size)
    bench.around_last_request(upload_first)
    with pytest.raises(AlreadyExistsError, match=f"already holds {bench.prefix}model"):
        bench.export()
    assert bench.read() == {"model": b"theirs"}


def test_a_write_that_is_repeated_after_a_lost_answer_counts(bench):
    def send_twice(send, headers):
        send().close()
        return send()

    (bench.folder / "model").write_bytes(b"m")
    bench.around_last_request(send_twice)
    assert bench.export() == [] and bench.read() == {"model": b"m"}


@SIZES
def test_a_server_without_conditional_writes_gets_plain_ones(bench, size):
    def refuse_conditions(send, headers):
        return error_answer(501, "NotImplemented") if "If-None-Match" in headers else send()

    (bench.folder / "model").write_bytes(b"m" * size)
    bench.around_last_request(refuse_conditions)
    assert bench.export() == [] and bench.read() == {"model": b"m" * size}


def test_a_try_fails_if_a_file_is_deleted_meanwhile(bench):
    def delete_first(send, headers):
        bench.buckets.minio.remove_object("lab", f"{bench.prefix}a")
        return send()

    (bench.folder / "a").write_bytes(b"a")
    bench.export()
    (bench.folder / "b").write_bytes(b"b")
    bench.around_last_request(delete_first)
    with pytest.raises(GpuqError, match=f"{bench.prefix}a is missing"):
        bench.export()
    bench.export()
    assert bench.read() == {"a": b"a", "b": b"b"}


def test_an_error_in_an_answer_with_status_200_fails_the_try(bench):
    """Amazon answers so if it fails while it joins the parts."""
    (bench.folder / "model").write_bytes(b"m" * (PART + 1))
    bench.around_last_request(lambda send, headers: error_answer(200, "InternalError"))
    with pytest.raises(GpuqError, match=f"has not confirmed {bench.prefix}model"):
        bench.export()


def test_a_try_that_ends_within_a_file_leaves_no_thread(bench, monkeypatch):
    def first_part_only(reader, entries):
        yield b"m" * (PART + export.SMALL)
        raise UnavailableError("the store is away")

    (bench.folder / "model").write_bytes(b"m" * 2 * PART)
    monkeypatch.setattr(export, "pieces_of", first_part_only)
    before = set(threading.enumerate())
    with pytest.raises(UnavailableError):
        bench.export()
    assert set(threading.enumerate()) <= before and not bench.read()


def test_links_become_copies_of_the_files_that_the_job_would_open(bench):
    (bench.folder / "runs/9").mkdir(parents=True)
    files = {"runs/9/model": b"model", "runs/a b+c%20": b"notes"}
    for path, data in files.items():
        (bench.folder / path).write_bytes(data)
    links = {"latest": "runs/9", "best": "./latest/model", "notes": "latest/../a b+c%20"}
    links |= {"loop": "loop", "outside": "../runs/9/model", "absolute": "/runs/9/model"}
    for path, target in links.items():
        (bench.folder / path).symlink_to(target)
    assert sorted(bench.export()) == ["absolute", "latest", "loop", "outside"]
    assert bench.read() == files | {"best": b"model", "notes": b"notes"}
