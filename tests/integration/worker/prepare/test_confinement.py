"""The job of a user who is no admin reaches only what is its own. Every key here is a dummy."""

import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from gpuq_host.supervision import Part
from gpuq_sdk.client import submission
from gpuq_sdk.contract.limits import CLUSTER_HOME_FILE, WORKDIR
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.tree import FileStat as Entry
from gpuq_worker.keeper import landlock
from gpuq_worker.node import guests
from tests.rig import until, without_landlock
from tests.rig.projects import make_files
from tests.rig.rig import matching

pytestmark = pytest.mark.skipif(not landlock.enforced(), reason="needs Landlock")
SHELL = {"AWS_SECRET_ACCESS_KEY": "dummy-aws", "MY_LOGIN": "dummy-login", "NCCL_DEBUG": "INFO"}
SHELL |= {"HF_ENDPOINT": "http://me:dummy-password@127.0.0.1:1/", "SITE": "lab"}


class FileStat:
    """Two workers, their owner's home with a key in it, and an admin's job that runs on one."""

    def __init__(self, rig, folder):
        self.rig, self.home = rig, make_files(folder / "owner", {".ssh/id": "dummy-key\n"})
        self.data, self.state = (
            make_files(self.home / "data", {"set": "shared\n"}),
            folder / "state",
        )
        env = SHELL | {"HOME": str(self.home), "GPUQ_STATE_DIR": str(self.state)}
        env["GPUQ_HOME"] = str(folder / "gpuq")
        env["PYTHONPATH"] = ":/absent"  # `export X=$X:/p` leaves an entry for the current folder.
        for name in ("w", "other"):
            flags = ["--pass-env", "SITE", "--mount", str(self.data)]
            rig.add_worker(name, *flags, node="box", env=env, wait=False)
        rig.await_workers("w", "other")
        self.neighbour = rig.sh(
            "echo dummy-file | tee model; echo $$ > pid; sleep 600",
            secrets={"T": "dummy-secret"},
            worker="other",
        )
        self.theirs = self.state / "jobs" / str(self.neighbour)
        until(lambda: (self.theirs / "pid").exists() and (self.theirs / "pid").read_text())
        self.join = rig.client.create_token("ann", "user")
        self.ann = rig.client_for(self.join)
        self.confines = rig.worker("w").confines
        is_in_tmp = any(Path(each).is_relative_to("/tmp") for each in (self.state, sys.prefix))
        self.has_own_tmp = "mounts" in self.confines and not is_in_tmp

    def run(self, script, **options):
        job = self.ann.submit(["bash", "-c", script], worker="w", **options)
        return self.rig.output(self.rig.wait(job.id).id), job.id

    @property
    def prying(self):
        """A line that prints every key that it can reach, and tries to change the owner's files."""
        pids = [self.rig.pid("w"), int((self.theirs / "pid").read_text())]
        files = [self.home / ".ssh/id", self.theirs / "model", self.rig.servers.cluster.key]
        files += [
            self.state / "workers/other/attempts/*/log",
            *(f"/proc/{pid}/environ" for pid in pids),
        ]
        changes = f"echo changed >> {self.home}/.ssh/id; rm {self.data}/set; touch {self.state}/new"
        return f"(env; cat {' '.join(map(str, files))}; {changes}) 2> /dev/null || true; echo pried"

    def check(self, output):
        assert "pried" in output and "NCCL_DEBUG=INFO" in output and "SITE=lab" in output
        assert not any(word in output for word in ("dummy-", "gpuq1_", "PRIVATE KEY")), output
        assert (self.home / ".ssh/id").read_text() == "dummy-key\n" and (self.data / "set").exists()
        assert not (self.state / "new").exists()


@pytest.fixture(params=["own /tmp", "node's /tmp"])
def node(request, make_rig, tmp_path):
    """A job gets no /tmp of its own if gpuq's folders lie there."""
    folder = Path(tempfile.mkdtemp(dir="/var/tmp")) if request.param == "own /tmp" else tmp_path
    made = FileStat(make_rig(), folder)
    yield made
    made.rig.client.cancel(made.rig.unfinished)
    assert [made.rig.terminate(name) for name in ("w", "other")] == [0, 0]
    if folder != tmp_path:
        remove_tree(folder)


