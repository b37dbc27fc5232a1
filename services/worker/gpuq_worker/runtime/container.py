"""Runs an attempt's commands in one container, which is started anew for each.

So what --setup installs is still there for the job. A command and its variables reach the container
in a script that deletes its own text. No secret is then on a command line or in the tool's records.
"""

import csv
import io
import json
import os
import secrets
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

from gpuq_sdk.contract.limits import VARIABLE_NAME
from gpuq_sdk.files import write_private
from gpuq_sdk.v1.fleet_pb2 import Gpu
from gpuq_worker.keeper import visits
from gpuq_worker.keeper.confinement import Confinement
from gpuq_worker.keeper.container import COMMAND, STATUS, Container
from gpuq_worker.keeper.run import Order
from gpuq_worker.node.python.interpreter import inherited
from gpuq_worker.node.state_folder import Node, ram_bytes
from gpuq_worker.runtime.container_files import ContainerFiles
from gpuq_worker.runtime.process import ON_NODE, Command, Runtime
from gpuq_worker.runtime.tools import ContainerTool
from gpuq_worker.threads import blocking

FOLDER = "container"
"""The container's own folder, in the attempt's."""
SCRIPTS = f"{FOLDER}/scripts"
"""The part of it that the container writes to."""
_RECORD = "record"
# sh reads all that is in braces before it runs any of it.
_FIRST_PROCESS = """{{
: > "$0"
: > {status}
exec 2> /dev/null
({script} 2>&1)
status=$?
echo $status > {status}
while kill -0 -1; do sleep 0.02; done
exit $status
}}
"""


class ContainerRuntime(Runtime):
    """The container of one attempt, or of one kept folder."""

    def __init__(self, container: Container, attempt_folder: Path) -> None:
        self._container = container
        self._folder = Path(container.folder)
        self._own_folder = attempt_folder / FOLDER

    @classmethod
    def create(
        cls,
        tool: ContainerTool,
        image: str,
        attempt_folder: Path,
        job_folder: tuple[Path, Path],
        paths: Sequence[str],
        mounts: Mapping[Path, bool],
        gpus: Sequence[Gpu],
    ) -> Self:
        """`job_folder` is where the job's files lie now, and where they do while a command runs.

        It sees them at `paths` too.
        `mounts` are the other folders that it shares with the node, each with whether it is read-only.
        """
        folder = attempt_folder / FOLDER
        scripts = attempt_folder / SCRIPTS
        scripts.mkdir(parents=True, exist_ok=True)
        container = Container(tool.program, f"gpuq-{secrets.token_hex(8)}", str(scripts))
        write_private(folder / _RECORD, json.dumps(asdict(container)))
        flags = tool.flags(container.name, gpus, shared_memory=ram_bytes())
        flags += (_mount(path, path, is_read_only) for path, is_read_only in mounts.items())
        runtime = cls(container, attempt_folder)
        files = runtime.own_files()
        present, running = job_folder
        files.point_at(present)  # The tool wants to see the source of a mount now.
        targets = dict.fromkeys([running, *map(Path, paths)])
        flags += (_mount(files.job_link, target, is_read_only=False) for target in targets)
        tool.run("create", *flags, "--entrypoint=sh", "--", image, str(scripts / COMMAND))
        files.point_at(running)
        return runtime

    def make_order(self, command: Command, base: Order, limits: Confinement | None) -> Order:
        """A container confines its commands itself."""
        status = self._folder / STATUS
        status.unlink(missing_ok=True)
        text = _FIRST_PROCESS.format(script=_script(command), status=shlex.quote(str(status)))
        _write(self._folder / COMMAND, text)
        start = [self._container.runtime, "start", "--attach", "--", self._container.name]
        return replace(base, command=start, env=inherited(), container=asdict(self._container))

    def make_visit(self, command: Command, base: visits.Visit) -> visits.Visit:
        file = self._folder / base.id
        command = replace(command, variables={**command.variables, visits.JOB_PID: "1"})
        _write(file, f'{{\n: > "$0"\n{_script(command)}\n}}\n')
        flags = ["--interactive", f"--env={visits.MARK}={base.id}"]
        if len(base.streams) == 1:
            # By default the tool keeps Ctrl-P for itself, which shells use for their history.
            flags += ["--tty", "--detach-keys=ctrl-@,ctrl-@,ctrl-@"]
        enter = [self._container.runtime, "exec", *flags, "--", self._container.name]
        return replace(base, command=[*enter, "sh", str(file)], env=inherited())

    def cuda_names(self, gpus: Sequence[Gpu], *, by_uuid: bool) -> list[str]:
        """A container has only the job's GPUs, so they are numbered from 0."""
        numbered = [Gpu(index=i, uuid=gpu.uuid) for i, gpu in enumerate(gpus)]
        return super().cuda_names(numbered, by_uuid=False)

    def root(self) -> str | None:
        first = self._container.has_started() and self._container.first_process()
        return f"/proc/{first.pid}/root" if first else None

    def first_process(self) -> int | None:
        first = self._container.first_process()
        return first.pid if first else None

    def own_files(self) -> ContainerFiles:
        program = self._container.runtime
        tool = ContainerTool(os.path.basename(program), program)
        return ContainerFiles(tool, self._container.name, self._own_folder / "job")

    def close(self, left_containers: Path) -> None:
        if not self._container.remove():
            with suppress(OSError):
                left_containers.mkdir(exist_ok=True)
                (left_containers / self._container.name).touch()
        # A script that has never run still holds the job's secrets, and the folder may be kept.
        with suppress(OSError):
            for file in filter(Path.is_file, {*self._folder.iterdir(), self._own_folder / _RECORD}):
                file.unlink()


def left_in(attempt_folder: Path) -> Runtime:
    """The runtime that the attempt's commands last had, even under an earlier process of the worker."""
    try:
        record = json.loads((attempt_folder / FOLDER / _RECORD).read_text())
        return ContainerRuntime(Container(**record), attempt_folder)
    except (OSError, ValueError):
        return ON_NODE


async def remove_from(attempt_folder: Path, node: Node) -> None:
    """Removes the attempt's container, if it has one. A create that has failed may have left one."""
    if isinstance(runtime := left_in(attempt_folder), ContainerRuntime):
        await blocking(runtime.close, node.left_containers)


def _script(command: Command) -> str:
    variables = command.variables
    exports = [f"{n}={shlex.quote(v)}" for n, v in variables.items() if VARIABLE_NAME.fullmatch(n)]
    enter = f"cd {shlex.quote(variables['GPUQ_INPUT_DIR'])}/.."
    return f"{enter} && export {' '.join(exports)} && exec {shlex.join(command.arguments)}"


def _write(file: Path, script: str) -> None:
    """The file is made anew, since the container may have put a link in its place."""
    file.unlink(missing_ok=True)
    with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as opened:
        opened.write(os.fsencode(script))


def _mount(source: Path, target: Path, is_read_only: bool) -> str:
    """The tools read this flag as a line of CSV, so a path may hold a comma."""
    fields = ["type=bind", f"source={source}", f"target={target}"]
    csv.writer(line := io.StringIO()).writerow(
        [*fields, "readonly=true"] if is_read_only else fields
    )
    return f"--mount={line.getvalue().strip()}"
