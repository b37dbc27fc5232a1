"""A GPU takes no new job while a process of the last one lives."""

import os
import signal

import pytest

from tests.rig import is_alive, until

STUBBORN = """
import os, signal, sys, time
if os.fork():
    os._exit(0)
os.setsid()
if os.fork():
    os._exit(0)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.getpid(), file=open(sys.argv[1], "w"), flush=True)
time.sleep(600)
"""

TRAINER = """
import multiprocessing, os, pathlib, signal, sys, time

def load():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(600)

def save(*_):
    time.sleep(0.5)
    print("saving", flush=True)
    if all(loader.is_alive() for loader in loaders):
        pathlib.Path("output/model.pt").write_text("saved on SIGTERM")
    os._exit(0)

if os.environ["GPUQ_RESUMED"] == "1":
    sys.exit(print(pathlib.Path("output/model.pt").read_text()))
loaders = [multiprocessing.get_context("fork").Process(target=load) for _ in range(2)]
for loader in loaders:
    loader.start()
signal.signal(signal.SIGTERM, save)
print("ready", file=open(sys.argv[1], "w"), flush=True)
time.sleep(600)
"""


def start_stubborn(rig, then="sleep 600", **options):
    (rig.folder / "stubborn.py").write_text(STUBBORN)
    first = f"python {rig.folder}/stubborn.py {rig.flag('pid')}"
    job = rig.sh(f'[ "$GPUQ_ATTEMPT" = 1 ] || exit 0; {first}; {then}', **options)
    return job, int(rig.read_flag("pid"))


def test_cancel_kills_a_grandchild_in_a_new_session_before_the_next_job_starts(cluster):
    job, pid = start_stubborn(cluster, grace=1, worker="w1")
    following = cluster.sh(f"test ! -e /proc/{pid}", worker="w1")
    cluster.client.cancel(job)
    assert cluster.wait(following).state == "COMPLETED"
    assert cluster.wait(job).state == "CANCELLED"


def test_what_a_finished_job_leaves_behind_is_stopped(cluster):
    job, pid = start_stubborn(cluster, then=cluster.gate(), grace=1)
    cluster.flag("go").touch()
    assert cluster.wait(job).state == "COMPLETED"
    assert not is_alive(pid)


@pytest.mark.parametrize("victim", ["worker", "keeper"])
def test_killing_the_worker_or_its_keeper_ends_the_tree(rig, victim):
    rig.add_worker("w")
    job, pid = start_stubborn(rig)
    if victim == "worker":
        rig.kill("w")
    else:
        rig.keeper("w").kill()
    until(lambda: not is_alive(pid))
    if victim == "worker":
        rig.start("w")
    assert rig.wait(job).state == "COMPLETED"
    assert rig.outcomes(job) == ["LOST", "COMPLETED"]
    assert "silent" not in rig.job(job).attempts[0].message


def test_a_starting_worker_ends_what_a_killed_worker_and_keeper_left(rig):
    rig.add_worker("w")
    bare = f"(env -i sleep 600 & echo $! > {rig.flag('bare')}); sleep 600"
    job, pid = start_stubborn(rig, then=bare)
    without_mark = int(rig.read_flag("bare"))
    rig.freeze("w")
    rig.keeper("w").kill()
    rig.kill("w")
    assert is_alive(pid) and is_alive(without_mark)
    rig.client.cancel(job)
    rig.start("w")
    rig.await_workers("w")
    assert not is_alive(pid) and not is_alive(without_mark)
    assert rig.wait(job).state == "CANCELLED"


@pytest.mark.parametrize(
    "wrapper", ["{}; true", "trap 'echo wrapper' TERM; {}; true", "{} 2>&1 | tee log"]
)
def test_a_save_on_sigterm_under_a_bash_wrapper_is_what_the_next_attempt_resumes(rig, wrapper):
    rig.add_worker("a")
    (rig.folder / "trainer.py").write_text(TRAINER)
    job = rig.sh(wrapper.format(f"python {rig.folder}/trainer.py {rig.flag('ready')}"))
    rig.read_flag("ready")
    rig.add_worker("b")
    assert rig.terminate("a") == 0
    assert rig.wait(job).state == "COMPLETED"
    assert rig.outcomes(job) == ["INTERRUPTED", "COMPLETED"]
    assert rig.output(job, attempt=2) == "saved on SIGTERM\n"
    assert (rig.worker("a").state, rig.worker("a").message) == ("LOST", "shut down")


