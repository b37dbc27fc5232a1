"""vast.ai's OpenAPI file and its SDK disagree, so the stand-in and gpuq are compared with the SDK."""

import json
import os
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.rig.providers.vast import KEY

PROGRAM = """
import json, sys
from vastai import VastAI
vast = VastAI(api_key=sys.argv[1], server_url=sys.argv[2])
query = "num_gpus>=1 cpu_arch=amd64 reliability>=0.9 disk_space>=50 gpu_ram>=40"
offers = vast.search_offers(query, type="bid")
made = vast.create_instance(
    offers[0]["id"], image="image", disk=50, price=1.5, label="by-sdk", onstart_cmd="true",
    cancel_unavail=True, ssh=True,
)
labels = [each["label"] for each in vast.show_instances()]
print(json.dumps([len(offers), labels, vast.destroy_instance(made["new_contract"])]))
"""


@pytest.mark.slow
def test_the_sdk_drives_the_stand_in_and_sends_every_field_that_gpuq_does(rent, vast, tmp_path):
    uv, venv = find_uv_bin(), tmp_path / "sdk"
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, venv], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--python", venv, "vastai==1.9.1"], check=True)
    vast.page_size = 2
    vast.faults["create"].append("never joins")
    env = {"PATH": os.defpath, "HOME": str(tmp_path), "VAST_URL": vast.url}
    printed = subprocess.check_output([venv / "bin/python", "-c", PROGRAM, KEY, vast.url], env=env)
    count, labels, destroyed = json.loads(printed)
    assert (count, len(labels), labels[-1], destroyed) == (1, 4, "by-sdk", {"success": True})

    rig = rent(vast)
    rig.wait(rig.sh("true"))
    theirs, ours = vast.creates
    assert ours.keys() <= theirs.keys() and theirs["runtype"].startswith(ours["runtype"])
