"""Where each record lives in etcd."""

from google.protobuf.message import Message

from gpuq_coordinator.rules.model.records import Table
from gpuq_sdk.v1 import records_pb2 as records
from gpuq_sdk.v1.fleet_pb2 import Node

RECORDS: dict[Table, type[Message]] = {
    Table.JOBS: records.JobRecord,
    Table.SUBMISSIONS: records.SubmissionRecord,
    Table.REQUESTS: records.RequestRecord,
    Table.INPUTS: records.InputRecord,
    Table.TRASH: records.TrashRecord,
    Table.WORKERS: records.WorkerRecord,
    Table.TARGETS: records.TargetRecord,
    Table.TOKENS: records.TokenRecord,
    Table.SECRETS: records.SecretRecord,
    Table.EXPORTS: records.ExportRecord,
    Table.RECEIVERS: records.SecretRecord,
    Table.OUTBOX: records.NoticeRecord,
    Table.POOLS: records.PoolRecord,
    Table.RENTALS: records.RentalRecord,
    Table.NODES: Node,
    Table.LEDGER: records.JobRecord,
    Table.CLUSTER: records.ClusterRecord,
}

BLOCK = 500
"""How many job ids one BlockRecord covers."""


class Keys:
    """The keys of one cluster, which all start with its prefix."""

    def __init__(self, prefix: str) -> None:
        self.format = f"/{prefix}/format".encode()
        self.root = f"/{prefix}/v1/".encode()
        self.leader = f"/{prefix}/live/leader".encode()
        self.sequence = f"/{prefix}/live/sequence".encode()
        self.alive = f"/{prefix}/live/workers/".encode()
        self.finished = self.root + b"finished/"
        """Finished jobs have a table of their own, so that a start need not read them."""
        self.blocks = f"/{prefix}/blocks/".encode()

    def block_of(self, job_id: int) -> bytes:
        return self.blocks + b"%012d" % (job_id // BLOCK)

    def table(self, table: Table) -> bytes:
        return self.root + table.value.encode() + b"/"

    def key(self, table: Table, name: int | str) -> bytes:
        return self.table(table) + (b"%012d" % name if isinstance(name, int) else name.encode())

    def job(self, job_id: int, *, finished: bool) -> bytes:
        return self.finished + b"%012d" % job_id if finished else self.key(Table.JOBS, job_id)