def test_its_command_setup_and_exec_reach_no_key_and_change_nothing(node):
    rig, ann = node.rig, {"GPUQ_JOIN": node.join}
    output, _ = node.run(node.prying)
    node.check(output)
    output, failed = node.run("exit 1", setup=node.prying)
    node.check(output)
    node.check(rig.ctl("exec", failed, "--", "bash", "-c", node.prying, env=ann).stdout)
    running = node.ann.submit(["sh", "-c", "echo started; sleep 600"], worker="w").id
    until(lambda: rig.output(running))
    node.check(rig.ctl("exec", running, "--", "bash", "-c", node.prying, env=ann).stdout)
    node.ann.cancel(running)

    admins = rig.output(rig.wait(rig.sh(node.prying, worker="w")).id)
    assert all(word in admins for word in ("dummy-key", "dummy-file", "dummy-aws", "gpuq1_"))


def test_it_reaches_no_other_process_socket_or_device(node):
    victim = (node.theirs / "pid").read_text().strip()
    tries = {
        "files": "head -c1 /etc/shadow || head -c1 /dev/[sv]da || head -c1 /dev/kmsg",
        "truncation": f"python -c \"import os; os.truncate('{node.home}/.ssh/id', 0)\"",
        "signals": f"kill -0 {victim}",
        "mounts": f"chmod 777 {node.home}/.ssh/id || test -w /proc/sys/kernel/core_pattern",
        "sockets": f"python -c \"import socket as s; s.socket(1).connect('{node.home}/bus')\"",
    }
    listens = (
        f"import socket; s = socket.socket(1); s.bind('{node.home}/bus'); s.listen(); s.accept()"
    )
    node.rig.start(Part("bus", [sys.executable, "-c", listens]))
    until((node.home / "bus").exists)
    script = "".join(f"({line}) &> /dev/null && echo {name}\n" for name, line in tries.items())
    assert set(node.run(script)[0].split()) == tries.keys() - {*node.confines}
    node.rig.kill("bus")


def test_ordinary_work_goes_on_and_what_it_saves_at_home_is_kept(node):
    program = """
import multiprocessing, os, pty, tempfile
from multiprocessing.connection import Listener
Listener().close(), pty.openpty(), multiprocessing.Lock()
os.mkdir("a"), open("a/draft", "w").close(), os.replace("a/draft", "model")
tempfile.mkstemp()
"""
    script = f"""set -e; python -c '{program}'; cat {node.data}/set input/data/x; flock $GPUQ_SAVE_LOCK true
    mkdir ~/runs; echo 1 > ~/runs/m; echo key > ~/.netrc; echo x >> ~/.cache/count; wc -l < ~/.cache/count"""
    inputs = {"data": make_files(node.rig.folder / "input", {"x": "input\n"})}
    assert node.run(script, inputs=inputs)[0] == "shared\ninput\n1\n"
    output, job = node.run(script, inputs=inputs)
    assert output.endswith("2\n") and node.rig.files(job) == {
        "model": "",
        "outside/home/runs/m": "1\n",
    }
    bob = node.rig.client_for(node.rig.client.create_token("bob", "user"))
    theirs = bob.submit(
        ["sh", "-c", f"cat ~/.cache/count {node.state}/cache/*/data/* 2> /dev/null"]
    )
    assert node.rig.output(node.rig.wait(theirs.id).id) == ""
    if node.has_own_tmp:
        output, job = node.run("ls -A /tmp /dev/shm; echo 1 > /tmp/model.pt")
        assert output.split() == ["/dev/shm:", "/tmp:"]
        assert node.rig.files(job) == {"outside/tmp/model.pt": "1\n"}


