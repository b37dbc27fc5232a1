import os
import socket
import stat
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from gpuq_cli.local import certificates, programs
from gpuq_cli.local.cluster import Cluster
from gpuq_host.supervision import Part
from tests.rig import is_alive, until
from tests.rig.gpus import A10, DRIVER_MISMATCH, Gpus
from tests.rig.rig import BIN, command_of, free_port, is_listening

ROOT = Path(__file__).parents[2]
RESUMING = """
[ $GPUQ_RESUMED = 1 ] && exec cat output/state
trap 'echo saved at shutdown > output/state; exit' TERM
echo started; sleep 600 & wait
"""


def test_up_repeats_restarts_what_dies_and_down_keeps_everything(home):
    first = home.json("up", "--port", free_port(), "--worker-ttl", "20s")
    assert first.keys() == {"coordinator", "store", "etcd", "web", "pids"}
    assert home.json("up") == first
    assert [worker["state"] for worker in home.json("workers")] == ["IDLE", "IDLE"]
    for name in ("login", "cluster/config.json", "cluster/secrets/admin", "cluster/tls/ca.key"):
        assert stat.S_IMODE((home.folder / "home" / name).stat().st_mode) == 0o600

    (home.folder / "job.sh").write_text(RESUMING)
    assert home.ctl("submit", "job.sh").stdout == "1\n"
    until(lambda: "started" in home.ctl("logs", 1).stdout)
    for pid in first["pids"].values():
        os.kill(pid, 9)
    assert home.json("status", 1)[0]["attempt"] == 1

    second = home.json("up", "--workers", 3)
    assert len(home.json("workers")) == 3 and home.json("status", 1)[0]["attempt"] == 1
    home.ctl("down")
    assert not home.marked()
    assert "gpuqctl up" in home.ctl("status", expect=3).stderr

    assert home.json("up")["coordinator"] == second["coordinator"]
    (job,) = home.json("wait", 1)
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["INTERRUPTED", "COMPLETED"]
    assert home.ctl("logs", 1, "--attempt", 2).stdout == "saved at shutdown\n"
    assert len(home.json("workers")) == 3


def test_a_new_supervisor_adopts_what_a_killed_one_left(home):
    first = home.json("up", "--port", free_port(), "--workers", 0)
    supervisor = next(p for p in home.marked() if "gpuq_cli.local.supervisor" in command_of(p))
    supervisor.kill()
    until(lambda: not is_alive(supervisor.pid))
    assert home.json("up") == first


def test_a_port_in_use_is_named_and_nothing_is_left(home):
    with socket.create_server(("127.0.0.1", (port := free_port()) + 1)):
        errors = home.ctl("up", "--port", port, expect=1).stderr
    assert f"port {port + 1}, for the store, is in use" in errors and "--port" in errors
    assert not home.marked()


@pytest.mark.skipif(os.geteuid() != 0, reason="makes a network namespace")
def test_without_network_or_programs_up_says_what_to_install(home):
    env = {"PATH": str(BIN), "XDG_CACHE_HOME": str(home.folder / "cache")}
    done = home.ctl("-n", BIN / "gpuqctl", "up", program="/usr/bin/unshare", env=env, expect=1)
    assert "etcd is not on PATH" in done.stderr and "apt install etcd-server" in done.stderr


def test_a_certificate_is_renewed_before_it_lapses_and_follows_the_advertised_name(tmp_path):
    cluster, now = Cluster(tmp_path), datetime.now(UTC)

    def certificate(host, days):
        certificates.ensure(cluster, host, now + timedelta(days=days))
        return cluster.certificate.read_bytes()

    first, ca = certificate("a.example", 0), cluster.ca.read_bytes()
    assert certificate("a.example", 200) == first
    assert len({first, certificate("a.example", 300), certificate("b.example", 300)}) == 3
    assert cluster.ca.read_bytes() == ca


def test_up_takes_temporary_keys_and_no_gpu_driver_is_asked_when_it_starts_no_worker(home, rig):
    broken = Gpus(home.folder / "gpus", A10 | {"init": DRIVER_MISMATCH}).env
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    env = broken | dict(zip(names, rig.servers.temporary_keys("s3:*"), strict=True))
    up = ["up", "--port", free_port(), "--store", f"https://127.0.0.1:{rig.config.minio_port}"]
    up += ["--store-ca", rig.servers.cluster.ca, "--prefix", f"up{home.mark}"]
    assert "mismatch" in home.ctl(*up, env=env, expect=1).stderr
    home.ctl(*up, "--workers", 0, env=env)
    assert "takes writes" in home.ctl("doctor", expect=None).stdout


