"""Turns a command into an Order, which is the request that the keeper carries out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper.confinement import Confinement
from gpuq_worker.keeper.run import Order
from gpuq_worker.keeper.visits import Visit
from gpuq_worker.node.gpu import cuda_name
from gpuq_worker.runtime.container_files import ContainerFiles


class Runtime:
    """Runs commands as plain processes of the node. container.py has the other way."""

    def make_order(self, command: "Command", base: Order, limits: Confinement | None) -> Order:
        """Returns `base`, which has the attempt's folder, log and locks, with the command filled in."""
        return replace(
            base,
            command=list(command.arguments),
            env=dict(command.variables),
            paths=list(command.paths),
            confinement=vars(limits) if limits else {},
        )

    def make_visit(self, command: "Command", base: Visit) -> Visit:
        """The same for a user's command that is to run beside the job."""
        return replace(base, command=list(command.arguments), env=dict(command.variables))

    def cuda_names(self, gpus: Sequence[Gpu], *, by_uuid: bool) -> list[str]:
        return [cuda_name(gpu, by_uuid=by_uuid) for gpu in gpus]

    def root(self) -> str | None:
        """What to put before the job's absolute paths to reach them, or None if that is not known yet."""
        return ""

    def first_process(self) -> int | None:
        """The id of the process that the job's descend from, if that is not the keeper."""
        return None

    def own_files(self) -> ContainerFiles | None:
        """The file system that the commands have to themselves, if they have one."""
        return None


ON_NODE = Runtime()


@dataclass(frozen=True)
class Command:
    """A program to run in the job's folder."""

    arguments: Sequence[str]
    variables: Mapping[str, str]
    runtime: Runtime = ON_NODE
    paths: Sequence[str] = ()
    """The paths at which it is to see that folder, if those are not the folder's own."""
    writable: Sequence[Path] = ()
    """What it may write to beside the job's own places, if the job is confined."""
    may_be_entered: bool = True
