"""gpuqctl exec and forward, and who may use them."""

import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import ExitStack, closing

import pytest

from gpuq_sdk.errors import NotFoundError
from gpuq_sdk.v1.worker_service_pb2 import AnswerTunnelRequest
from tests.rig import is_alive, until
from tests.rig.projects import make_files
from tests.rig.rig import BIN, free_port
from tests.rig.terminal import Terminal

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def running(rig, script="sleep 600", **options):
    flag = rig.flag(os.urandom(4).hex())
    job = rig.client.submit(["bash", "-c", f"touch {flag}; {script}"], **options).id
    until(flag.exists)
    return job


def start_ctl(rig, *arguments, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [BIN / "gpuqctl", *map(str, arguments)]
    return subprocess.Popen(command, env=rig.env | variables, text=True, **pipes)


def test_a_command_runs_in_the_jobs_folder_and_environment_with_its_own_streams(cluster):
    job = running(cluster, "echo mine > note; sleep 600", env={"A": "1"}, secrets={"B": "hidden"})
    script = 'cat note; echo "$A $B $GPUQ_JOB_ID $0"; tr a-z A-Z; echo bad >&2; exit 5'
    done = cluster.ctl("exec", job, "--", "sh", "-c", script, "a $b", input="typed", expect=5)
    assert (done.stdout, done.stderr) == (f"mine\n1 hidden {job} a $b\nTYPED", "bad\n")
    data = os.urandom(5_000_000)
    assert cluster.ctl("exec", job, "cat", input=data, text=False).stdout == data
    assert "not found" in cluster.ctl("exec", job, "--", "no-such", input="", expect=127).stderr
    assert cluster.job(job).attempts[0].entered_by == {"admin": 3}
    assert "entered by  admin (3 times)" in cluster.ctl("status", job).stdout
    assert cluster.output(job) == ""


def test_a_shell_has_a_terminal_with_its_size_and_ctrl_c(cluster):
    job = running(cluster)
    with closing(Terminal([BIN / "gpuqctl", "exec", job], cluster.env)) as terminal:
        terminal.check_shell()
    assert cluster.job(job).state == "RUNNING"


def test_a_shell_has_the_jobs_python_whatever_the_nodes_bashrc_puts_first(cluster, tmp_path):
    make_files(tmp_path, {".bashrc": f"PATH={tmp_path}:$PATH; READ=yes", "python": "#!/bin/sh\n"})
    (tmp_path / "python").chmod(0o755)
    job = running(cluster, "echo $$ > pid; sleep 600", env={"HOME": str(tmp_path)})
    with closing(Terminal([BIN / "gpuqctl", "exec", "-it", job], cluster.env)) as terminal:
        terminal.type("python -c \"print(6 * 7, '$READ', $(cat pid) - $GPUQ_JOB_PID)\"\n")
        terminal.expect("42 yes 0")


def test_a_flood_of_forwarded_connections_does_not_end_the_worker(rig):
    rig.add_worker("w", prefix=["prlimit", "--nofile=256"])
    job = running(rig)
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1000))
        forward = stack.enter_context(
            start_ctl(rig, "forward", job, f"0:{server.getsockname()[1]}")
        )
        stack.callback(forward.kill)
        port = int(forward.stdout.readline().split()[0].rpartition(":")[2])
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert "takes no more connections" in forward.stderr.readline()
    until(lambda: rig.ctl("exec", job, "true", input="", expect=None).returncode == 0)
    assert rig.outcomes(job) == [None]


def test_visits_end_with_the_attempt_and_do_not_take_the_jobs_stop_signal(cluster):
    job = running(cluster, "trap 'sleep 0.5; echo saved; exit' TERM; sleep 600 & wait", grace=60)
    deaf = "trap '' TERM HUP; setsid sleep 600 > /dev/null 2>&1 & echo $$ $!; sleep 600"
    with start_ctl(cluster, "exec", job, "--", "bash", "-c", deaf) as visit:
        pids = [int(word) for word in visit.stdout.readline().split()]
        cluster.client.cancel(job)
        assert cluster.client.wait(job, timeout=30).attempts[0].signal is None
        assert visit.wait(30) in (125, 128 + signal.SIGKILL)
        assert "has ended" in visit.stderr.read()
    assert not any(map(is_alive, pids))
    assert cluster.output(job).endswith("saved\n")


def test_a_command_is_hung_up_when_its_user_leaves_and_a_daemon_stays(cluster):
    job = running(cluster)
    script = "(setsid sleep 600 > /dev/null 2>&1 & echo $!); echo $$; sleep 600"
    with start_ctl(cluster, "exec", job, "--", "bash", "-c", script) as visit:
        daemon, shell = (int(visit.stdout.readline()) for _ in range(2))
        visit.kill()
    until(lambda: not is_alive(shell))
    assert is_alive(daemon)