def test_any_s3_store_will_do(home):
    port, garage = free_port(), programs.find("garage", print, "garage")
    (config := home.folder / "garage.toml").write_text(f"""
        metadata_dir = "{home.folder}/meta"
        data_dir = "{home.folder}/data"
        replication_factor = 1
        rpc_bind_addr = "127.0.0.1:{port + 1}"
        rpc_public_addr = "127.0.0.1:{port + 1}"
        rpc_secret = "{os.urandom(32).hex()}"
        [s3_api]
        s3_region = "garage"
        api_bind_addr = "127.0.0.1:{port}"
    """)
    home.start(Part("garage", [garage, "-c", str(config), "server"]))
    until(lambda: is_listening(port) and is_listening(port + 1))

    def admin(*arguments):
        return home.ctl("-c", config, *arguments, program=garage).stdout

    key, secret = "GK" + os.urandom(12).hex(), os.urandom(32).hex()
    admin("layout", "assign", "-z", "here", "-c", "1G", admin("node", "id", "-q").partition("@")[0])
    admin("layout", "apply", "--version", 1)
    admin("key", "import", "--yes", key, secret)
    admin("bucket", "create", "runs")
    admin("bucket", "allow", "--read", "--write", "runs", "--key", key)

    up = [
        "up",
        "--port",
        free_port(),
        "--workers",
        1,
        "--store",
        f"http://127.0.0.1:{port}",
        "--bucket",
        "runs",
    ]
    env = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret, "AWS_REGION": "garage"}
    assert (
        "AccessDenied"
        in home.ctl(*up, env=env | {"AWS_SECRET_ACCESS_KEY": "0" * 64}, expect=1).stderr
    )
    assert home.json(*up, env=env)["pids"]["store"] is None

    (home.folder / "data.bin").write_bytes(content := os.urandom(10 << 20))
    script = "env; [ -e output/copy ] || { cp -L input/dataset output/copy; sleep 2; exit 1; }"
    submit = [
        "submit",
        "--follow",
        "--dataset",
        "data.bin",
        "--retries",
        1,
        "--checkpoint-every",
        1,
    ]
    log = home.ctl(*submit, "--", "bash", "-c", script).stdout
    assert "GPUQ_RESUMED=1" in log and secret not in log
    home.ctl("fetch", 1, "-o", "out")
    assert (home.folder / "out" / "copy").read_bytes() == content
    home.ctl("rm", 1)
    until(lambda: ["Objects:", "1"] in map(str.split, admin("bucket", "info", "runs").splitlines()))
    home.ctl("down")
    home.terminate("garage")


@pytest.mark.frameworks
def test_the_demo_runs(home):
    done = home.ctl(ROOT / "examples" / "demo.py", program=sys.executable)
    assert "learning rate match" in done.stdout and "The weights are identical." in done.stdout
    assert not home.marked()


def test_up_passes_a_variable_as_it_is_now_and_checks_such_flags_before_it_stops_a_worker(home):
    first = home.ctl("up", "--port", free_port(), "--workers", 1)
    assert "keep a copy of" in first.stderr
    assert (home.folder / "home/cluster/secrets/key").read_text().endswith("\n")
    ann = {"GPUQ_JOIN": home.ctl("token", "create", "--role", "user", "--name", "ann", "-q").stdout}
    for flags, env in [(["--pass-env", "SITE"], {"SITE": "lab"}), ([], {"SITE": "new"}), ([], {})]:
        assert "SITE" in home.ctl("up", *flags, env=env).stdout
        seen = home.ctl("submit", "--follow", "--", "printenv", "SITE", env=ann).stdout
        assert seen == env.get("SITE", "new") + "\n"
    (worker,) = home.json("workers")
    for flags in (["--pass-env", "A=b"], ["--pass-env", "UNSET"], ["--mount", "/absent"]):
        assert flags[0] in home.ctl("up", *flags, expect=2).stderr
    assert home.json("workers")[0]["pid"] == worker["pid"]