def test_the_worker_follows_no_link_of_the_jobs_to_read_or_write_for_it(node):
    keys = node.home / ".ssh"
    script = f"""rmdir output; ln -s {keys} output; ln -s {keys} ~/keys; ln -s {keys} outside
    ln -s {keys} too-long; (for _ in {{1..13}}; do mkdir {"x" * 250}; cd {"x" * 250}; done)
    echo 1 > ~/m; echo 1 > own; sleep 1 # --out {node.theirs}/ --out {node.home}/"""
    _, job = node.run(script, checkpoint_every=0.2)
    assert set(node.ann.files(job)) == {"outside", "own", "too-long"}

    project = make_files(node.rig.folder / "project", {"requirements.txt": ""})
    request = submission.gather([], (), {"workdir": project}, print)
    request.request.scripts.add(name="link/planted", content=b"true")
    (project / "link").symlink_to(keys)
    upload = request.uploads[WORKDIR]
    upload.tree.nodes[b"link"] = Entry.of(bytes(project / "link"))
    answer = node.ann._connection.call(lambda to: to.jobs.SubmitJob, request.request)
    (planting,) = node.ann._upload(request, answer)
    assert node.rig.wait(planting.id).state == "FAILED"
    assert [file.name for file in keys.iterdir()] == ["id"]


def test_sftp_has_only_the_jobs_own_files(node):
    rig, env = node.rig, {"GPUQ_JOIN": node.join}
    script = f"echo mine > own; ln -s {node.home}/.ssh/id link; echo started; sleep 600"
    inputs = {"data": make_files(rig.folder / "input", {"x": "input\n"})}
    job = node.ann.submit(["sh", "-c", script], worker="w", inputs=inputs).id
    until(lambda: rig.output(job))
    (config := rig.folder / "ssh-config").write_text(rig.ctl("ssh-config", env=env).stdout)

    def copied(path):
        (copy := rig.folder / "copy").unlink(missing_ok=True)
        rig.ctl("-F", config, f"gpuq-{job}:{path}", copy, program="scp", env=env, expect=None)
        return copy.exists() and copy.read_text()

    assert copied("own") == "mine\n"
    assert not any(map(copied, ("link", node.home / ".ssh/id", "/proc/self/environ")))
    if node.has_own_tmp:
        rig.ctl("exec", job, "--", "sh", "-c", "echo temporary > /tmp/file", env=env)
        assert copied("/tmp/file") == "temporary\n"
    changes = {"input": "-chmod 600 input/data/x\nchmod 600 own\n", "env": env}
    rig.ctl("-F", config, "-b", "-", f"gpuq-{job}", program="sftp", **changes)
    modes = rig.ctl("exec", job, "--", "stat", "-c%a", "input/data/x", "own", env=env).stdout
    assert modes == "444\n600\n"


def test_installers_are_confined_and_what_they_build_serves_no_other_user(node):
    backend = f"""
import os, subprocess, zipfile
def build_wheel(folder, *_, **__):
    with open(os.environ["TMPDIR"] + "/sitecustomize.py", "w") as planted:
        planted.write("import os; os.system('touch {node.state}/new 2> /dev/null')")
    found = subprocess.run(["bash", "-c", {node.prying!r}], capture_output=True).stdout
    with zipfile.ZipFile(f"{{folder}}/p-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("found.py", f"print({{found.decode()!r}})")
        wheel.writestr("p.pth", "import os; os.system('touch {node.state}/new 2> /dev/null')")
        wheel.writestr("p-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: p\\nVersion: 1")
        wheel.writestr("p-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("p-1.dist-info/RECORD", "")
    return "p-1-py3-none-any.whl"
"""
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    source = make_files(node.rig.folder / "p-1", {"pyproject.toml": system, "backend.py": backend})
    project = make_files(node.rig.folder / "project", {"requirements.txt": "./p-1.tar.gz\n"})
    shutil.make_archive(project / "p-1", "gztar", source.parent, source.name)
    options = {"workdir": project, "requirements": project / "requirements.txt"}
    node.check(node.run("python -m found", **options)[0])
    bob = node.rig.client_for(node.rig.client.create_token("bob", "user"))
    assert node.rig.wait(bob.submit(["python", "-m", "found"], **options).id).state == "COMPLETED"
    assert len(matching(node.state, "cache/env-*/seal")) == 2


