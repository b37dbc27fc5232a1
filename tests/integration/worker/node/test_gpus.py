import os
import subprocess
import sys

import pytest

from gpuq_cli.local import parts
from gpuq_host.supervision import Part
from gpuq_sdk.contract.units import GIB
from gpuq_worker.node import gpu
from tests.rig import until
from tests.rig.gpus import (
    A10,
    GPU_IS_LOST,
    GTX_1080,
    H100,
    NO_PERMISSION,
    NOT_SUPPORTED,
    Gpus,
    uuid,
)

HOLD_MEMORY = """
import ctypes, sys, time
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
memory, uuid = ctypes.c_uint64(), (ctypes.c_ubyte * 16)()
assert not (cuda.cuInit(0) or cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 0))
assert not cuda.cuDeviceGetUuid(uuid, 0)
assert not cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(2 << 30))
print(bytes(uuid).hex(), flush=True)
time.sleep(float(sys.argv[1]))
"""


def test_a_job_gets_the_card_that_was_advertised(rig):
    gpus = Gpus(rig.folder / "gpus", A10, H100 | {"temperature": 41, "used": 5, "load": 3})
    rig.add_worker("w", "--gpu", "1", env=gpus.env | {"CUDA_VISIBLE_DEVICES": "1"})
    (worker,) = rig.json("workers")
    assert "h100" in worker["classes"]
    assert worker["gpu"] == {
        "index": 1,
        "uuid": uuid(1),
        "model": H100["model"],
        "memory_bytes": H100["total"],
        "memory_used_bytes": 5,
        "utilization": 3,
        "temperature": 41,
        "cuda_version": "13.0",
        "compute_capability": 9.0,
    }
    job = rig.wait(rig.sh("echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER", vram="80G"))
    assert rig.output(job.id) == "1 PCI_BUS_ID\n"


@pytest.mark.parametrize(
    ("use", "sign"),
    [({"used": 9 * GIB}, "9 GiB of memory"), ({"processes": 1}, "1 other"), ({"load": 60}, "60%")],
)
def test_a_job_waits_while_someone_else_uses_the_gpu(rig, use, sign):
    gpus = Gpus(rig.folder / "gpus", A10 | use)
    rig.add_worker("w", "--gpu", "0", env=gpus.env)
    job = rig.job(rig.sh("true"))
    assert (rig.worker("w").state, job.reason) == (
        "OCCUPIED",
        "GPU_OCCUPIED",
    ) and sign in job.message
    gpus.set(0, **dict.fromkeys(use, 0))
    assert rig.wait(job.id).state == "COMPLETED"


def test_a_desktops_process_and_a_forbidden_neighbour_leave_a_gpu_usable(rig):
    gpus = Gpus(
        rig.folder / "gpus",
        A10 | {"access": NO_PERMISSION},
        A10 | {"processes": 1, "drawing": 1, "used": 2 * GIB},
    )
    rig.add_worker("w", "--gpu", "1", env=gpus.env)
    assert rig.wait(rig.sh("true")).state == "COMPLETED"


def test_a_worker_can_be_told_to_share_its_gpu_with_whatever_else_uses_it(rig):
    gpus = Gpus(rig.folder / "gpus", A10 | {"processes": 1, "used": 2 * GIB})
    rig.add_worker("w", "--gpu", "0", "--ignore-occupied", env=gpus.env)
    assert rig.wait(rig.sh("true")).state == "COMPLETED"


def test_each_mig_instance_is_a_gpu_of_its_own_size_that_no_job_joins_with_another(rig):
    gpus = Gpus(rig.folder / "gpus", H100 | {"mig": 1, "total": NO_PERMISSION})
    for index in (50, 52):
        gpus.set(index, model=f"{H100['model']} MIG 1g.10gb", total=10 * GIB, load=NOT_SUPPORTED)

    def listed(**variables):
        command = [*parts.WORKER, "--list-gpus"]
        return subprocess.check_output(command, env=rig.env | gpus.env | variables).split()

    assert listed() == listed(CUDA_VISIBLE_DEVICES="0") == [b"100", b"102"]
    assert listed(CUDA_VISIBLE_DEVICES=uuid(52, "MIG")) == [b"102"]
    for index in ("100", "102"):
        rig.add_worker(f"w{index}", "--gpu", index, node="box", env=gpus.env)
    assert rig.worker("w102").gpu.memory_bytes == 10 * GIB
    job = rig.wait(rig.sh("echo $CUDA_VISIBLE_DEVICES", worker="w102"))
    assert rig.output(job.id) == f"{uuid(52, 'MIG')}\n"
    assert "cannot join MIG instances" in rig.job(rig.sh("true", gpus=2)).message


