"""Generates sdk/gpuq_sdk/v1 from protos/. With --check, fails if the committed code differs."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "sdk" / "gpuq_sdk" / "v1"


def generate() -> dict[str, str]:
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{kind}_out={out}" for kind in ("python", "grpc_python")]
        flags += [f"--{kind}_out=quiet:{out}" for kind in ("mypy", "mypy_grpc")]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *flags]
        subprocess.run([*command, *protos], check=True, env={**os.environ, "PATH": path})
        files = {"__init__.py": '"""Generated from protos/ by `make proto`. Do not edit."""\n'}
        for file in Path(out, "gpuq", "v1").iterdir():
            if "_grpc" not in file.name or "_service" in file.name:
                files[file.name] = rename_imports(file.read_text())
        return files


def rename_imports(code: str) -> str:
    """Moves the Python modules to gpuq_sdk.v1. Names on the wire stay gpuq.v1."""
    code = code.replace("from gpuq.v1 import", "from gpuq_sdk.v1 import")
    return re.sub(r"\bgpuq\.v1\.(\w+_pb2)\b", r"gpuq_sdk.v1.\1", code)


def main() -> None:
    wanted = generate()
    present = {file.name: file.read_text() for file in TARGET.glob("*.py*")}
    stale = sorted(name for name in {*wanted, *present} if wanted.get(name) != present.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"Generated code is out of date ({', '.join(stale)}). Run: make proto")
    for name in stale:
        if name in wanted:
            (TARGET / name).write_text(wanted[name])
        else:
            (TARGET / name).unlink()


if __name__ == "__main__":
    main()