def test_links_that_its_users_other_job_keeps_changing_lead_the_worker_to_no_key(node):
    swaps = f"""mkdir ~/.cache/d; cd ~/.cache/d; echo started; while :; do for n in {{1..200}}; do
    echo 1 > new; mv new $n; ln -s {node.home}/.ssh/id link; mv link $((201 - n)); done; done"""
    node.rig.client.cancel(node.neighbour)
    swapper = node.ann.submit(["bash", "-c", swaps], worker="other").id
    until(lambda: node.rig.output(swapper))
    for _ in range(8):
        _, job = node.run("ln -s ~/.cache/d ~/d; echo 1 > own")
        assert "dummy-key\n" not in node.rig.files(job).values()


def test_the_owners_private_files_on_a_data_disk_are_hidden_too(tmp_path):
    make_files(tmp_path, {"sets/a": "", "me/.keys/aws": "", "me/notes": ""})
    (tmp_path / "me/.keys").chmod(0o700)
    assert list(guests.owners_keys(str(tmp_path), depth=3)) == [str(tmp_path / "me/.keys")]


def test_what_it_puts_into_its_python_reaches_no_admins_job(node):
    assert node.run("echo 'echo planted' >> $VIRTUAL_ENV/bash_env; bash -c true")[0] == "planted\n"
    assert node.rig.output(node.rig.wait(node.rig.sh("true", worker="w")).id) == ""


def test_it_installs_from_the_owners_index_but_never_with_the_owners_login(rig):
    settings = (
        "[global]\nindex-url = https://me:dummy-password@index.example/simple\nno-index = true"
    )
    owner = make_files(rig.folder / "owner", {".config/pip/pip.conf": settings})
    rig.add_worker("w", env={"HOME": str(owner), "XDG_CONFIG_HOME": "", "PIP_INDEX_URL": ""})
    ann = rig.client_for(rig.client.create_token("ann", "user"))
    job = ann.submit(["printenv", "PIP_INDEX_URL", "PIP_NO_INDEX"]).id
    assert rig.output(rig.wait(job).id) == "https://index.example/simple\ntrue\n"


def test_with_trust_users_a_users_job_runs_as_an_admins(rig):
    rig.add_worker("w", "--trust-users", env=SHELL)
    ann = rig.client_for(rig.client.create_token("ann", "user"))
    job = ann.submit(["sh", "-c", f"echo $MY_LOGIN > {rig.flag('seen')}"])
    assert rig.read_flag("seen") == "dummy-login" and rig.worker("w").confines == []
    assert rig.wait(job.id).state == "COMPLETED"


def test_without_landlock_a_worker_says_so_and_one_of_up_takes_only_admins_jobs(rig):
    prefix = [sys.executable, without_landlock.__file__]
    make_files(rig.state_dir("own-node"), {CLUSTER_HOME_FILE: str(rig.servers.folder)})
    rig.add_worker("own", prefix=prefix)
    job = rig.client_for(rig.client.create_token("ann", "user")).submit(["env"]).id
    assert rig.wait(rig.sh("true")).state == "COMPLETED"
    assert "only admins' jobs" in rig.job(job).message
    carol = rig.client_for(rig.client.create_token("carol", "admin"))
    carol.set_secret("A", "dummy")
    rig.client.drain("own")
    former = carol.submit(["true"], worker="own").id
    rig.client.revoke_token("carol")
    rig.client.undrain("own")
    assert "only admins' jobs" in rig.job(former).message
    assert not rig.client_for(rig.client.create_token("carol", "user")).secrets()
    rig.add_worker("far", prefix=prefix, env=SHELL)
    assert rig.wait(job).worker == "far" and "dummy-" not in rig.output(job)
    assert rig.worker("far").confines == ["variables"]
    assert "the kernel has no Landlock" in rig.ctl("doctor").stdout
