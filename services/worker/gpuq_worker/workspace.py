"""Lays out a job's folder, and works out its command and environment. It blocks."""

import os
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from gpuq_sdk.contract import WORKDIR
from gpuq_sdk.errors import DamagedError, GpuqError
from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.reader import Reader
from gpuq_sdk.snapshot.remote import Remote
from gpuq_sdk.snapshot.restore import restore
from gpuq_sdk.snapshot.writer import Stored
from gpuq_sdk.v1.job_pb2 import Script, Snapshot
from gpuq_sdk.v1.snapshot_service_pb2 import Scope
from gpuq_sdk.v1.worker_service_pb2 import Fence, Launch
from gpuq_worker import environments, inputs
from gpuq_worker.site import Site


class RestoreError(GpuqError):
    """The job has checkpoints, and none of them is whole."""


class Workspace:
    def __init__(self, site: Site, fence: Fence) -> None:
        self._site, self._fence, self._scope = site, fence, Scope(fence=fence)
        self.folder = site.attempts / f"{fence.job_id}.{fence.generation}"
        self.work, self.log = self.folder / "work", self.folder / "log"
        self.save_lock = self.folder / "save.lock"
        self.job_dir = site.node.jobs / str(fence.job_id)
        """Where the keeper puts `work` while the job runs."""
        self.restored: Stored | None = None
        self.damaged: list[str] = []
        self.uses = ExitStack()
        """Keeps the job's inputs and environment in the cache."""
        self._venv: Path | None = None

    @staticmethod
    def needs_transfers(launch: Launch) -> bool:
        return bool(launch.checkpoints or launch.inputs or launch.spec.requirements)

    def prepare(self, launch: Launch, remote: Remote) -> None:
        spec = launch.spec
        self._site.folders.take(self.folder)
        if WORKDIR in launch.inputs:
            cached = self._input(launch.inputs[WORKDIR], remote)
            self._site.cache.make_room(launch.inputs[WORKDIR].bytes)
            self._copy_workdir(cached)
        if launch.checkpoints:
            self._restore(launch, remote)
        for name, snapshot in launch.inputs.items():
            if name != WORKDIR and snapshot.id:
                (self.work / "input" / name).symlink_to(self._input(snapshot, remote, name))
            elif name != WORKDIR:
                (self.work / "input" / name).mkdir()
        if spec.HasField("script"):
            file = self.work / spec.script.name
            file.parent.mkdir(parents=True, exist_ok=True)
            remove_tree(file)
            file.write_bytes(spec.script.content)
            file.chmod(0o755)
        if spec.requirements:
            python = self._site.python
            build = partial(environments.build, spec.requirements, python, self.log)
            key = environments.key(spec.requirements, python)
            self._venv = self._site.cache.get(key, 0, build, remote.check, self.uses)
        remote.end_downloads()

    def command(self, launch: Launch) -> list[str]:
        spec = launch.spec
        return [*(_interpreter(spec.script) if spec.HasField("script") else ()), *spec.command]

    def environment(self, launch: Launch) -> dict[str, str]:
        spec = launch.spec
        env = self._site.job_env | {"PYTHONUNBUFFERED": "1", "PWD": str(self.job_dir)}
        env |= {**spec.env, **spec.secrets}
        if self._venv is not None:
            env |= {"VIRTUAL_ENV": str(self._venv), "PATH": f"{self._venv}/bin:{env['PATH']}"}
        if spec.dataset_ref:
            env["GPUQ_DATASET_REF"] = spec.dataset_ref
        for name, value in launch.params.items():
            env[f"GPUQ_PARAM_{name.upper()}"] = value
        return env | {
            "CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in launch.gpus),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "GPUQ_JOB_ID": str(self._fence.job_id),
            "GPUQ_ATTEMPT": str(self._fence.generation),
            "GPUQ_WORKER": self._site.name,
            "GPUQ_OUTPUT_DIR": f"{self.job_dir}/output",
            "GPUQ_INPUT_DIR": f"{self.job_dir}/input",
            "GPUQ_RESUMED": "1" if self.restored else "0",
            "GPUQ_SAVE_LOCK": str(self.save_lock),
        }

    def _restore(self, launch: Launch, remote: Remote) -> None:
        """An unreachable store is waited for. Only damage leads on to the checkpoint before."""
        output, last_damage = self.work / "output", None
        for snapshot in launch.checkpoints:
            self._site.cache.make_room(snapshot.bytes)
            try:
                reader = Reader(snapshot, remote.download(self._scope, snapshot.id))
                restore(reader, output)
            except DamagedError as damage:
                self.damaged.append(snapshot.id)
                last_damage = damage
                remove_tree(output)
                output.mkdir()
            else:
                self.restored = Stored(snapshot, reader.manifest)
                return
        if last_damage is not None:
            raise RestoreError(
                f"none of its checkpoints is whole ({last_damage}); mend the store and retry, or "
                f"run `gpuqctl retry --fresh {self._fence.job_id}`"
            )

    def _input(self, snapshot: Snapshot, remote: Remote, name: str = "workdir") -> Path:
        try:
            return inputs.fetch(self._site.cache, remote, self._scope, snapshot, self.uses)
        except DamagedError as damage:
            self.damaged.append(snapshot.id)
            raise DamagedError(
                f"its input {name} is damaged in the store ({damage}); submit again"
            ) from None

    def _copy_workdir(self, source: Path) -> None:
        def copy(old: str, new: str) -> None:
            shutil.copy2(old, new)
            os.chmod(new, os.stat(new).st_mode | 0o200)

        def reserved(folder: str, names: list[str]) -> list[str]:
            return ["input", "output"] if folder == str(source) else []

        shutil.copytree(source, self.work, True, reserved, copy, dirs_exist_ok=True)
        for folder, _, _ in os.walk(self.work):
            os.chmod(folder, os.stat(folder).st_mode | 0o700)


def _interpreter(script: Script) -> list[str]:
    """What runs a script, followed by its path."""
    path = f"./{script.name}"
    if script.content.startswith(b"\x7fELF"):
        return [path]
    line = script.content.partition(b"\n")[0]
    # Read here rather than by the kernel, so that a missing interpreter can be named.
    if line.startswith(b"#!") and (words := os.fsdecode(line[2:]).split()):
        return [*words, path] if words[1:2] != ["-S"] else [path]
    return ["python" if script.name.lower().endswith(".py") else "bash", path]
