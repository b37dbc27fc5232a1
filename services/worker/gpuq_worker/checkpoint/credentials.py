"""Recognises credentials among the files that gpuq would keep without being asked to.

Every user of a cluster can fetch a job's saved files, so a key that the job wrote beside its model
must not go with it.
"""

import os
import re
from collections.abc import Sequence

from gpuq_sdk.snapshot.tree import Node, open_file
from gpuq_sdk.units import MIB

_NAME = re.compile(
    rb"(^|[._-])(key|credentials?|secrets?|token|netrc|env)([._-]|$)|\.(pem|p12|pfx)$|^id_(rsa|e[cd])",
    re.I,
)
# A shorter value would be found in many files by chance.
SHORTEST_SECRET = 6


class Credentials:
    """Reads each version of a file at most once."""

    def __init__(self, root: bytes, secrets: Sequence[str]) -> None:
        self._root = root
        self._secrets = [each.encode() for each in secrets if len(each) >= SHORTEST_SECRET]
        self._known: dict[bytes, tuple[Node, bool]] = {}

    def is_one(self, path: bytes, node: Node) -> bool:
        """Whether the file is named like a credential, or is small and holds one of the job's secrets."""
        if _NAME.search(os.path.basename(path)):
            return True
        if not (self._secrets and node.is_file and node.size <= MIB):
            return False
        known = self._known.get(path)
        if known is None or known[0] != node:
            known = self._known[path] = node, self._holds_secret(path)
        return known[1]

    def _holds_secret(self, path: bytes) -> bool:
        try:
            with open_file(os.path.join(self._root, path)) as file:
                content = file.read(MIB)
        except FileNotFoundError:
            return False
        return any(secret in content for secret in self._secrets)
