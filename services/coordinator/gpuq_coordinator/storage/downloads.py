"""The snapshots that someone is reading, which stay in the store although they have been replaced."""

from dataclasses import dataclass

from gpuq_coordinator import clock
from gpuq_coordinator.storage.store import URL_SECONDS
from gpuq_sdk.errors import LimitError
from gpuq_sdk.v1.job_pb2 import Snapshot

MAX_DOWNLOADS = 10_000


@dataclass
class Download:
    area: str
    snapshots: list[Snapshot]
    expires_at: float = 0

    def has(self, snapshot_id: str) -> bool:
        return any(each.id == snapshot_id for each in self.snapshots)


class Downloads:
    """Pin inside the engine, in the rule that finds the snapshot, so that no delete comes between."""

    def __init__(self) -> None:
        self._by_id: dict[str, Download] = {}

    def get(self, download_id: str) -> Download | None:
        return self._by_id.get(download_id)

    def pin(self, download_id: str, download: Download) -> None:
        """It lasts as long as a signed URL does, unless it is repeated."""
        if download_id not in self._by_id and len(self._by_id) >= MAX_DOWNLOADS:
            raise LimitError(f"{MAX_DOWNLOADS:,} downloads are under way; try again later")
        download.expires_at = clock.now() + URL_SECONDS
        self._by_id[download_id] = download

    def end(self, download_id: str) -> None:
        self._by_id.pop(download_id, None)

    def expire(self) -> None:
        now = clock.now()
        self._by_id = {i: each for i, each in self._by_id.items() if each.expires_at > now}

    def areas(self) -> set[str]:
        return {each.area for each in self._by_id.values()}

    def pinned_in(self, area: str) -> list[Snapshot]:
        return [s for each in self._by_id.values() if each.area == area for s in each.snapshots]
