"""The front passes signed reads and writes of single objects, and nothing else reaches MinIO."""

import http.client
import secrets
import ssl
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest
from minio import Minio

from gpuq_sdk.snapshot.manifest import MAX_MANIFEST


class Front:
    def __init__(self, servers):
        self._address, self.servers = f"127.0.0.1:{servers.config.store_port}", servers
        self._signer = Minio(
            self._address,
            access_key="gpuq",
            secret_key=servers.cluster.secret("store"),
            region="us-east-1",
        )
        self.key = f"front@lab/v1/{secrets.token_hex(8)}"

    def signed(self, method, key=None):
        parts = urlsplit(self._signer.get_presigned_url(method, "gpuq", key or self.key))
        return f"{parts.path}?{parts.query}"

    def ask(self, method, target, body=None, headers=None):
        """Returns the status, whether MinIO itself has answered, and the body."""
        context = ssl.create_default_context(cafile=self.servers.cluster.ca)
        with closing(http.client.HTTPSConnection(self._address, timeout=20, context=context)) as to:
            to.request(method, target, body, headers or {})
            answer = to.getresponse()
            return answer.status, bool(answer.getheader("X-Amz-Request-Id")), answer.read()


@pytest.fixture
def front(cluster):
    made = Front(cluster.servers)
    assert made.ask("PUT", made.signed("PUT"), b"content")[0] == 200
    return made


def test_signed_reads_pass_and_minio_listens_only_on_loopback(front):
    assert front.ask("GET", front.signed("GET")) == (200, True, b"content")
    assert front.ask("GET", front.signed("GET"), headers={"Range": "bytes=3-"})[2] == b"tent"
    assert front.ask("HEAD", front.signed("HEAD")) == (200, True, b"")
    assert front.ask("PUT", front.signed("GET"), b"forged")[:2] == (403, True)
    sockets = psutil.Process(front.servers.pid("store")).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} - {"::1"} == {"127.0.0.1"}


def test_no_other_request_reaches_minio(front):
    path, _, query = front.signed("PUT").partition("?")
    requests = [
        *(("GET", each) for each in ("/", "/minio/health/live", "/gpuq?list-type=2", path)),
        *(("GET", f"{each}?{query}") for each in ("/gpuq", "/gpuq/", "/minio/admin/v3/info")),
        *(
            ("GET", f"/gpuq/front/v1/{each}?{query}")
            for each in ("../../x", "%2e%2e/x", "/x", "x/")
        ),
        *(("PUT", f"{path}?{each}") for each in (f"{query}&tagging", f"uploads&{query}", "")),
        *((method, front.signed(method)) for method in ("DELETE", "POST")),
    ]
    for method, target in requests:
        status, is_minios, _ = front.ask(method, target)
        assert status in (400, 403) and not is_minios, (method, target)
    assert front.ask("PUT", f"{path}?{query}", iter([b"in chunks"]))[:2] == (411, False)


def test_headers_that_change_a_requests_meaning_are_dropped(front):
    copy = f"{front.key}-copy"
    headers = {
        "X-Amz-Copy-Source": f"/gpuq/{front.key}",
        "X-Amz-Content-Sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "X-Amz-Meta-Snowball-Auto-Extract": "true",
        "Authorization": "AWS4-HMAC-SHA256 Credential=gpuq/dummy",
    }
    assert front.ask("PUT", front.signed("PUT", copy), b"own", headers)[0] == 200
    assert front.ask("GET", front.signed("GET", copy))[2] == b"own"


def test_oversized_headers_and_bodies_are_refused_before_they_are_read(front):
    announced = {"Content-Length": str(MAX_MANIFEST + 1)}
    assert front.ask("PUT", front.signed("PUT"), headers=announced)[:2] == (413, False)
    assert front.ask("GET", front.signed("GET"), headers={"X": "x" * 9000})[:2] == (400, False)
    assert front.ask("GET", "/" + "x" * 9000)[:2] == (414, False)
