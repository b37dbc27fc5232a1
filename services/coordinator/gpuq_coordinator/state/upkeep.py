"""Keeps etcd within its quota: it compacts history, and finds the way back when etcd is full."""

import asyncio
import logging
from collections import deque
from typing import Any

from pyetcd import etcdrpc

from gpuq_coordinator import clock
from gpuq_coordinator.state.etcd import Etcd, EtcdError
from gpuq_sdk.errors import LimitError
from gpuq_sdk.units import format_size

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
COMPACT_SECONDS = 60.0
SHRINK_SECONDS = 15.0
SUBMIT_SHARE = 0.8
SLOW_DEADLINE = 60.0


class Upkeep:
    def __init__(self, etcd: Etcd, quota: int) -> None:
        self._etcd, self.quota = etcd, quota
        self.size = 0
        self._marked = (clock.now(), 0)
        self._shrunk = (0.0, 0)
        self._accepted = deque([0], maxlen=2)
        self._refused = False

    def check_room(self, incoming: int = 0) -> None:
        """Submits stop before etcd is full, so that results always fit."""
        # A burst can fill etcd between two looks at it, and takes more there than its own size.
        if self.size + 2 * (sum(self._accepted) + incoming) > self.quota * SUBMIT_SHARE:
            self._refused = True
            raise LimitError(
                f"etcd holds {format_size(self.size)} of its {format_size(self.quota)} quota; "
                "delete finished jobs with `gpuqctl rm`, or raise the quota and --etcd-quota"
            )
        self._accepted[-1] += incoming

    async def run(self) -> None:
        while True:
            await self.free_space()
            await asyncio.sleep(CHECK_SECONDS)

    async def free_space(self) -> None:
        try:
            await self._check()
        except EtcdError as error:
            log.debug("etcd's upkeep has to wait: %s", error.details)

    async def _check(self) -> None:
        status = await self._etcd.call("maintenance", "Status", etcdrpc.StatusRequest())
        self.size, revision, now = status.dbSize, status.header.revision, clock.now()
        self._accepted.append(0)
        crowded = (
            self._refused or self.size > self.quota * SUBMIT_SHARE
        ) and revision != self._shrunk[1]
        if crowded or await self._alarms(status):
            if now - self._shrunk[0] > SHRINK_SECONDS:
                self._refused = False
                await self._shrink(revision)
        elif now - self._marked[0] > COMPACT_SECONDS:
            # A minute of history stays, for reads that page through one revision.
            older, self._marked = self._marked[1], (now, revision)
            if 0 < older < revision:
                await self._compact(older)

    async def _alarms(self, status: Any = None) -> list[Any]:
        # Listing alarms is a write to etcd's log, so it is done only when the status has errors.
        if status is not None and b"NOSPACE" not in status.SerializeToString():
            return []
        request = etcdrpc.AlarmRequest(action=etcdrpc.AlarmRequest.GET)
        alarms = (await self._etcd.call("maintenance", "Alarm", request)).alarms
        return [alarm for alarm in alarms if alarm.alarm == etcdrpc.NOSPACE]

    async def _compact(self, revision: int) -> None:
        request = etcdrpc.CompactionRequest(revision=revision, physical=True)
        try:
            await self._etcd.call("kv", "Compact", request, SLOW_DEADLINE)
        except EtcdError as error:
            if "compacted" not in error.details:
                raise

    async def _shrink(self, revision: int) -> None:
        log.warning("etcd holds %s; compacting and defragmenting it", format_size(self.size))
        await self._compact(revision)
        # One member at a time: each stalls while it is defragmented.
        for member in list(self._etcd.members):
            request = etcdrpc.DefragmentRequest()
            await self._etcd.call("maintenance", "Defragment", request, SLOW_DEADLINE, only=member)
        for alarm in await self._alarms():
            disarm = etcdrpc.AlarmRequest(
                action=etcdrpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=alarm.alarm
            )
            await self._etcd.call("maintenance", "Alarm", disarm)
        self._shrunk = clock.now(), revision
