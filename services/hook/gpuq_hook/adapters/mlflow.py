"""Has a resumed job go on with its MLflow runs. start_run() and every logger make theirs in one place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpuq_hook.patching import Invocation, wrap
from gpuq_hook.trackers import Tracker

_tracker = Tracker("mlflow")
_reopened: dict[str, dict[str, str]] = {}
"""The parameters that each of these runs has had since an earlier attempt."""


def _on_create_run(call: Invocation) -> Iterator[None]:
    client, experiment = call.args[0], str(call.get("experiment_id"))
    name = call.get("run_name") or (call.get("tags") or {}).get("mlflow.runName")
    settings = [experiment, name]
    if earlier := _tracker.earlier_id(settings):
        try:
            run = client.get_run(earlier)
        except Exception:
            run = None  # Its store was in the job's folder, and was lost with the node.
        if run and run.info.experiment_id == experiment and run.info.lifecycle_stage == "active":
            client.update_run(earlier, status="RUNNING")
            _reopened[earlier] = dict(run.data.params)
            call.answer(client.get_run(earlier))
    yield
    _tracker.note(settings, call.result.info.run_id)


def _on_log_param(call: Invocation) -> Iterator[None]:
    """MLflow refuses another value for a parameter, and a resume changes some, such as --resume."""
    known = _reopened.get(call.get("run_id"), {})
    if call.get("key") in known:
        call.set("value", known[call.get("key")])
    yield


def _on_log_batch(call: Invocation) -> Iterator[None]:
    if (known := _reopened.get(call.get("run_id"))) and call.get("params"):
        call.set("params", [each for each in call.get("params") if each.key not in known])
    yield


def patch(module: Any) -> None:
    wrap(module.MlflowClient, "log_param", _on_log_param)
    wrap(module.MlflowClient, "log_batch", _on_log_batch)
    wrap(module.MlflowClient, "create_run", _on_create_run)


PATCHES = {"mlflow.tracking.client": patch}
