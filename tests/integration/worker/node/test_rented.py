import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.rig import until
from tests.rig.gpus import A10


class Metadata(BaseHTTPRequestHandler):
    """As EC2's service answers: it wants a session token, and has status 404 until there is a notice."""

    def do_PUT(self):
        self.reply(200, b"session")

    def do_GET(self):
        if self.headers["X-aws-ec2-metadata-token"] != "session":
            self.reply(401, b"")
        else:
            self.server.polls += 1
            self.reply(200 if self.server.has_notice else 404, b'{"action": "terminate"}')

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def metadata():
    with HTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.polls, server.has_notice = 0, False
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_spot_notice_is_answered_as_sigterm_is(rig, metadata):
    rig.add_worker("w", "--spot-notice", f"http://127.0.0.1:{metadata.server_port}/notice")
    job = rig.sh("trap 'echo saved > output/last; exit' TERM; echo up; sleep 600 & wait")
    until(lambda: metadata.polls >= 2 and rig.output(job))
    assert rig.job(job).state == "RUNNING"
    metadata.has_notice = True
    assert rig.exit_code("w") == 0
    assert rig.outcomes(job) == ["INTERRUPTED"] and (rig.fetch(job) / "last").exists()


def test_a_node_that_is_cut_off_releases_itself_but_not_while_it_holds_a_job(rig):
    flags = ["--exit-when-unreachable", "3s", "--on-exit", f"touch {rig.flag('released')}"]
    rig.add_node("rented", A10, flags=flags)
    job = rig.sh(f"echo up; {rig.gate()}")
    until(lambda: rig.output(job))
    rig.kill("coordinator")
    time.sleep(6)
    assert not rig.flag("released").exists()
    rig.start("coordinator")
    rig.flag("go").touch()
    assert rig.wait(job).attempt == 1
    until(
        lambda: json.loads((rig.state_dir("rented") / "workers/rented-gpu0/status").read_text())[
            "idle_since"
        ]
    )
    rig.kill("coordinator")
    assert rig.exit_code("rented") == 0 and rig.flag("released").exists()


def test_node_rm_stops_workers_that_a_second_supervisor_has_adopted(rig):
    rig.add_node("box", A10, flags=["--on-exit", f"touch {rig.flag('released')}"])
    record = rig.state_dir("box") / "process"
    rig.kill("box")
    rig.start("box")
    until(lambda: json.loads(record.read_text())["pid"] == rig.pid("box"))
    rig.ctl("node", "rm", "box")
    assert rig.exit_code("box") == 0 and rig.flag("released").exists()
    assert not rig.client.workers()
