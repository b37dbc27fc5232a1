"""gpuqctl reviews, approve and reject: for the owner of a node that runs with --require-approval."""

import click

from gpuq_cli.session import JOB, connect
from gpuq_cli.views import jobs as job_views
from gpuq_cli.views.output import Format, formatted, say

ATTEMPT = click.option(
    "--attempt",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help="Only the review that you read, and not a later one on another worker.",
)


@click.command()
@formatted
def reviews(format: Format) -> None:
    """Shows the jobs that await your approval, with their commands and scripts."""
    with connect() as client:
        jobs = client.reviews()

    def tell() -> None:
        if not jobs:
            say("No job awaits review.")
        for job in jobs:
            job_views.show_job(job)
            if job.spec is not None:
                job_views.show_code(job.spec)
            say(
                f"Decide with `gpuqctl approve {job.id} --attempt {job.attempt}`, or with `reject`."
            )
            click.echo()

    format.jobs(jobs, tell)


@click.command()
@JOB
@ATTEMPT
@formatted
def approve(format: Format, job: int, attempt: int | None) -> None:
    """Lets a job in PENDING_REVIEW run. Needs that worker's token, or an admin's."""
    with connect() as client:
        decided = client.approve(job, attempt=attempt)
    format.jobs([decided], lambda: say(f"Approved job {job}; it starts on {decided.worker}"))


@click.command()
@JOB
@ATTEMPT
@formatted
def reject(format: Format, job: int, attempt: int | None) -> None:
    """Sends a job in PENDING_REVIEW back to the queue, for other workers only."""
    with connect() as client:
        decided = client.reject(job, attempt=attempt)
    *_, rejected = (each for each in decided.attempts[:attempt] if each.outcome == "REJECTED")
    told = f"Rejected job {job} for {rejected.worker}; it is left to other workers"
    format.jobs([decided], lambda: say(told))
