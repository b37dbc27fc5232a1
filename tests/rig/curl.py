"""The HTTP routes, through the real curl."""

import json
import subprocess
from dataclasses import dataclass


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]["message"]


def curl(url, *arguments, token=None, **options):
    command = [
        "curl",
        "-sSg",
        "--noproxy",
        "*",
        "-m",
        "90",
        "-w",
        "%{stderr}%{http_code} %{header_json}",
    ]
    command += ["-H", f"Authorization: Bearer {token}"] if token else []
    done = subprocess.run([*command, *map(str, arguments), url], capture_output=True, **options)
    assert done.returncode == 0, done.stderr
    status, _, headers = done.stderr.partition(b" ")
    return Answer(
        int(status), {k: ", ".join(v) for k, v in json.loads(headers).items()}, done.stdout
    )
