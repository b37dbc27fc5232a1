"""Users' own servers, on loopback: a bucket, a web server that can misbehave, and a stand-in for the hub."""

import hashlib
import io
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import urllib3
from minio import Minio

from gpuq_cli.local import programs
from gpuq_host.supervision import Part
from tests.rig.rig import Processes, free_port, until

KEY, SECRET = "lab-access-key", "lab-secret-key-of-the-bucket"


class Buckets(Processes):
    """A MinIO that is not the cluster's store, with the bucket `lab`."""

    def __init__(self, folder):
        super().__init__(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        program = programs.find("minio", print)
        command = [program, "server", "--address", f"127.0.0.1:{self.port}", "--quiet"]
        variables = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        variables |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        places = ["--certs-dir", str(folder / "certs"), str(folder / "data")]
        self.start(Part("minio", [*command, *places], variables))
        self._pool = urllib3.PoolManager(maxsize=8, retries=False)
        self.minio = Minio(
            f"127.0.0.1:{self.port}",
            KEY,
            SECRET,
            secure=False,
            region="us-east-1",
            http_client=self._pool,
        )
        until(self._make_bucket)

    def _make_bucket(self):
        with suppress(Exception):
            self.minio.make_bucket("lab")
            return True

    def give_keys(self, client, address=None):
        client.set_secret("AWS_ENDPOINT_URL", f"http://{address or f'127.0.0.1:{self.port}'}")
        client.set_secret("AWS_ACCESS_KEY_ID", KEY)
        client.set_secret("AWS_SECRET_ACCESS_KEY", SECRET)

    def put(self, files):
        for key, data in files.items():
            self.minio.put_object("lab", key, io.BytesIO(data), len(data))

    def read(self, prefix):
        keys = (e.object_name for e in self.minio.list_objects("lab", prefix, recursive=True))
        return {k.removeprefix(prefix): self.minio.get_object("lab", k).read() for k in keys}

    def close(self):
        self._pool.clear()
        super().close()


class Site:
    """Serves `files`. Each GET takes the next of `faults`: a status, "cut" or "hold"."""

    def __init__(self):
        self.files, self.redirects, self.faults, self.requests = {}, {}, [], []
        self.has_ranges = self.has_marks = True
        self.sent = 0
        self.released = threading.Event()
        site = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                site.requests.append((self.path, dict(self.headers)))
                site.answer(self, unquote(urlsplit(self.path).path))

            do_HEAD = do_GET

            def reply(self, status, body=b"", **headers):
                self.send_response(status)
                for name, value in {"Content_Length": len(body), **headers}.items():
                    self.send_header(name.replace("_", "-"), str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def log_message(self, *arguments):
                """`requests` has them."""

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"

    def answer(self, request, path):
        if path in self.redirects:
            return request.reply(302, Location=self.redirects[path])
        if path not in self.files:
            return request.reply(404)
        fault = self.faults.pop(0) if self.faults and request.command == "GET" else None
        if isinstance(fault, int):
            return request.reply(fault, Retry_After=1)
        if fault == "hold":
            self.released.wait(120)
        data, status = self.files[path], 200
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"'} if self.has_marks else {}
        if self.has_ranges:
            headers["Accept_Ranges"] = "bytes"
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
                headers["Content_Range"] = f"bytes {wanted[1]}-{wanted[2]}/{len(data)}"
                data, status = data[int(wanted[1]) : int(wanted[2]) + 1], 206
        if fault == "cut":
            headers["Content_Length"], data = len(data), data[: len(data) // 2]
            request.close_connection = True
        self.sent += len(data) if request.command == "GET" else 0
        return request.reply(status, data, **headers)

    def close(self):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()


class Hub(Site):
    """Answers as the hub's documents say: it serves small files, and redirects to a CDN for large ones."""

    TOKEN, COMMIT, LARGE = "hf_the-users-token", "a1" * 20, 1000

    def __init__(self):
        super().__init__()
        self.cdn, self.repositories, self.gated = Site(), {}, set()

    def answer(self, request, path):
        if asked := re.fullmatch(r"/api/(?:models/|(?=datasets/))(.+)/revision/(.+)", path):
            return self._describe(request, *asked.groups())
        name, file = re.fullmatch(rf"/(.+)/resolve/{self.COMMIT}/(.+)", path).groups()
        if name in self.gated and request.headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return request.reply(401, X_Error_Code="GatedRepo")
        data = self.repositories[name][file]
        if len(data) >= self.LARGE:
            self.cdn.files[path] = data
            return request.reply(302, Location=f"{self.cdn.url}{path}?signature=1")
        self.files[path] = data
        return super().answer(request, path)

    def _describe(self, request, name, revision):
        if name not in self.repositories:
            return request.reply(401, X_Error_Code="RepoNotFound")
        if revision not in ("main", self.COMMIT):
            return request.reply(404, X_Error_Code="RevisionNotFound")
        files = []
        for path, data in self.repositories[name].items():
            blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
            files.append({"rfilename": path, "size": len(data), "blobId": blob})
            if len(data) >= self.LARGE:
                digest = hashlib.sha256(data).hexdigest()
                files[-1]["lfs"] = {"size": len(data), "sha256": digest, "pointerSize": 130}
        gated = "auto" if name in self.gated else False
        info = {"id": name, "sha": self.COMMIT, "private": False, "gated": gated, "siblings": files}
        return request.reply(200, json.dumps(info).encode(), Content_Type="application/json")

    def close(self):
        self.cdn.close()
        super().close()
