"""The examples in examples/clients, each of which runs the same job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuq_cli.local import programs

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "example", sorted(each.name for each in ROOT.glob("examples/clients/with_*"))
)
def test_an_example_client_sends_data_follows_the_log_and_gets_the_output(cluster, example):
    folder, script = cluster.folder, ROOT / "examples/clients" / example
    login = cluster.json("token", "create", "--role", "user", "--name", example)
    (folder / "login.json").write_text(json.dumps(login))
    (folder / "ca.crt").write_text(login["ca"])
    env = {"URL": cluster.web, "ADDRESS": login["addresses"][0], "TOKEN": login["token"]}
    env |= {"GPUQ_JOIN": login["join"], "PATH": os.environ["PATH"], "PYTHONPATH": "."}
    if "grpcurl" in example:
        env["PATH"] += f":{Path(programs.find('grpcurl', print, 'grpcurl')).parent}"
    if "protos" in example:
        flags = [f"-I{ROOT / 'protos'}", "--python_out=.", "--grpc_python_out=."]
        protos = (ROOT / "protos").rglob("*.proto")
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *flags, *protos], cwd=folder, check=True
        )
        (folder / "gpuq_sdk.py").write_text("raise ImportError('this client must do without it')")

    command = [sys.executable if example.endswith(".py") else "bash", script]
    done = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("3\n") and "COMPLETED" in done.stdout
    assert (folder / "results/count").read_text() == "3\n"
