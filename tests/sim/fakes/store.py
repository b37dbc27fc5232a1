"""An object store, behind the MinIO client's methods and behind signed URLs.

A request that has timed out is still carried out when it arrives.
"""

import io
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import urllib3
from minio.error import S3Error

from tests.sim.fakes import threads
from tests.sim.fakes.kernel import Process, current, loop
from tests.sim.fakes.network import Wire

URL = "http://store:9000"
MINIO_TIMEOUT = 15
_REFUSALS = {
    "full": (("PUT",), 507, "XMinioStorageFull"),
    "read-only": (("PUT", "DELETE"), 403, "AccessDenied"),
    "keys refused": (("PUT", "DELETE", "GET", "LIST"), 403, "InvalidAccessKeyId"),
}


_counters = {}


def counters(machine):
    """What a machine has sent to the store and got from it, as psutil would say."""
    return _counters.setdefault(machine, SimpleNamespace(bytes_sent=0, bytes_recv=0))


class _Bucket:
    def __init__(self):
        self.objects, self.process = {}, None
        self.trouble = None
        """One of the keys of _REFUSALS, if any."""

    def start(self):
        self.process = Process("store")
        return self.process

    def ask(self, method, key, body, timeout):
        """Returns the status and the content, which is the error's code unless the status is 200."""
        moved = counters(current().machine)
        moved.bytes_sent += len(body) if method == "PUT" else 0
        process, answer = self.process, loop.create_future()
        back = Wire(process, current())

        def reply(result):
            process.on_exit.remove(break_off)
            back.send(answer.set_result, result)

        def break_off():
            back.send(answer.set_result, None)

        if process.status is None:
            process.on_exit.append(break_off)
            Wire(current(), process).send(lambda: reply(self._serve(method, key, body)))
        else:
            break_off()
        if not threads.wait_for(answer, timeout):
            raise TimeoutError("timed out")
        if answer.result() is None:
            raise ConnectionRefusedError("Connection refused")
        moved.bytes_recv += len(answer.result()[1]) if method == "GET" else 0
        return answer.result()

    def _serve(self, method, key, body):
        refused, status, code = _REFUSALS.get(self.trouble, ((), 0, ""))
        if method in refused:
            return status, code
        if method == "LIST":
            return 200, sorted((k, len(v)) for k, v in self.objects.items() if k.startswith(key))
        if method == "GET":
            return (200, self.objects[key]) if key in self.objects else (404, "NoSuchKey")
        if method == "PUT":
            self.objects[key] = body
        else:
            for each in body:
                self.objects.pop(each, None)
        return 200, b""


bucket = _Bucket()


def _response(status, content):
    body = content if status == 200 else f"<Error><Code>{content}</Code></Error>".encode()
    return urllib3.HTTPResponse(io.BytesIO(body), status=status, preload_content=False)


class Minio:
    def __init__(self, **settings):
        pass

    def _ask(self, method, key, body=None):
        status, content = bucket.ask(method, key, body, MINIO_TIMEOUT)
        if status != 200:
            unknown = dict.fromkeys(["resource", "request_id", "host_id", "response"])
            raise S3Error(code=content, message="refused", **unknown)
        return content

    def get_presigned_url(self, method, name, key, life):
        return f"{URL}/{key}?method={method}&until={loop.now + life.total_seconds():.0f}"

    def bucket_exists(self, name):
        return True

    def get_bucket_versioning(self, name):
        return SimpleNamespace(status=None)

    def get_object(self, name, key):
        return _response(200, self._ask("GET", key))

    def put_object(self, name, key, data, length, part_size):
        self._ask("PUT", key, data.read())

    def list_objects(self, name, prefix, recursive):
        return [SimpleNamespace(object_name=k, size=size) for k, size in self._ask("LIST", prefix)]

    def remove_objects(self, name, doomed):
        self._ask("DELETE", "", [each.name for each in doomed])
        return []


class ConnectionPool:
    """What Http sends its requests to."""

    def __init__(self, timeout):
        self._timeout = timeout

    def urlopen(self, method, url, body, **options):
        parts = urlsplit(url)
        signed = dict(parse_qsl(parts.query))
        if signed["method"] != method:
            return _response(403, "SignatureDoesNotMatch")
        if loop.now > float(signed["until"]):
            return _response(403, "AccessDenied")
        return _response(*bucket.ask(method, parts.path[1:], b"".join(body or ()), self._timeout))