def test_our_own_jobs_use_of_the_gpu_does_not_hold_up_the_next(rig):
    gpus = Gpus(rig.folder / "gpus", A10)
    rig.add_worker("w", "--gpu", "0", env=gpus.env)
    rig.sh(rig.gate())
    following = rig.sh("true")
    gpus.set(0, load=100)
    until(lambda: rig.worker("w").gpu.utilization == 100)
    rig.flag("go").touch()
    assert rig.wait(following).state == "COMPLETED"


def test_nvml_fails_then_hangs_then_recovers_while_heartbeats_go_on(make_rig):
    rig = make_rig(worker_ttl=4)
    gpus = Gpus(rig.folder / "gpus", A10)
    rig.add_worker("w", "--gpu", "0", env=gpus.env)
    states, job = set(), None
    for fault, message in [
        ({"ecc": 2}, "2 uncorrectable ECC"),
        ({"error": GPU_IS_LOST}, "GPU is lost"),
        ({"hang": 1}, "does not answer"),
    ]:
        gpus.set(0, **fault)
        until(
            lambda message=message: states.add((w := rig.worker("w")).state) or message in w.message
        )
        job = job or rig.sh("true")
    assert (states - {"IDLE"}, rig.job(job).reason) == ({"UNHEALTHY"}, "WORKERS_UNAVAILABLE")
    gpus.set(0, ecc=0, error=0, hang=None)
    assert rig.wait(job).attempt == 1


def test_a_job_that_fails_because_its_gpu_is_gone_moves_and_spends_no_retry(rig):
    gpus = Gpus(rig.folder / "gpus", A10, H100)
    for index in "01":
        rig.add_worker(f"w{index}", "--gpu", index, node="box", env=gpus.env)
    job = rig.sh(
        f"[ $GPUQ_ATTEMPT = 2 ] || {{ echo {GPU_IS_LOST} > {gpus.folder}/0.error; exit 1; }}"
    )
    assert (rig.wait(job).state, rig.job(job).worker) == ("COMPLETED", "w1")
    assert rig.worker("w0").state == "UNHEALTHY"


def test_a_gpu_that_reports_little_still_works_and_shares_the_systems_memory(rig):
    unsupported = dict.fromkeys(["total", "load", "temperature", "ecc", "processes"], NOT_SUPPORTED)
    rig.add_node("spark", {"model": "NVIDIA GB10", **unsupported})
    worker = rig.worker("spark-gpu0")
    assert (worker.gpu.memory_bytes, worker.gpu.utilization) == (worker.ram_bytes, None)
    assert "GB10" in rig.ctl("workers").stdout
    assert rig.wait(rig.sh("true", gpus=1)).state == "COMPLETED"


def test_a_worker_that_fails_everything_is_set_aside_before_it_eats_the_queue(rig):
    rig.add_worker("good")
    rig.add_worker("bad", env={"BROKEN": "1"})
    rig.client.submit_many(["bash", "-c", '[ -z "$BROKEN" ] && sleep 0.2'], params={"i": "1..20"})
    assert sum(job.state == "FAILED" for job in rig.client.wait_all("1-20")) <= 3
    assert "set aside" in rig.worker("bad").message


def test_a_gpu_that_nvml_shows_but_cuda_cannot_use_takes_no_job_and_costs_no_retry(rig):
    gpus = Gpus(rig.folder / "gpus", A10 | {"flips": 1}, A10, A10, H100, H100)
    for index in "01234":
        rig.add_worker(
            f"w{index}", "--gpu", index, node="ab"[index > "2"], env=gpus.env, wait=False
        )
    rig.await_workers(*(f"w{index}" for index in "01234"))
    assert "gave back other bytes" in rig.worker("w0").message
    breaks = f"echo 214 > {gpus.folder}/2.context; exit 1"
    job = rig.sh(f"[ $GPUQ_ATTEMPT = 2 ] || {{ {breaks}; }}", gpus=2)
    assert (rig.wait(job).state, rig.job(job).worker) == ("COMPLETED", "w3")
    until(lambda: "CUDA_ERROR_ECC_UNCORRECTABLE" in rig.worker("w2").message)


