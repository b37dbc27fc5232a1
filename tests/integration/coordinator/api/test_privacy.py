"""Every call and route, by every role, about a private job: no answer may hold any of its text."""

import gzip
import itertools
import re
from contextlib import suppress

import grpc
from google.protobuf.message_factory import GetMessageClass

from gpuq_coordinator.server import SERVICES
from gpuq_coordinator.web import page, page_log, routes
from gpuq_sdk import join as joins
from gpuq_sdk.transport.connection import channel_arguments
from tests.rig import until
from tests.rig.projects import make_files

PRIVATE = "canary"
ALSO = ("code", "with_specs", "all_users", "recently_finished", "dry_run", "files", "follow")


def submit_private_jobs(rig, ann):
    """One that has failed, one that runs but cannot save, one in review, and one that waits."""
    options = {
        "name": "public",
        "workdir": make_files(rig.folder / "project", {"canary.py": "canary"}),
        "env": {"CANARY": "canary-variable"},
        "secrets": {"CANARY_TOKEN": "canary-secret"},
        "setup": ": canary-setup",
        "exclude": ["canary-excluded"],
        "checkpoint_every": 0.3,
    }
    writes = "echo canary-log; echo canary-file > canary.pt; mkfifo canary-pipe"
    ann.set_secret("CANARY_STORED", "canary-stored")
    ids = [
        ann.submit(["canary-program"], worker="w", **options).id,
        ann.submit(["sh", "-c", f"{writes}; exit 3"], worker="w", **options).id,
        ann.submit(
            ["sh", "-c", f"{writes}; sleep 2; sleep 600 > canary.pt"], worker="w", **options
        ).id,
        ann.submit(["sh", "-c", writes], worker="lent", **options).id,
        ann.submit(["sh", "-c", writes], worker="absent", **options).id,
    ]
    until(lambda: ann.get(ids[2]).checkpoint and PRIVATE in str(ann.diagnose()))
    return ids


def aim(message, job, snapshot_id):
    """Points every field that can name a job, a snapshot or a user at the private one."""
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.name in ("job_id", "first"):
            setattr(message, field.name, job)
        elif field.name == "generation":
            message.generation = 1
        elif field.name in ("snapshot_id", "upload_id"):
            setattr(message, field.name, snapshot_id)
        elif field.name == "keys":
            value.append(f"{snapshot_id}/manifest")
        elif field.name == "ids" and field.message_type:
            aim(value.add(), job, snapshot_id)
        elif field.name in ("scope", "selector", "fence"):
            aim(value, job, snapshot_id)
    return message


def requests_for(method, job, snapshot_id):
    kind = GetMessageClass(method.input_type)
    yield kind()
    for switch in (None, *(name for name in ALSO if name in kind.DESCRIPTOR.fields_by_name)):
        request = aim(kind(), job, snapshot_id)
        if switch and isinstance(getattr(request, switch), bool):
            setattr(request, switch, True)
        yield request
        if "scope" in kind.DESCRIPTOR.fields_by_name:
            as_user = kind.FromString(request.SerializeToString())
            as_user.scope.ClearField("fence")
            yield as_user
    if method.name == "SubmitJob":
        inputs = [{"name": "x", "job_id": job}]
        for spec in (
            {"resume_from": job},
            {"inputs": inputs},
            {"after": [job]},
            {"after_any": [job]},
        ):
            yield kind(spec={"command": ["true"], **spec}, dry_run=True)
        yield kind(spec={"command": ["true"]}, each=[job], dry_run=True)


def answer_to(channel, method, request, token):
    kind = "_".join(
        "stream" if each else "unary" for each in (method.client_streaming, method.server_streaming)
    )
    call = getattr(channel, kind)(f"/{method.containing_service.full_name}/{method.name}")
    sent, found = request.SerializeToString(), []
    follows = method.name == "WatchJob" or getattr(request, "follow", False)
    try:
        answer = call(
            iter([sent]) if method.client_streaming else sent,
            timeout=30,
            metadata=[("authorization", f"Bearer {token}")],
        )
        found += (
            itertools.islice(answer, 1 if follows else None)
            if method.server_streaming
            else [answer]
        )
        if method.server_streaming:
            answer.cancel()
    except grpc.RpcError as error:
        found.append(error.details().encode())
    return b"".join(found)


def leaks(answer):
    """A signed URL is as good as the file."""
    with suppress(OSError, EOFError):
        answer = gzip.decompress(answer)
    return bool(re.search(rb"canary|/manifest\?X-Amz", answer, re.I))


def test_nothing_private_reaches_another_user_or_a_worker_that_does_not_hold_the_job(rig):
    rig.add_worker("w")
    rig.add_worker("lent", "--require-approval", "--approval-timeout", "10m")
    ann = rig.client_for(rig.client.create_token("ann", "user"))
    ids = submit_private_jobs(rig, ann)
    snapshot_id = ann._get(ids[2]).checkpoints[0].id
    roles = {"bob": "user", "other": "worker"}
    tokens = {n: joins.decode(rig.client.create_token(n, role)).token for n, role in roles.items()}
    tokens |= {"nobody": "guess", "ann": ann._connection.join.token}
    found = {name: set() for name in tokens}

    methods = [method for service, _ in SERVICES for method in service.methods]
    with grpc.secure_channel(rig.join.addresses[0], *channel_arguments(rig.join, 10)) as channel:
        for (name, token), method, job in itertools.product(tokens.items(), methods, ids):
            # The owner only reads, to show that these requests would find the text.
            if name != "ann" or method.name in ("GetJob", "ListJobs", "SignDownload"):
                for request in requests_for(method, job, snapshot_id):
                    if leaks(answer_to(channel, method, request, token)):
                        found[name].add(method.name)

    web = {
        (r.method, r.path, r.parameters) for r in (*routes.ROUTES, *page.ROUTES, *page_log.ROUTES)
    }
    web |= {("GET", path, ()) for path in ("/metrics", "/health", "/")}
    for (name, token), (verb, path, parameters) in itertools.product(tokens.items(), web):
        for job in ids if "{id}" in path else ids[:1]:
            queries = ["", *(f"?{each}=true" for each in ("code", "csv") if each in parameters)]
            queries += [f"?ids={ids[0]}-{ids[-1]}"] if "ids" in parameters else []
            if name != "ann" or (verb == "GET" and not path.endswith("/log")):
                for query in queries:
                    answer = rig.curl(path.format(id=job) + query, "-X", verb, token=token)
                    if leaks(answer.body):
                        found[name].add(path)

    assert found.pop("ann") >= {
        "GetJob",
        "ListJobs",
        "SignDownload",
        "/jobs/{id}/logs",
        "/page/jobs/{id}",
    }
    assert found == {name: set() for name in found}
    assert [job.state for job in ann.jobs(ids)] == [
        "FAILED",
        "FAILED",
        "RUNNING",
        "PENDING_REVIEW",
        "QUEUED",
    ]
