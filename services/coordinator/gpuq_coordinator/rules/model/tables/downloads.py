"""The snapshots that someone is reading. They stay in the store, even if they are replaced meanwhile."""

from dataclasses import dataclass

from gpuq_sdk.contract.limits import URL_SECONDS
from gpuq_sdk.errors import LimitError
from gpuq_sdk.v1.job_pb2 import Snapshot

MAX_DOWNLOADS = 10_000


@dataclass
class Download:
    """The snapshots of one area that a reader has pinned."""

    area: str
    snapshots: list[Snapshot]
    expires_at: float = 0

    def has(self, snapshot_id: str) -> bool:
        return any(each.id == snapshot_id for each in self.snapshots)


class DownloadTable(dict[str, Download]):
    """The downloads by the ids that their readers chose. They are not stored in etcd."""

    def pin(self, download_id: str, download: Download, now: float) -> None:
        """A pin lasts as long as a signed URL does, unless it is repeated."""
        if download_id not in self and len(self) >= MAX_DOWNLOADS:
            raise LimitError(f"{MAX_DOWNLOADS:,} downloads are under way; try again later")
        download.expires_at = now + URL_SECONDS
        self[download_id] = download

    def expire(self, now: float) -> None:
        for download_id in [i for i, download in self.items() if download.expires_at <= now]:
            del self[download_id]

    def pinned_in(self, area: str) -> list[Snapshot]:
        return [s for each in self.values() if each.area == area for s in each.snapshots]
