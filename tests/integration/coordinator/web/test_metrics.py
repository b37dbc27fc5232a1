import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from gpuq_sdk.contract.units import GIB
from tests.rig import until
from tests.rig.gpus import A10


def scrape(rig):
    families = list(text_string_to_metric_families(rig.curl("/metrics").body.decode()))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_follow_jobs_workers_and_a_fenced_off_copy(make_rig):
    rig = make_rig(worker_ttl=3)
    gpus = rig.add_node("box", A10)
    rig.wait(rig.sh("exit 3"))
    rig.add_worker("cpu")
    rig.client.drain("box")
    job = rig.sh(
        "[ $GPUQ_RESUMED = 1 ] || head -c 1M /dev/urandom > output/a; sleep 600", checkpoint_every=1
    )
    rig.sh("true", gpus=8)
    until(lambda: rig.job(job).checkpoint)
    rig.client.undrain("box")
    rig.freeze("cpu")
    until(lambda: rig.job(job).attempt == 2)
    rig.thaw("cpu")
    gpus.set(0, load=50, used=2 * GIB)
    expected = {
        ("gpuq_jobs", "QUEUED"): 1,
        ("gpuq_jobs", "RUNNING"): 1,
        ("gpuq_jobs_finished_total", "FAILED"): 1,
        ("gpuq_jobs_finished_total", "COMPLETED"): 0,
        ("gpuq_wait_seconds_count",): 2,
        ("gpuq_dispatch_seconds_count",): 3,
        ("gpuq_workers", "BUSY"): 1,
        ("gpuq_workers", "IDLE"): 1,
        ("gpuq_requeues_total", "LOST"): 1,
        ("gpuq_checkpoints_total",): 1,
        ("gpuq_gpu_utilization_ratio", "box", "box-gpu0"): 0.5,
        ("gpuq_gpu_memory_used_bytes", "box", "box-gpu0"): 2 * GIB,
        ("gpuq_etcd_quota_bytes",): 2 * GIB,
    }
    until(lambda: expected.items() <= scrape(rig).items())
    found = scrape(rig)
    assert found["gpuq_checkpoint_bytes_total",] == rig.job(job).checkpoint.uploaded_bytes
    assert found["gpuq_refused_writes_total",] == rig.job(job).attempts[0].refused_writes > 0
    for name in ("checkpoint_age_seconds", "etcd_size_bytes", "etcd_commit_seconds_sum"):
        assert found[f"gpuq_{name}",] > 0

    rig.client.cancel(rig.client.submit_many(["true"], params={"i": "1..50"}, gpus=8))
    assert scrape(rig).keys() == found.keys()
    manual = (Path(__file__).parents[4] / "docs/how-to/monitoring.md").read_text()
    served = re.findall(r"^# TYPE (\w+)", rig.curl("/metrics").body.decode(), re.M)
    assert {*served} == {*re.findall(r"`(gpuq_\w+)`", manual)}
