"""The client's calls about the user's stored secrets."""

from dataclasses import dataclass
from datetime import UTC, datetime

from gpuq_sdk.contract import values
from gpuq_sdk.contract.selection import utf8
from gpuq_sdk.transport.connection import Connection
from gpuq_sdk.v1 import job_service_pb2 as api


@dataclass(frozen=True)
class Secret:
    """A stored secret, without its value."""

    name: str
    set_at: datetime
    locked: bool
    """The coordinator lacks the key that it was stored under."""


class SecretCalls:
    """A submit takes a stored secret if its `secrets` name one that has no value here."""

    _connection: Connection

    def set_secret(self, name: str, value: str) -> None:
        values.SECRETS.parse({name: value})
        request = api.SetSecretRequest(name=utf8(name), value=value)
        self._connection.call(lambda to: to.jobs.SetSecret, request)

    def secrets(self) -> list[Secret]:
        found = self._connection.call(lambda to: to.jobs.ListSecrets, api.ListSecretsRequest())
        return [Secret(e.name, e.set_at.ToDatetime(UTC), e.locked) for e in found.secrets]

    def remove_secret(self, name: str) -> None:
        """Jobs that were submitted with it keep their copy."""
        request = api.RemoveSecretRequest(name=utf8(name))
        self._connection.call(lambda to: to.jobs.RemoveSecret, request)
