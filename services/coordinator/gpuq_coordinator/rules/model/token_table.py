"""The tokens by name."""

import hashlib

from gpuq_sdk.v1.records_pb2 import TokenRecord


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


def hash_secret(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
