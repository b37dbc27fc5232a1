"""Encrypts the values of variables and secrets on their way to etcd, under keys that are never there.

A record whose key is missing stays sealed in memory and is written back as it is. So nothing is lost,
and it opens once the key is back.
"""

import hmac
import os
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from gpuq_sdk.v1.job_pb2 import JobSpec
from gpuq_sdk.v1.records_pb2 import Sealed, SecretRecord, SubmissionRecord


class Keyring:
    """The first key seals, and every key opens. Without any, records are stored as they are."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._keys = {
            _derive(secret, b"id")[:8]: AESGCM(_derive(secret, b"key")) for secret in secrets
        }
        self.ids = list(self._keys)

    def seal(self, record: Any) -> Any:
        """Returns the record as etcd is to have it, and leaves the given one as it is."""
        if not (self.ids and has_plain_values(record)):
            return record
        stored = deepcopy(record)
        if isinstance(record, SecretRecord):
            values = JobSpec(secrets={record.name: record.value})
            stored.value = ""
        else:
            values = JobSpec(env=record.spec.env, secrets=record.spec.secrets)
            for variables in (stored.spec.env, stored.spec.secrets):
                variables.update(dict.fromkeys(variables, ""))
        key_id = self.ids[0]
        nonce = os.urandom(12)
        ciphertext = self._keys[key_id].encrypt(nonce, values.SerializeToString(), _owner(record))
        stored.sealed.CopyFrom(Sealed(key_id=key_id, nonce=nonce, ciphertext=ciphertext))
        return stored

    def open(self, record: Any) -> Any:
        """Puts the values back into the record, if that is sealed and its key is here."""
        if is_sealed(record) and (key := self._keys.get(record.sealed.key_id)):
            with suppress(InvalidTag, ValueError):
                sealed = record.sealed
                plain = key.decrypt(sealed.nonce, sealed.ciphertext, _owner(record))
                if isinstance(record, SecretRecord):
                    record.value = JobSpec.FromString(plain).secrets[record.name]
                else:
                    record.spec.MergeFromString(plain)
                record.ClearField("sealed")
        return record


def is_sealed(record: Any) -> bool:
    return isinstance(record, SubmissionRecord | SecretRecord) and record.HasField("sealed")


def has_plain_values(record: Any) -> bool:
    if isinstance(record, SubmissionRecord):
        return bool(record.spec.env or record.spec.secrets) and not is_sealed(record)
    return isinstance(record, SecretRecord) and not is_sealed(record)


def _derive(secret: str, purpose: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"gpuq sealing " + purpose, "sha256")


def _owner(record: SubmissionRecord | SecretRecord) -> bytes:
    """It is authenticated with the values, so that they cannot be moved into another record."""
    if isinstance(record, SecretRecord):
        return f"{record.user}/{record.name}".encode()
    return b"%d" % record.id
