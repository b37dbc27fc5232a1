"""Users' projects, packages and a package index, all made on this machine."""

import io
import json
import subprocess
import sys
import tarfile
import threading
import zipfile
from contextlib import suppress
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from uv import find_uv_bin

# A build backend that lives in the project, so that no test needs setuptools from a real index.
BACKEND = """
import os, tomllib, zipfile

def build(folder, editable):
    project = tomllib.load(open("pyproject.toml", "rb"))["project"]
    name, info = project["name"], project["name"] + "-1.dist-info"
    needs = [f"Requires-Dist: {each}" for each in project.get("dependencies", [])]
    for extra, packages in project.get("optional-dependencies", {}).items():
        needs += [f"Provides-Extra: {extra}"]
        needs += [f'Requires-Dist: {each}; extra == "{extra}"' for each in packages]
    scripts = [f"{script} = {entry}" for script, entry in project.get("scripts", {}).items()]
    with zipfile.ZipFile(f"{folder}/{name}-1-py3-none-any.whl", "w") as wheel:
        if editable:
            wheel.writestr(f"{name}.pth", os.path.abspath("src"))
        else:
            wheel.write(f"src/{name}/__init__.py", f"{name}/__init__.py")
        head = ["Metadata-Version: 2.1", f"Name: {name}", "Version: 1"]
        wheel.writestr(f"{info}/METADATA", "\\n".join(head + needs) + "\\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(f"{info}/entry_points.txt", "\\n".join(["[console_scripts]", *scripts]))
        wheel.writestr(f"{info}/RECORD", "")
    return f"{name}-1-py3-none-any.whl"

def build_wheel(folder, *rest, **options): return build(folder, False)
def build_editable(folder, *rest, **options): return build(folder, True)
"""
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "lab"
version = "1"
dependencies = {dependencies}
scripts = {{ lab-train = "lab:main" }}
optional-dependencies = {{ plots = ["plotter"] }}

[dependency-groups]
lint = ["linter"]
"""


def make_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    command = ["git", *identity, "-c", "protocol.file.allow=always", "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True).stdout


def src_project(folder, says="first", dependencies=("kit",)):
    """A package in src/, whose `lab-train` prints a word and the version of `kit`."""
    files = {
        "backend.py": BACKEND,
        "pyproject.toml": PYPROJECT.format(dependencies=list(dependencies)),
        "src/lab/__init__.py": f"import kit\ndef main(): print({says!r}, kit.VERSION)\n",
    }
    return make_files(folder, files)


def wheel(folder, name, version="1", code="", script="", modules=0):
    """Its module has VERSION. With `script`, a program of that name runs the module's main()."""
    folder.mkdir(parents=True, exist_ok=True)
    file, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    members = {
        f"{name}.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members |= {f"{name}_parts/m{index}.py": f"N = {index}" for index in range(modules)}
    if script:
        members[f"{info}/entry_points.txt"] = f"[console_scripts]\n{script} = {name}:main\n"
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    with zipfile.ZipFile(file, "w") as archive:
        for path, content in members.items():
            archive.writestr(path, content)
    return file


def conda_package(channel, name, version, files):
    """Adds a package of executable files to the conda channel in this folder."""
    about = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": []}
    about |= {"subdir": "noarch", "noarch": "generic"}
    members = {**files, "info/index.json": json.dumps(about), "info/files": "\n".join(files)}
    (channel / "noarch").mkdir(parents=True, exist_ok=True)
    with tarfile.open(file := channel / f"noarch/{name}-{version}-0.tar.bz2", "w:bz2") as archive:
        for path, content in members.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content.encode()))
    listing = channel / "noarch/repodata.json"
    packages = json.loads(listing.read_text())["packages"] if listing.exists() else {}
    packages[file.name] = about | {"sha256": sha256(file.read_bytes()).hexdigest()}
    listing.write_text(json.dumps({"info": {"subdir": "noarch"}, "packages": packages}))


class Index:
    """A package index on loopback, which counts its downloads and can be away."""

    def __init__(self, folder):
        self.folder, self.downloads, self.away = folder, [], False
        index = self

        class Handler(SimpleHTTPRequestHandler):
            def send_head(self):
                if index.away:
                    return self.send_error(503)
                if self.command == "GET" and self.path.endswith(".whl"):
                    index.downloads.append(self.path.rpartition("/")[2].partition("-py3")[0])
                return super().send_head()

            def end_headers(self):
                if self.path.endswith(".whl"):  # As the public index does.
                    self.send_header("Cache-Control", "max-age=31536000, immutable")
                super().end_headers()

            def handle(self):
                with suppress(ConnectionError):
                    super().handle()

            def log_message(self, *arguments):
                """The installer's own output is in the job's log."""

        folder.mkdir()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        threading.Thread(target=self._server.serve_forever).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        # What points pip at it, and at nothing else that this machine may be set to use.
        self.env = {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": self.url,
            "PIP_EXTRA_INDEX_URL": "",
            "PIP_FIND_LINKS": "",
            "UV_NO_CONFIG": "1",
        }

    def publish(self, name, version="1", **content):
        wheel(self.folder / name, name, version, **content)

    def lock(self, project):
        command = [find_uv_bin(), "lock", "--no-cache", "--no-config", "--index-url", self.url]
        command += ["--python", sys.executable]
        subprocess.run(command, cwd=project, check=True, capture_output=True)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
