"""The tokens by name."""

import hashlib

from gpuq_sdk.v1.records_pb2 import TokenRecord

MAX_SIGNED_OUT = 1000


class TokenTable(dict[str, TokenRecord]):
    """Finds a token by its name, or by the hash of its secret."""

    def __init__(self) -> None:
        self.by_hash: dict[bytes, TokenRecord] = {}

    def put(self, record: TokenRecord) -> None:
        """Adds a token, in place of any of the same name."""
        if record.token.name in self:
            self.remove(record.token.name)
        self[record.token.name] = self.by_hash[record.hash] = record

    def remove(self, name: str) -> None:
        del self.by_hash[self.pop(name).hash]


def has_signed_out(record: TokenRecord, expires_at: float) -> bool:
    """Once the list is full, every sign-in older than its first entry counts as ended."""
    ended = record.signed_out
    return expires_at in ended or (len(ended) == MAX_SIGNED_OUT and expires_at < ended[0])


def hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
