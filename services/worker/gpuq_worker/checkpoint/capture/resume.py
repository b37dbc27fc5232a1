"""Decides whether a job that did not complete ended between saves, so that it may resume from there."""

import stat

from gpuq_sdk.snapshot.tree import Tree
from gpuq_worker.checkpoint.capture.sets import family
from gpuq_worker.checkpoint.capture.watch import (
    LIGHT_QUIET_SECONDS,
    Watch,
    differences,
    quiet_period,
)
from gpuq_worker.checkpoint.kinds import SAVED, FileKind
from gpuq_worker.keeper.run import Exit


def ended_between_saves(watch: Watch, saved: Tree, exit: Exit, every: float) -> bool:
    """Whether the job ended outside a save, so that its files are safe to resume from.

    A crash between two files of one save leaves both readable, but from different steps.
    """
    tree = watch.bulk.hide(watch.scan_all())
    if exit.killed or watch.has_unfinished_save(tree):
        return False
    left_out = {p for p, node in watch.left_out.items() if node in (None, tree.nodes.get(p))}
    harmless = {p for p in left_out if _is_superseded(p, tree, left_out)}
    if any(watch.left_out[path] for path in left_out - harmless):
        return False  # The folder's newest save is still one that was cut short.
    nodes = saved.nodes | tree.nodes
    changes = {
        path: (kind, watch.changed_at(path, tree.nodes.get(path)))
        for path in differences(saved, tree)
        if not (stat.S_ISDIR(nodes[path].mode) or path in harmless)
        and (kind := watch.kind(path, nodes[path])) in SAVED
    }
    present = [path for path in changes if path in tree.nodes and nodes[path].is_file]
    if any(nodes[path].inode in exit.cut_off for path in present):
        return False
    for path in set(differences(watch.tree, tree)) & changes.keys():
        watch.wholeness.note_change(path)
    has_ended = bool(changes) and all(at <= watch.save_ended_at for _, at in changes.values())
    if not watch.wholeness.is_whole_at_end(tree, exit, has_ended=has_ended):
        return False
    if has_ended:
        return True

    # Files written after the stop signal are trusted. If the program caught the signal and then
    # wrote a heavy file, the whole save is trusted.
    by_handler = {
        path for path, (_, at) in changes.items() if exit.asked and at >= exit.told_at > 0
    }
    if exit.handled and any(changes[path][0] is FileKind.HEAVY for path in by_handler):
        return True
    if set(watch.being_written()) - by_handler:
        return False
    # A process that exits by itself has written its small files; a signal can cut one short.
    crashed = not exit.asked and not 0 <= exit.status <= 128
    if crashed and not every:
        return False  # With periodic checkpoints off, no poll has looked for open files.
    quiet = quiet_period(every)
    needed = {FileKind.HEAVY: quiet, FileKind.LIGHT: 0.0}
    if crashed or exit.asked:
        needed[FileKind.LIGHT] = min(quiet, LIGHT_QUIET_SECONDS)
    ended_at = exit.told_at or exit.at
    return all(
        path in by_handler or not needed[kind] or ended_at - at >= needed[kind]
        for path, (kind, at) in changes.items()
    )


def _is_superseded(path: bytes, tree: Tree, left_out: set[bytes]) -> bool:
    """Whether the file is gone, or a later file of its family has been written."""
    own, name = tree.nodes.get(path), family(path)
    return own is None or any(
        other not in left_out and node.mtime_ns > own.mtime_ns and family(other) == name
        for other, node in tree.nodes.items()
    )
