"""Judges how a snapshot differs from the one before. No verdict leaves a file out of a snapshot."""

import stat
from collections.abc import Callable
from typing import TypeAlias

from gpuq_sdk.snapshot.tree import FileStat, Tree
from gpuq_sdk.v1 import snapshot_service_pb2 as api
from gpuq_worker.checkpoint import kinds, saves
from gpuq_worker.checkpoint.capture.watch import differences
from gpuq_worker.checkpoint.kinds import FileKind

Verdict: TypeAlias = "api.Verdict.ValueType"


def judge(
    before: Tree,
    after: Tree,
    kind: Callable[[bytes, FileStat], FileKind],
    is_redone: Callable[[bytes], bool],
) -> Verdict:
    """`is_redone` tells whether a file holds work that an earlier attempt had done already."""
    nodes = before.nodes | after.nodes
    changed = {
        path: kind(path, nodes[path])
        for path in differences(before, after)
        if not (stat.S_ISDIR(nodes[path].mode) or saves.describes_the_run(path))
    }
    saved = [path for path in changed if changed[path] is not FileKind.LOG]
    written = [path for path in saved if path in after.nodes]
    tables = (p for p in changed if kinds.is_table(p) and p in after.nodes)
    appended = [
        p for p in tables if nodes[p].size > (before.nodes[p].size if p in before.nodes else 0)
    ]
    if all(map(is_redone, written or appended)):
        return api.VERDICT_REDONE if saved else api.VERDICT_LOGS
    # Samples and scores beside a model must not push the earlier models out.
    has_saved = any(changed[p] is FileKind.HEAVY or saves.is_likely_a_save(p) for p in saved)
    is_beside_a_save = not has_saved and any(map(saves.is_likely_a_save, after.nodes))
    return api.VERDICT_SAVED if saved and not is_beside_a_save else api.VERDICT_RESULTS
