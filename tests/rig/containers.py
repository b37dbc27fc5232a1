"""A podman, a docker and a registry of a test's own, and images made from this machine's programs."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpuq_host.supervision import Part
from tests.rig.gpus import uuid
from tests.rig.rig import Processes, free_port, is_listening, until

PATH = f"{os.environ['PATH']}:/usr/sbin"
IMAGE = "localhost/trainer:v1"
_LEFT_OUT = re.compile(r"/(site-packages|test|idlelib|tkinter|__pycache__|config-3[^/]*)(/|$)")


def need(*programs):
    found = [shutil.which(name, path=PATH) for name in programs]
    if os.geteuid() != 0 or not all(found):
        pytest.skip(f"needs root, and {', '.join(programs)}")
    return found


def build_image(file, with_python=True):
    """Writes a root file system with busybox, this Python under the name python3, and no pip."""
    (busybox,) = need("busybox")
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    programs = [python, *(library / "lib-dynload").glob("*.so")] if with_python else []
    linked = subprocess.run(["ldd", busybox, *programs], capture_output=True, text=True)
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    with tarfile.open(file, "w", dereference=True) as archive:
        for path in {*re.findall(r"(/\S+) \(0x", linked.stdout), *map(str, programs[:1])}:
            archive.add(path, os.path.normpath(path))
        if with_python:
            archive.add(library, filter=lambda each: None if _LEFT_OUT.search(each.name) else each)
        archive.add(busybox, "bin/busybox")
        links = {f"bin/{name}": "busybox" for name in applets if name != "busybox"}
        for name, target in (links | {"bin/python3": str(python)}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
        for name in ("tmp", "root"):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(entry)
    return file


class Engine(Processes):
    """`variables` make a worker use it."""

    def __init__(self, folder, name, registry_port=0):
        super().__init__(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.name, self.variables = name, {"GPUQ_CONTAINERS": name}
        if name == "podman":
            self._set_up_podman(registry_port)
        else:
            self._start_docker()

    def _set_up_podman(self, registry_port):
        need("podman", "runc")
        folder = self.folder
        # podman refuses a long path for its sockets.
        self._short = Path(f"/tmp/gpuq-{self.mark}")
        files = {
            "CONTAINERS_CONF": '[engine]\ncgroup_manager="cgroupfs"\nruntime="runc"\n'
            f'events_logger="none"\nlock_type="file"\ntmp_dir="{self._short}/tmp"\n',
            "CONTAINERS_STORAGE_CONF": '[storage]\ndriver="overlay"\n'
            f'runroot="{self._short}/run"\ngraphroot="{folder}/graph"\n',
            "CONTAINERS_REGISTRIES_CONF": f'[[registry]]\nlocation="127.0.0.1:{registry_port}"\n'
            "insecure=true\n",
        }
        for variable, text in files.items():
            (folder / variable).write_text(text)
            self.variables[variable] = str(folder / variable)

    def _start_docker(self):
        dockerd, _ = need("dockerd", "docker")
        self._short = short = Path(f"/tmp/gpuq-{self.mark}")
        short.mkdir()
        self.variables["DOCKER_HOST"] = host = f"unix://{short}/socket"
        (self.folder / "daemon.json").write_text("{}")
        flags = [f"--data-root={self.folder}/data", f"--exec-root={short}", f"--host={host}"]
        flags += [f"--pidfile={short}/pid", f"--config-file={self.folder}/daemon.json"]
        flags += ["--iptables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"]
        self.start(Part("dockerd", [dockerd, *flags], {"PATH": PATH}))
        until(lambda: self.run("ps", check=False).returncode == 0)

    def run(self, *arguments, check=True):
        command = [self.name, *map(str, arguments)]
        env = self.env | self.variables
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert not (check and done.returncode), done.stderr
        return done

    def load(self, file, name=IMAGE):
        self.run(
            "import", "--change=ENV FROM_IMAGE=yes", '--change=ENTRYPOINT ["false"]', file, name
        )

    def containers(self):
        return self.run("ps", "--all", "--quiet").stdout.split()

    def close(self):
        if left := self.containers():
            self.run("rm", "--force", *left)
        if self.name == "docker":
            self.terminate("dockerd")
        mounts = (line.split()[1] for line in Path("/proc/mounts").read_text().splitlines())
        for mount in [m for m in mounts if m.startswith((f"{self.folder}/", f"{self._short}/"))][
            ::-1
        ]:
            subprocess.run(["umount", "--lazy", mount], check=False)
        shutil.rmtree(self._short, ignore_errors=True)
        super().close()


class Registry(Processes):
    """Docker's own registry, on loopback. It is not started until resume() is called."""

    def __init__(self, folder):
        super().__init__(folder)
        (program,) = need("docker-registry")
        folder.mkdir(parents=True)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        storage = {"filesystem": {"rootdirectory": str(folder / "data")}}
        settings = {"version": "0.1", "storage": storage, "http": {"addr": self.address}}
        (folder / "settings.yml").write_text(json.dumps(settings))
        self._part = Part("registry", [program, "serve", str(folder / "settings.yml")])

    def resume(self):
        self.start(self._part)
        until(lambda: is_listening(self.port))


@contextmanager
def stand_in_devices(count):
    """Describes the stand-in GPUs to podman, each as a device /dev/gpuN."""
    devices = [
        {
            "name": uuid(index),
            "containerEdits": {
                "deviceNodes": [{"path": f"/dev/gpu{index}", "hostPath": "/dev/zero"}]
            },
        }
        for index in range(count)
    ]
    # podman reads only this folder and /etc/cdi.
    (folder := Path("/var/run/cdi")).mkdir(exist_ok=True)
    file = folder / "gpuq-stand-in.json"
    file.write_text(
        json.dumps({"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices})
    )
    try:
        yield
    finally:
        file.unlink()
