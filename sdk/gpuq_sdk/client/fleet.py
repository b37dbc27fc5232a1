"""The client's calls about the fleet: workers, classes and tokens."""

import os
import secrets
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from gpuq_sdk import join as joins
from gpuq_sdk.client.pools import PoolCalls
from gpuq_sdk.contract.selection import utf8
from gpuq_sdk.contract.units import parse_duration
from gpuq_sdk.errors import InvalidArgumentError, UnavailableError
from gpuq_sdk.models.jobs import Cluster, Finding, Token, Worker
from gpuq_sdk.v1 import fleet_service_pb2 as api
from gpuq_sdk.v1.fleet_pb2 import Role

ROLES = ("admin", "user", "worker")


class FleetCalls(PoolCalls):
    """The client's calls about the fleet. A `target` is a worker's or a node's name."""

    def cluster(self) -> Cluster:
        found = self._summary()
        caller, ttl = Token.of(found.caller), found.worker_ttl_seconds
        counts = (found.queued_jobs, found.jobs_in_review, found.running_jobs)
        return Cluster(found.cluster_id, found.version, caller, *counts, ttl)

    def check_store(self) -> None:
        """Raises UnavailableError unless the store can be read from this machine."""
        from gpuq_sdk.snapshot.http import Http
        from gpuq_sdk.v1.snapshot_service_pb2 import SignProbeRequest

        signed = self._connection.call(lambda to: to.snapshots.SignProbe, SignProbeRequest())
        with closing(Http(self._connection.join.store_address, timeout=5)) as http:
            if http.get(signed.url, signed.access.ca, 64) is None:
                raise UnavailableError("the coordinator cannot write to the bucket; check its keys")

    def workers(self, target: str = "") -> list[Worker]:
        request, found = api.ListWorkersRequest(target=utf8(target)), []
        while True:
            page = self._connection.call(lambda to: to.fleet.ListWorkers, request)
            found += [Worker.of(worker) for worker in page.workers]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def drain(self, target: str, *, now: bool = False) -> list[Worker]:
        """Gives the target no new jobs. With `now`, checkpoints and moves the running ones."""
        return self._set_drain(api.SetDrainRequest(target=utf8(target), drained=True, now=now))

    def undrain(self, target: str) -> list[Worker]:
        return self._set_drain(api.SetDrainRequest(target=utf8(target)))

    def forget(self, target: str) -> list[Worker]:
        """Drops the target's lost workers, with their drains and rosters."""
        request = api.ForgetWorkersRequest(target=utf8(target))
        response = self._connection.call(lambda to: to.fleet.ForgetWorkers, request)
        return [Worker.of(worker) for worker in response.workers]

    def edit_class(
        self, name: str, targets: Sequence[str], *, remove: bool = False
    ) -> list[Worker]:
        request = api.EditClassRequest(name=utf8(name), targets=map(utf8, targets), remove=remove)
        response = self._connection.call(lambda to: to.fleet.EditClass, request)
        return [Worker.of(worker) for worker in response.workers]

    def create_token(self, name: str, role: str, *, expires: str | float = 0) -> str:
        """Creates a token and returns its join string, which cannot be retrieved later."""
        if role not in ROLES:
            raise InvalidArgumentError(f"{role!r} is not a role; use one of {', '.join(ROLES)}")
        request = api.CreateTokenRequest(
            name=utf8(name),
            role=Role.Value(f"ROLE_{role.upper()}"),
            expires_in_seconds=parse_duration(expires),
            request_id=secrets.token_hex(8),
        )
        return joins.encode(self._connection.call(lambda to: to.fleet.CreateToken, request).join)

    def tokens(self) -> list[Token]:
        request, found = api.ListTokensRequest(), []
        while True:
            page = self._connection.call(lambda to: to.fleet.ListTokens, request)
            found += [Token.of(token) for token in page.tokens]
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token

    def revoke_token(self, name: str, *, force: bool = False) -> None:
        request = api.RevokeTokenRequest(name=utf8(name), force=force)
        self._connection.call(lambda to: to.fleet.RevokeToken, request)

    def dashboard(self) -> str:
        """A link that signs one browser in to the web page, within ten minutes."""
        self.cluster()  # This finds the leader, whose address the link must have.
        request = api.CreateSignInRequest(address=self._connection.route.address)
        return self._connection.call(lambda to: to.fleet.CreateSignIn, request).url

    def backup(self, file: str | os.PathLike[str], *, force: bool = False) -> None:
        """Saves the queue's state: jobs with their encrypted secrets, workers and tokens, but no outputs."""
        from gpuq_sdk.client import backups

        backups.save(self._connection, Path(file), force)

    def restore(self, file: str | os.PathLike[str]) -> int:
        """Fills a cluster that has never had a job. Returns how many jobs it has now."""
        from gpuq_sdk.client import backups

        return backups.load(self._connection, Path(file), self._note)

    def adopt_store(self) -> None:
        """Lets a restored cluster delete what its backup does not know, such as later results."""
        self._connection.call(lambda to: to.fleet.AdoptStore, api.AdoptStoreRequest())

    def diagnose(self) -> list[Finding]:
        """Checks the links from here, the coordinator's links to etcd and the store, and the
        workers.
        """
        from gpuq_sdk.client import doctor

        return list(doctor.examine(self, self._connection))

    def _set_drain(self, request: api.SetDrainRequest) -> list[Worker]:
        response = self._connection.call(lambda to: to.fleet.SetDrain, request)
        return [Worker.of(worker) for worker in response.workers]