@pytest.mark.parametrize(
    "first", [{"access": -8}, {"access": -11}, {"access": -16}, {"unnumbered": 1}]
)
def test_a_job_gets_its_card_by_its_uuid_once_cuda_skips_another(rig, first):
    gpus = Gpus(rig.folder / "gpus", A10 | first, A10, H100)
    rig.add_worker("w", "--gpu", "1", env=gpus.env)
    assert rig.output(rig.wait(rig.sh("echo $CUDA_VISIBLE_DEVICES")).id) == f"{uuid(1)}\n"


def test_a_script_that_names_another_jobs_gpu_gets_its_own_and_is_told(rig):
    gpus = Gpus(rig.folder / "gpus", A10, A10, A10)
    for index in "12":
        rig.add_worker(f"w{index}", "--gpu", index, node="box", env=gpus.env)
    show = r"os.system('echo =\$CUDA_VISIBLE_DEVICES')"
    lines = [
        f'CUDA_VISIBLE_DEVICES={asked} python -c "import os; {show}"'
        for asked in ("0", "0,1,2,3", "2", "-1")
    ]
    lines.append(f'env -u CUDA_VISIBLE_DEVICES python -c "import os; {show}"')
    lines.append(f"""python -c "import os; os.environ['CUDA_VISIBLE_DEVICES'] = '1,0'; {show}" """)
    job = rig.wait(rig.sh("\n".join(lines), gpus=2))
    shown = [line for line in rig.output(job.id).splitlines() if line.startswith("=")]
    assert shown == ["=2", "=2,1", "=2", "=-1", "=1,2", "=1,2"]
    assert "set CUDA_VISIBLE_DEVICES=0, which names GPUs that are not its own" in job.notes[0]


def test_a_program_that_is_no_python_and_computes_on_another_gpu_is_noticed(rig):
    gpus = Gpus(rig.folder / "gpus", A10, A10)
    rig.add_worker("w", "--gpu", "1", env=gpus.env)
    job = rig.sh(f"echo $$ > {gpus.folder}/0.pid; echo 1 > {gpus.folder}/0.processes; {rig.gate()}")
    until(lambda: any("computes on GPU 0" in note for note in rig.job(job).notes))


def test_the_self_test_needs_no_cluster_and_few_packages_and_names_each_remedy(tmp_path):
    cards = (A10, GTX_1080 | {"cuda": 13000}, A10 | {"context": 999}, A10 | {"access": GPU_IS_LOST})
    gpus = Gpus(tmp_path / "gpus", *cards)
    for name in ("grpc", "aiohttp", "urllib3", "msgspec", "cryptography", "blake3", "zstandard"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    env = {"PATH": os.defpath, "GPUQ_HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}

    def check(*flags):
        command = [*parts.WORKER, "--check", "--python", sys.executable, *flags]
        done = subprocess.run(command, env=env | gpus.env, capture_output=True, text=True)
        return done.returncode, {
            line[9:].partition(":")[0]: line for line in done.stdout.splitlines()
        }

    status, found = check()
    assert status == 1 and found["GPU 0"].startswith("ok") and found["C compiler"].startswith("ok")
    assert (
        "needs a driver for CUDA 13.0 and compute capability 7.5 or more; update" in found["GPU 1"]
    )
    assert (
        found["GPU 2"].startswith("FAULT")
        and "cuCtxCreate_v2 gave CUDA_ERROR_UNKNOWN" in found["GPU 2"]
    )
    assert "cannot be reached" in found["GPU 3"] and not found["confinement"].startswith("FAULT")
    assert check("--gpu", "0")[0] == 0


@pytest.mark.gpu
def test_on_real_hardware_the_self_test_finds_no_fault():
    if not gpu.discover():
        pytest.skip("needs an NVIDIA GPU")
    subprocess.run([*parts.WORKER, "--check"], check=True)


@pytest.mark.gpu
def test_on_real_hardware_a_job_gets_its_card_and_waits_for_a_stranger(request):
    if not gpu.discover():
        pytest.skip("needs an NVIDIA GPU")
    rig = request.getfixturevalue("rig")
    rig.add_worker("w", "--gpu", "0")
    job = rig.client.submit(["python", "-c", HOLD_MEMORY, "0"], gpus=1).id
    rig.wait(job)
    assert rig.output(job).strip() == rig.worker("w").gpu.uuid[4:].replace("-", "")

    stranger = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    rig.start(Part("stranger", [sys.executable, "-c", HOLD_MEMORY, "600"], stranger))
    until(lambda: rig.worker("w").state == "OCCUPIED")
    waiting = rig.sh("true", gpus=1)
    assert rig.job(waiting).reason == "GPU_OCCUPIED"
    rig.kill("stranger")
    assert rig.wait(waiting).state == "COMPLETED"
