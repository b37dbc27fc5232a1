"""Keeps etcd within its quota, and gets it working again if it has filled up all the same."""

import asyncio
import logging
import os
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from pyetcd import etcdrpc

from gpuq_coordinator.etcd.client import CompactedError, Etcd, EtcdError
from gpuq_host import clock
from gpuq_sdk.contract.machines import etcd_releases
from gpuq_sdk.contract.units import format_size
from gpuq_sdk.errors import LimitError

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
COMPACT_SECONDS = 60.0
SHRINK_SECONDS = 15.0
SUBMIT_SHARE = 0.8
SLOW_DEADLINE = 60.0
REMEDY = "delete finished jobs with `gpuqctl rm`, or raise the quota and --etcd-quota"


class Quota:
    """Watches etcd's size, refuses submits before it is full, and compacts and defragments it."""

    def __init__(self, etcd: Etcd, limit: int, copy_file: Path) -> None:
        self._etcd = etcd
        self.limit = limit
        self._copy_file = copy_file
        self.size = 0
        self._compaction_mark = (clock.now(), 0)
        self._last_shrink = (0.0, 0)
        self._recent_submit_bytes = deque([0], maxlen=2)
        self._has_refused_submit = False
        self._is_shrinking = asyncio.Lock()

    def check_room(self, incoming: int = 0) -> None:
        """Raises LimitError if a submit would leave too little of etcd's quota for jobs' results."""
        # A burst of submits could fill etcd between two checks of its size. So the recent ones are
        # added, twice over, since a record takes more room in etcd than its own bytes.
        if self.size + 2 * (sum(self._recent_submit_bytes) + incoming) > self.limit * SUBMIT_SHARE:
            self._has_refused_submit = True
            raise LimitError(
                f"etcd holds {format_size(self.size)} of its {format_size(self.limit)} quota; {REMEDY}"
            )
        self._recent_submit_bytes[-1] += incoming

    async def run(self) -> None:
        while True:
            await self.free_space()
            await asyncio.sleep(CHECK_SECONDS)

    async def free_space(self) -> None:
        try:
            await self._check()
        except EtcdError as error:
            log.debug("etcd's upkeep has to wait: %s", error.details)
        except OSError as error:
            log.warning("etcd is not defragmented, since it cannot be copied first: %s", error)
            self._last_shrink = clock.now(), 0

    async def purge(self) -> bool:
        """Removes old versions of records from etcd's database, and returns whether it could."""
        try:
            await self._shrink((await self._etcd.status()).header.revision)
        except (EtcdError, OSError) as error:
            log.warning("etcd may hold old secrets in plain text until the next start: %s", error)
            return False
        return True

    async def _check(self) -> None:
        status = await self._etcd.status()
        self.size = status.dbSize
        revision = status.header.revision
        now = clock.now()
        self._recent_submit_bytes.append(0)
        is_nearly_full = (
            self._has_refused_submit or self.size > self.limit * SUBMIT_SHARE
        ) and revision != self._last_shrink[1]
        if is_nearly_full or await self._alarms(status):
            if now - self._last_shrink[0] > SHRINK_SECONDS:
                self._has_refused_submit = False
                await self._shrink(revision)
        elif now - self._compaction_mark[0] > COMPACT_SECONDS:
            # A minute of history stays, for reads that page through one revision.
            older, self._compaction_mark = self._compaction_mark[1], (now, revision)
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
        with suppress(CompactedError):
            await self._etcd.call("kv", "Compact", request, SLOW_DEADLINE)

    async def _shrink(self, revision: int) -> None:
        async with self._is_shrinking:
            log.info("compacting and defragmenting etcd")
            await self._compact_and_defragment(revision)

    async def _compact_and_defragment(self, revision: int) -> None:
        await self._compact(revision)
        # One member at a time: each stalls while it is defragmented.
        for member in list(self._etcd.members):
            await self._etcd.status(member)
            if etcd_releases.has_unsafe_defragmentation(member.release):
                await self._copy(member)
            request = etcdrpc.DefragmentRequest()
            await self._etcd.call("maintenance", "Defragment", request, SLOW_DEADLINE, only=member)
            self._copy_file.unlink(missing_ok=True)
        for alarm in await self._alarms():
            disarm = etcdrpc.AlarmRequest(
                action=etcdrpc.AlarmRequest.DEACTIVATE, memberID=alarm.memberID, alarm=alarm.alarm
            )
            await self._etcd.call("maintenance", "Alarm", disarm)
        self._last_shrink = clock.now(), revision

    async def _copy(self, member: Any) -> None:
        """Writes a snapshot that `etcdctl snapshot restore` reads."""
        self._copy_file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        partial = self._copy_file.with_suffix(".partial")
        partial.touch(0o600)
        try:
            with partial.open("wb") as file:
                request = etcdrpc.SnapshotRequest()
                async for part in member.maintenance.Snapshot(request, timeout=SLOW_DEADLINE):
                    file.write(part.blob)
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
            partial.replace(self._copy_file)
        except grpc.aio.AioRpcError as error:
            raise EtcdError(f"{member.address}: {error.details()}") from None
        finally:
            partial.unlink(missing_ok=True)
