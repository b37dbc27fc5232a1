"""Tells, for most new request ids, that etcd does not have them.

That saves each submit one read from etcd, during which the engine could handle no other event.
"""

import asyncio
import logging
import zlib

from gpuq_coordinator.etcd.client import Etcd, EtcdError, end_of

log = logging.getLogger(__name__)

BITS = 1 << 24


class RequestFilter:
    """A Bloom filter with one hash. The more ids a term has seen, the more often it must ask etcd."""

    def __init__(self, etcd: Etcd, prefix: bytes) -> None:
        self._etcd = etcd
        self._prefix = prefix
        self._bits = bytearray(BITS // 8)
        self._complete = False

    async def fill(self) -> None:
        """Loads the stored request ids in the background. Commits add new ids themselves."""
        while not self._complete:
            try:
                async for pair in self._etcd.scan(self._prefix, end_of(self._prefix)):
                    self.add(pair.key)
                self._complete = True
            except EtcdError as error:
                log.debug("the request ids have to wait: %s", error.details)
                await asyncio.sleep(1)

    def add(self, key: bytes) -> None:
        byte, bit = divmod(zlib.crc32(key) % BITS, 8)
        self._bits[byte] |= 1 << bit

    def rules_out(self, key: bytes) -> bool:
        byte, bit = divmod(zlib.crc32(key) % BITS, 8)
        return self._complete and key.startswith(self._prefix) and not self._bits[byte] >> bit & 1
