"""Writes what the hook in a job's Python is to know, and works out the variables that load it."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from gpuq_hook import names
from gpuq_sdk.contract.machines import cuda
from gpuq_sdk.snapshot.tree import FileStat
from gpuq_sdk.v1.manifest_pb2 import HookRecord
from gpuq_worker.node.python import hook_code
from gpuq_worker.prepare import launch, restore
from gpuq_worker.prepare.workspace import Setting, Workspace
from gpuq_worker.resuming import records as hook_records

# With this many ways declined, gpuq stops choosing.
MAX_DECLINED = 20
_DEFAULT_PATH = re.compile(rb"\$\{PYTHONPATH:?[-=][^}]|-z +\"?\$\{?PYTHONPATH")


def may_choose(workspace: Workspace) -> bool:
    spec = workspace.spec
    return not (spec.on_resume or spec.start_over) and len(workspace.launch.declined) < MAX_DECLINED


def write(workspace: Workspace, setting: Setting, records: Sequence[HookRecord]) -> dict[str, str]:
    """`records` are those of the restored checkpoint. Returns the variables for the job's command."""
    spec, given = workspace.spec, launch.variables(workspace, setting)
    may_ask = not (spec.on_resume or spec.start_over or workspace.selection.is_only_output)
    parsed = [hook_records.for_hook(each) for each in records]
    orders = {
        "folders": list(dict.fromkeys([*setting.paths, str(workspace.job_dir)])),
        "variables": list(given),
        "may_choose": may_choose(workspace),
        "has_on_resume": bool(spec.on_resume),
        "added": launch.resume_arguments(workspace, setting),
        "save_every": spec.checkpoint_every_seconds if may_ask else 0,
        "trusts_saves": workspace.launch.trusts_saves,
        "gpu": _about_gpu(workspace),
        "records": parsed,
        "saves": _saves_by_run(workspace, setting, records),
        "declined": [each.way for each in workspace.launch.declined],
        "tracked": [
            {"owner": each.owner, "settings": each.settings, "id": each.id}
            for each in workspace.launch.tracked
        ],
    }
    (workspace.folder / names.ORDERS).write_text(json.dumps(orders))
    code = str(workspace.resources.hook_code.folder)
    variables = {"GPUQ_HOOK": str(workspace.folder), hook_code.VARIABLE: code}
    variables[names.OWN_GPUS] = given["CUDA_VISIBLE_DEVICES"]
    # Only these programs pay at their start for a look at the orders.
    if programs := {str(each.get("entry"))[:255] for each in parsed if each.get("ways")}:
        variables["GPUQ_HOOK_PROGRAMS"] = "/".join(sorted(filter(str.isprintable, programs))[:50])
    # PYTHONPATH reaches the Pythons that have no layer. A script that has a default for it keeps that.
    if given.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join([code, given["PYTHONPATH"]])
    elif not any(map(_DEFAULT_PATH.search, launch.program_texts(workspace))):
        variables |= {"PYTHONPATH": code, "GPUQ_HOOK_NO_PYTHONPATH": "1"}
    return variables


def _about_gpu(workspace: Workspace) -> dict[str, float]:
    """What the hook is to compare PyTorch's needs with. It leaves alone what is 0 or missing."""
    if not workspace.launch.gpus or workspace.spec.cuda == cuda.UNCHECKED:
        return {}
    gpu = workspace.launch.gpus[0]
    version = () if workspace.spec.cuda else cuda.version_of(gpu.cuda_version)
    return {"cuda_major": version[0] if version else 0, "capability": gpu.compute_capability}


def _saves_by_run(
    workspace: Workspace, setting: Setting, records: Sequence[HookRecord]
) -> dict[str, dict[str, Any]]:
    """A job may run several programs. A file is taken to be of the one that last began to save."""
    if setting.restored is None or not records:
        return {}
    writers = hook_records.Writers(records)
    by_run: dict[str, dict[bytes, FileStat]] = {}
    for path, node in setting.restored.progress.items():
        if run := writers.at(node.mtime_ns).get("run"):
            by_run.setdefault(str(run), {})[path] = node
    chosen = {run: restore.choose_save(workspace, files, records) for run, files in by_run.items()}
    return {run: {"path": os.fsdecode(s.path), "step": s.step} for run, s in chosen.items() if s}
