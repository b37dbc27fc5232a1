"""Machines that differ from an ordinary Linux host: behind a proxy, without Unix, or in a sandbox."""

from gpuq_sdk import join as joins
from tests.rig import until
from tests.rig.projects import make_files
from tests.rig.proxy import Proxy

# What Windows lacks, as Python's manual lists it. Only gpuq is kept from the modules, since the
# standard library and click choose theirs by the platform's name.
WITHOUT_UNIX = """
import asyncio  # It reads os.sysconf wherever sockets have sendmsg, which on Windows they lack.
import builtins, os, signal, time
for module, names in {
    os: "pread pwrite uname getuid geteuid fchmod statvfs killpg sysconf sendfile posix_fallocate "
    "O_NOFOLLOW O_NONBLOCK O_NOATIME O_CLOEXEC O_DIRECTORY SEEK_DATA SEEK_HOLE",
    signal: "SIGKILL SIGSTOP SIGCONT SIGUSR1 SIGUSR2 SIGHUP SIGQUIT SIGPIPE",
    time: "clock_gettime CLOCK_BOOTTIME",
}.items():
    for name in names.split():
        delattr(module, name)
os.supports_dir_fd.clear()

def only_paths(call):
    def checked(path, *arguments, **options):
        assert not isinstance(path, int), "this takes no descriptor"
        return call(path, *arguments, **options)
    return checked
os.chmod, os.utime = only_paths(os.chmod), only_paths(os.utime)

def guarded(name, globals=None, *rest, real=builtins.__import__, **options):
    is_ours = (globals or {}).get("__name__", "").startswith("gpuq_")
    assert not (is_ours and name in ("fcntl", "pwd", "grp", "resource", "termios")), name
    return real(name, globals, *rest, **options)
builtins.__import__ = guarded
"""
# gVisor shows no caught signals in /proc, and gives every descriptor's link the same mode.
BLIND_PROC = """
import os, sys
if "gpuq_worker.keeper" in sys.orig_argv:
    from gpuq_worker.keeper import tree
    look_up, lstat = tree.look_up, os.lstat
    tree.look_up = lambda pid: (found := look_up(pid)) and found._replace(caught=0)
    os.lstat = lambda path: os.stat_result((0o120000, *lstat(path)[1:]))
"""


def patched_python(rig, source):
    """Variables under which every Python runs this first."""
    folder = make_files(rig.folder / "patches", {"sitecustomize.py": source})
    return {"PYTHONPATH": str(folder)}


def test_a_node_and_a_client_that_have_only_a_proxy_run_a_job_and_fetch_it(rig):
    rig.links.append(proxy := Proxy())
    variables = {"HTTPS_PROXY": proxy.url, "https_proxy": "", "NO_PROXY": "", "no_proxy": "none"}

    def hidden(text):
        join = joins.decode(text)
        join.addresses[:] = [proxy.hide(rig.config.port)]
        join.store_address = proxy.hide(rig.config.store_port)
        return joins.encode(join)

    rig.add_worker("w", join=hidden(rig.worker_join), env=variables)
    job = rig.wait(rig.sh("echo 0.9 > output/score")).id
    env = variables | {"GPUQ_JOIN": hidden(rig.env["GPUQ_JOIN"])}
    assert "the store, from here" in rig.ctl("doctor", env=env, expect=None).stdout
    rig.ctl("fetch", job, env=env)
    assert (rig.folder / f"job-{job}" / "score").read_text() == "0.9\n"


def test_a_proxy_that_is_set_but_not_needed_is_left_alone(rig):
    rig.links.append(proxy := Proxy())
    routes = ["--coordinator", f"0.0.0.0:{rig.config.port}"]
    routes += ["--store-address", f"0.0.0.0:{rig.config.store_port}"]
    rig.add_worker("w", *routes, env={"https_proxy": proxy.url, "no_proxy": "none"})
    assert rig.wait(rig.sh("echo 1 > output/a")).result and not proxy.sent


def test_a_client_submits_follows_and_fetches_without_anything_that_only_unix_has(cluster):
    env = patched_python(cluster, WITHOUT_UNIX)
    weights = bytes(range(256)) * 80_000
    project = make_files(cluster.folder / "project", {"run.sh": "cp -r data/* output; echo copied"})
    make_files(project / "data", {"model.pt": weights, "notes/a.txt": "small"})
    submit = ["submit", "--workdir", project, "--follow", "--", "bash", "run.sh"]
    assert "copied" in cluster.ctl(*submit, env=env).stdout
    job = cluster.client.jobs()[-1].id
    cluster.ctl("status", job, env=env)
    cluster.ctl("fetch", job, env=env)
    fetched = cluster.folder / f"job-{job}"
    assert (fetched / "model.pt").read_bytes() == weights
    assert (fetched / "notes/a.txt").read_text() == "small"


def test_a_handlers_save_counts_where_proc_shows_no_handlers(rig):
    rig.add_worker("w", env=patched_python(rig, BLIND_PROC))
    source = """
import os, signal, subprocess, sys, time
if os.path.exists("output/model.pt"):
    sys.exit(print(open("output/model.pt").read()))
def save(*_):
    time.sleep(0.5)
    open("output/model.pt", "w").write(f"its loader had ended with {loader.poll()}")
    sys.exit()
loader = subprocess.Popen(["sleep", "100"])
signal.signal(signal.SIGTERM, save)
print("ready")
time.sleep(100)
"""
    job = rig.py(source)
    until(lambda: rig.output(job))
    rig.client.drain("w", now=True)
    rig.client.undrain("w")
    assert rig.wait(job).state == "COMPLETED"
    assert rig.output(job, attempt=2) == "its loader had ended with None\n"