def test_only_the_jobs_user_or_an_admin_gets_in_until_the_token_is_revoked(rig):
    rig.add_worker("w")
    ann, bob = (rig.client.create_token(name, "user") for name in ("ann", "bob"))
    job = rig.client_for(ann).submit(["sh", "-c", "echo started; sleep 600"]).id
    until(lambda: rig.output(job))
    for words in (
        ["exec", job, "--", "true"],
        ["forward", job, "0:80"],
        ["ssh-proxy", f"gpuq-{job}"],
    ):
        refused = rig.ctl(*words, env={"GPUQ_JOIN": bob}, expect=None, input="")
        assert refused.returncode and "only they or an admin" in refused.stderr
    rig.ctl("exec", job, "--", "true", input="")
    with start_ctl(
        rig, "exec", job, "--", "sh", "-c", "echo $$; sleep 600", GPUQ_JOIN=ann
    ) as visit:
        pid = int(visit.stdout.readline())
        rig.client.revoke_token("ann")
        assert visit.wait(30) == 125 and "revoked" in visit.stderr.read()
    until(lambda: not is_alive(pid))
    assert rig.job(job).attempts[0].entered_by == {"admin": 1, "ann": 1}

    other = rig.client_for(rig.client.create_token("other", "worker"))._connection
    with pytest.raises(NotFoundError):
        list(other.once(lambda to: to.workers.AnswerTunnel, iter([AnswerTunnelRequest(id="0")])))


def test_a_fenced_off_attempt_is_closed_and_forward_follows_the_job(make_rig):
    rig = make_rig(worker_ttl=3)
    rig.add_worker("old")
    port = free_port()
    serve = f"echo $GPUQ_WORKER > index.html; exec python -m http.server -b 127.0.0.1 {port}"
    job = running(rig, serve)
    rig.add_worker("new")

    def page():
        try:
            with DIRECT.open(address, timeout=10) as answer:
                return answer.read().decode().strip()
        except OSError:
            return None

    with (
        start_ctl(rig, "forward", job, f"0:{port}") as forward,
        start_ctl(rig, "exec", job, "--", "sh", "-c", "echo in; sleep 600") as visit,
    ):
        try:
            address = forward.stdout.readline().split()[0]
            assert address.startswith("http://127.0.0.1:")
            until(lambda: page() == "old")
            assert visit.stdout.readline() == "in\n"
            rig.freeze("old")
            for process in rig.keeper("old").children(recursive=True):
                process.kill()  # On a machine of its own, the old copy would not hold the new one's port.
            assert visit.wait(30) == 125 and "attempt 1 of job" in visit.stderr.read()
            until(lambda: page() == "new")
            rig.thaw("old")
            assert rig.ctl("exec", job, "printenv", "GPUQ_WORKER", input="").stdout == "new\n"
            rig.client.cancel(job)
            assert forward.wait(30) == 0
        finally:
            forward.kill()
            visit.kill()


@pytest.mark.parametrize("flag", ["--no-exec", "--require-approval"])
def test_a_nodes_owner_can_refuse_it_all(rig, flag):
    rig.add_worker("w", flag)
    job = rig.sh(f"touch {rig.flag('up')}; {rig.gate()}; exit 1")
    if flag == "--require-approval":
        until(lambda: rig.client.reviews())
        rig.client.approve(job)
    until(rig.flag("up").exists)
    assert "lets nobody inside" in rig.ctl("exec", job, "--", "true", expect=125).stderr
    rig.flag("go").touch()
    assert rig.wait(job).kept_until is None


def test_what_cannot_be_entered_gets_one_line_with_the_remedy(cluster):
    queued, completed, job = cluster.sh("true", gpus=64), cluster.sh("true"), running(cluster)
    cluster.wait(completed)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            ("exec", queued): "try again once it has started",
            ("exec", completed): f"`gpuqctl fetch {completed}` brings what it saved",
            ("exec", 10**9): "there is no job",
            ("forward", queued, "0:80"): "try again once it has started",
            ("forward", job, taken.getsockname()[1]): "give another as LOCAL:",
            ("forward", job, "0.0.0.0:80:80"): "is not a port",
            ("forward", job, "70000"): "is not a port",
            ("ssh-proxy", "gpuq-1x"): "names no job",
        }
        for words, remedy in cases.items():
            done = cluster.ctl(*words, expect=None, input="")
            assert done.returncode and remedy in done.stderr and done.stderr.count("\n") == 1, words