def test_a_newer_attempt_on_the_same_node_ends_the_older_one_first(make_rig):
    rig = make_rig(worker_ttl=4)
    rig.add_worker("a", node="box")
    old = f"echo $$ > {rig.flag('pid')}; sleep 600"
    new = f"test ! -e /proc/$(cat {rig.flag('pid')}) && {rig.gate()} && echo new > output/by"
    job = rig.sh(f'if [ "$GPUQ_ATTEMPT" = 1 ]; then {old}; else {new}; fi')
    pid = int(rig.read_flag("pid"))
    rig.add_worker("b", node="box")
    rig.freeze("a")
    until(lambda: not is_alive(pid))
    rig.thaw("a")
    until(lambda: rig.worker("a").state == "IDLE")
    rig.flag("go").touch()
    assert rig.wait(job).state == "COMPLETED"
    assert (rig.fetch(job) / "by").read_text() == "new\n"


def test_a_job_sees_the_contract_and_none_of_gpuqs_settings(cluster):
    job = cluster.sh("env; ls; cat", env={"GREETING": "a b"}, dataset_ref="org/data", worker="w1")
    cluster.wait(job)
    lines = cluster.output(job).splitlines()
    env = dict(line.split("=", 1) for line in lines if "=" in line)
    folder = f"{cluster.node_dir}/jobs/{job}"
    env = {name: value for name, value in env.items() if not name.startswith("GPUQ_HOOK")}
    assert {k: v for k, v in env.items() if k.startswith(("GPUQ_", "GRPC_ENABLE", "CUDA_"))} == {
        "CUDA_VISIBLE_DEVICES": "",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUQ_JOB_ID": str(job),
        "GPUQ_JOB_NAME": "bash",
        "GPUQ_ATTEMPT": "1",
        "GPUQ_WORKER": "w1",
        "GPUQ_OUTPUT_DIR": f"{folder}/output",
        "GPUQ_INPUT_DIR": f"{folder}/input",
        "GPUQ_RESUMED": "0",
        "GPUQ_NODE_RANK": "0",
        "GPUQ_NUM_NODES": "1",
        "GPUQ_GPUS_PER_NODE": "0",
        "GPUQ_DATASET_REF": "org/data",
        "GPUQ_SAVE_LOCK": env["GPUQ_SAVE_LOCK"],
        "GPUQ_TREE": env["GPUQ_TREE"],
        "GPUQ_WORKER_PYTHON": env["GPUQ_WORKER_PYTHON"],
        "GPUQ_CACHE_DIR": env["GPUQ_CACHE_DIR"],
        "CUDA_CACHE_PATH": f"{env['GPUQ_CACHE_DIR']}/nv/ComputeCache",
    }
    assert (env["GREETING"], env["PYTHONUNBUFFERED"], env["PWD"]) == ("a b", "1", folder)
    assert lines[-2:] == ["input", "output"]
    until(lambda: not os.path.exists(folder))


def test_a_job_that_dies_of_a_signal_says_so(cluster):
    job = cluster.wait(cluster.sh("kill -SEGV $$"))
    assert (job.state, job.exit_code, job.attempts[0].signal) == ("FAILED", 139, signal.SIGSEGV)
    assert "Segmentation fault" in job.message


def test_a_folder_tree_of_any_depth_is_cleaned_up(rig):
    rig.add_worker("w")
    rig.wait(
        rig.py("import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')\nos.chmod('.', 0)")
    )
    folders = (rig.state_dir("w-node") / name for name in ("workers/w/attempts", "trash"))
    for folder in folders:
        until(lambda folder=folder: not any(folder.iterdir()))
    assert rig.wait(rig.sh("true")).state == "COMPLETED"


def test_a_notice_reaches_a_job_with_a_handler_although_a_file_of_its_is_open(rig):
    rig.add_worker("w")
    source = (
        "import signal, sys, time; file = open('model.npy', 'wb', buffering=0)\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(print('told'))); print('up')\n"
        "while True: file.write(b'x'); time.sleep(0.1)"
    )
    job = rig.py(source, grace=600)
    until(lambda: rig.output(job))
    assert rig.terminate("w") == 0 and rig.output(job) == "up\ntold\n"
