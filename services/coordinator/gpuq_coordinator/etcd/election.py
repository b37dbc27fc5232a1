"""The leader key, and the commits that it fences.

Every commit compares the leader key and a sequence key, and advances the sequence. So a
transaction whose outcome is unknown can simply be sent again: at most one copy applies, and the
sequence tells whether one has.
"""

import asyncio
import json
import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from pyetcd import etcdrpc

from gpuq_coordinator.etcd import client as ops
from gpuq_coordinator.etcd.client import Etcd, EtcdError, FullError, TooLargeError
from gpuq_coordinator.etcd.keys import Keys
from gpuq_coordinator.etcd.migrate import FORMAT, READABLE_FORMATS
from gpuq_host import clock
from gpuq_sdk.errors import StateError, UnavailableError

log = logging.getLogger(__name__)

LEADER_TTL = 5
RENEW_SECONDS = 0.25
RETRY_SECONDS = 0.1
FRESH_SECONDS = 1.0
MAX_COMMIT_DEADLINE = 30.0


class Deposed(Exception):
    """This term must end.

    Another coordinator has led, a record was changed outside gpuq, a commit is too large for etcd, or
    the state has been replaced.
    """


class Leadership:
    """One term as the leader: the campaign for it, its lease, and the commits that it allows."""

    def __init__(self, etcd: Etcd, key_names: Keys, address: str, listen_identity: str) -> None:
        """`listen_identity` names the boot, the network namespace and the listening address.

        etcd stores it as `seat`. A leader with the same identity must have exited, so its lead is
        taken at once.
        """
        self._etcd = etcd
        self._key_names = key_names
        self._listen_identity = listen_identity
        self._term = secrets.token_hex(8)
        self._claim = json.dumps(
            {"address": address, "seat": listen_identity, "term": self._term}
        ).encode()
        self._count = 0
        self._lease = 0
        self._renewed_at = 0.0
        self.revision = 0

    @property
    def silent_seconds(self) -> float:
        """How long ago this coordinator last renewed its lead."""
        return clock.now() - self._renewed_at

    @property
    def fresh(self) -> bool:
        """Whether this coordinator renewed its lead within the last second."""
        return self.silent_seconds < FRESH_SECONDS

    @property
    def lapsed(self) -> bool:
        """Whether this coordinator has been out of touch with etcd so long that another may lead."""
        # Twice the TTL, since an election in etcd can take several seconds, and renews every lease.
        return self.silent_seconds > 2 * LEADER_TTL

    async def campaign(
        self, on_leader: Callable[[str], None], free_space: Callable[[], Awaitable[None]]
    ) -> None:
        """Returns once this process leads. Meanwhile it reports the address of the one that does."""
        complained = False
        while True:
            try:
                await self._check_format()
                pairs = (await self._etcd.range(self._key_names.leader)).kvs
                holder = json.loads(pairs[0].value) if pairs else None
                if holder is not None and holder["seat"] != self._listen_identity:
                    on_leader(holder["address"])
                else:
                    on_leader("")
                    seen = pairs[0].mod_revision if pairs else 0
                    if await self._take([ops.has_revision(self._key_names.leader, seen)]):
                        return
                complained = False
            except EtcdError as error:
                if not complained:
                    log.warning("waiting for etcd: %s", error.details)
                complained = True
                if isinstance(error, FullError):
                    await free_space()
            await asyncio.sleep(RENEW_SECONDS)

    async def hold(self) -> None:
        """Renews the leader key until the lead is lost. A lapsed, unclaimed key is taken again."""
        while True:
            asked_at = clock.now()
            try:
                if await self._etcd.renew(self._lease):
                    self._renewed_at = asked_at
                else:
                    sequence = (await self._etcd.range(self._key_names.sequence)).kvs
                    if not (sequence and sequence[0].value.startswith(self._term.encode())):
                        raise Deposed("another coordinator has taken the lead")
                    unchanged = ops.has_revision(self._key_names.sequence, sequence[0].mod_revision)
                    await self._take([unchanged], first=False)
            except EtcdError as error:
                log.debug("the leader key was not renewed: %s", error.details)
            await asyncio.sleep(RENEW_SECONDS)

    async def prove(self) -> None:
        """Returns only if no other coordinator has led since this term began."""
        fence = [ops.has_value(self._key_names.leader, self._claim)]
        if not (await self._etcd.txn(fence, [], [])).succeeded:
            raise UnavailableError("this coordinator may no longer lead")

    async def resign(self) -> None:
        """Deletes the leader key, so that a standby need not wait for its lease to expire."""
        leader = self._key_names.leader
        try:
            async with asyncio.timeout(1):
                await self._etcd.txn([ops.has_value(leader, self._claim)], [ops.delete(leader)], [])
        except (EtcdError, TimeoutError):
            log.warning("could not hand over the lead, since etcd does not answer")

    async def commit(self, compares: list[Any], writes: list[Any]) -> int:
        """Applies a transaction exactly once, however long etcd is away.

        Returns its revision, once it is on etcd's disk.
        """
        key_names = self._key_names
        deadline = ops.DEADLINE
        before, after = self._sequence(0), self._sequence(1)
        fence = [
            ops.has_value(key_names.leader, self._claim),
            ops.has_value(key_names.sequence, before),
        ]
        writes = [*writes, ops.put(key_names.sequence, after)]
        look = [ops.get(key_names.sequence), ops.get(key_names.leader)]
        while True:
            try:
                answer = await self._etcd.txn([*fence, *compares], writes, look, deadline)
                is_applied = answer.succeeded or ops.value_of(answer.responses[0]) == after
                if is_applied and self._etcd.answers_before_writing:
                    # A linearizable read waits for the log. If etcd has been restarted meanwhile, the
                    # read also shows whether the write has been lost.
                    reads = await self._etcd.txn([], look, [], deadline)
                    if ops.value_of(reads.responses[0]) == before:
                        continue
                    answer = etcdrpc.TxnResponse(responses=reads.responses)
            except TooLargeError as error:
                raise Deposed(f"etcd will never take this commit: {error.details}") from error
            except EtcdError as error:
                if deadline == ops.DEADLINE:
                    log.warning("a commit waits for etcd: %s", error.details)
                deadline = min(deadline * 1.1, MAX_COMMIT_DEADLINE)
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if answer.succeeded:
                return self._advance(answer.header.revision)
            sequence, leader = (ops.value_of(response) for response in answer.responses)
            if sequence == after:
                return self._advance(answer.responses[0].response_range.kvs[0].mod_revision)
            if sequence != before or leader:
                mine = leader == self._claim
                raise Deposed("a record changed outside gpuq" if mine else "another leads now")
            await asyncio.sleep(RETRY_SECONDS)  # The key lapsed, and hold() is taking it again.

    def _advance(self, revision: int) -> int:
        self._count += 1
        self.revision = revision
        return revision

    def _sequence(self, ahead: int) -> bytes:
        return f"{self._term}/{self._count + ahead}".encode()

    async def _take(self, compares: list[Any], *, first: bool = True) -> bool:
        asked_at = clock.now()
        lease = await self._etcd.grant(LEADER_TTL)
        writes = [ops.put(self._key_names.leader, self._claim, lease)]
        if first:
            writes.append(ops.put(self._key_names.sequence, self._sequence(0)))
        answer = await self._etcd.txn(compares, writes, [])
        if answer.succeeded:
            self._lease = lease
            self._renewed_at = asked_at
            self.revision = answer.header.revision
        return bool(answer.succeeded)

    async def _check_format(self) -> None:
        pairs = (await self._etcd.range(self._key_names.format)).kvs
        if pairs and pairs[0].value not in (b"%d" % each for each in READABLE_FORMATS):
            raise StateError(
                f"etcd holds gpuq's state in format {pairs[0].value.decode(errors='replace')}, "
                f"and this release reads formats up to {FORMAT}; upgrade gpuqctl"
            )
