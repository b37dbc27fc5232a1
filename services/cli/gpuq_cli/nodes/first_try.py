"""`gpuqctl pool try`: one rental from its start to its bill, in a pool of its own."""

import secrets
import signal
import time
from pathlib import Path
from typing import Any

from gpuq_cli.nodes import waiting
from gpuq_cli.views.output import note, say
from gpuq_sdk import Client
from gpuq_sdk.contract.units import format_dollars, plural
from gpuq_sdk.errors import StateError
from gpuq_sdk.models.jobs import Job, JobState

POLL_SECONDS = 0.5
# A pool that has neither a machine nor a job for this long will not find one.
PATIENCE_SECONDS = 90
TRAINING = Path(__file__).with_name("trainings")
# The self-test needs the GPU to itself, and is not worth repeating after the forced loss.
SELF_TEST = (
    '[ "$GPUQ_RESUMED" = 1 ] || "$GPUQ_WORKER_PYTHON" -I -m gpuq_worker --check --python python '
    '--state-dir "$PWD" $([ -n "$CUDA_VISIBLE_DEVICES" ] || echo --cpu)'
)


def run(client: Client, settings: dict[str, Any], *, with_torch: bool) -> bool:
    """Returns whether all went well. The machine is released whatever happens, even on a signal."""
    name = f"try-{secrets.token_hex(3)}"
    settings["options"]["only_by_class"] = "yes"
    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        signal.signal(number, signal.default_int_handler)
    # If this command is killed, the pool still releases the machine a minute after the job.
    client.add_pool(name, max_nodes=1, idle="1m", **settings)
    job = None
    try:
        if not client.offers(name):
            raise StateError("no offer is within --max-price; raise that")
        job = client.submit(
            script=TRAINING / ("with_torch.py" if with_torch else "plain.py"),
            requirements=TRAINING / "requirements.txt" if with_torch else None,  # type: ignore[arg-type]
            name="first-try",
            classes=[name],
            setup=SELF_TEST,
            rehearse=True,
            checkpoint_every=2,
            time_limit="20m",
        )
        job = _follow(client, name, job)
    finally:
        if job is not None:
            client.cancel(job.id)
        _release(client, name)
    if job.state is JobState.COMPLETED:
        resume = job.attempts[-1].resume
        say(
            f"The try has worked. The verdict after the forced loss: {resume.sentence if resume else 'none'}."
        )
    else:
        say(f"The try has failed: {job.message}")
    return job.state is JobState.COMPLETED


def _follow(client: Client, name: str, job: Job) -> Job:
    told = ""
    shown = 0
    hopeful_at = time.monotonic()
    while True:
        job = client.get(job.id)
        if told != (told := job.message) and told and not job.state.final:
            note(told)
        printed = b"".join(part.data for part in client.logs(job.id)) if job.attempts else b""
        for line in (lines := printed.decode(errors="replace").split("\n")[:-1])[shown:]:
            say(line)
        shown = max(shown, len(lines))
        pool = next(each for each in client.pools() if each.name == name)
        if pool.machines:
            hopeful_at = time.monotonic()
        if job.state.final or pool.stopped or time.monotonic() - hopeful_at > PATIENCE_SECONDS:
            return job
        time.sleep(POLL_SECONDS)


def _release(client: Client, name: str) -> None:
    client.remove_pool(name, now=True)
    waiting.remove_pool(client, name)
    machines = [each for each in client.nodes(departed=True) if each.pool == name]
    for machine in (each for each in machines if not each.workers):
        say(f"{machine.name}: {machine.message}")
        for line in machine.last_lines.splitlines():
            say(f"  | {line}")
    cost = format_dollars(sum(each.cost or 0 for each in machines))
    traffic = format_dollars(sum(each.traffic_cost for each in machines))
    say(
        f"Rented and released {plural(len(machines), 'machine')} for {cost}, with {traffic} of traffic."
    )
