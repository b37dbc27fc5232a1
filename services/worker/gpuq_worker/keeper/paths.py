"""Shows a job its folder at the paths that the folder had on other nodes, or under other jobs' ids.

Trainers record absolute paths in their saves, and go on using them. A mount namespace gives each job
its own view, so two jobs can have one path on one node. Run as a program, this tests whether the node
allows that.
"""

import ctypes
import os
import tempfile
from contextlib import suppress

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
BIND = _MS_BIND | _MS_REC
libc = ctypes.CDLL(None, use_errno=True)


def unshare() -> None:
    """Moves this process into a mount namespace of its own. Call it in a child that has no threads."""
    user, group = os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNS):
        check(libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNS))
        maps = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    mount("none", "/", _MS_REC | _MS_SLAVE)


def show(folder: str, paths: list[str], beside: str) -> None:
    """In such a namespace, puts `folder` at the first path, and makes each other a link to that."""
    os.makedirs(beside, exist_ok=True)
    source, cover = os.open(folder, os.O_PATH), os.open(beside, os.O_PATH)
    for parent in dict.fromkeys(map(os.path.dirname, paths)):
        try:
            make_folders(parent)
        except OSError:
            _open_up(parent)
        # The job's own folder keeps the path from what other jobs on this node do with it.
        mount(f"/proc/self/fd/{cover}", parent, _MS_BIND)
    os.makedirs(paths[0], exist_ok=True)
    mount(f"/proc/self/fd/{source}", paths[0], BIND)
    for path in (*paths[1:], folder):
        if not os.path.lexists(path):
            os.symlink(paths[0], path)
    os.chdir(paths[0])


def make_folders(path: str) -> None:
    """Like os.makedirs(), but root leaves nothing of its own in a user's home."""
    if not os.path.isdir(path):
        make_folders(parent := os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
            if os.geteuid() == 0:
                with suppress(OSError):
                    os.chown(path, os.stat(parent).st_uid, os.stat(parent).st_gid)


def _open_up(path: str) -> None:
    """Makes a folder below one that cannot be written to, by covering that with a copy that can."""
    top = path
    while not os.path.isdir(top):
        top = os.path.dirname(top)
    entries = {}
    with suppress(PermissionError):
        entries = {e: os.open(e, os.O_PATH | os.O_NOFOLLOW) for e in os.scandir(top)}
    links = {entry: os.readlink(entry) for entry in entries if entry.is_symlink()}
    mount("tmpfs", top)
    cover = "/.." if top == "/" else top  # A mount on the root shows only behind its "..".
    for entry, descriptor in entries.items():
        copy = os.path.join(cover, entry.name)
        if entry in links:
            os.symlink(links[entry], copy)
        else:
            (os.mkdir if entry.is_dir(follow_symlinks=False) else os.mknod)(copy)
            mount(f"/proc/self/fd/{descriptor}", copy, BIND)
    if top == "/":
        os.chroot(cover)
    os.makedirs(path)
    os.chmod(top, 0o555)  # What the job wrote here would be lost, so it must fail as before.


def mount(source: str, target: str, flags: int = 0) -> None:
    kind, options = (None, None) if flags else (b"tmpfs", b"mode=755,size=1m")
    names = os.fsencode(source), os.fsencode(target)
    check(libc.mount(*names, kind, ctypes.c_ulong(flags), options))


def check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if not os.fork():
            try:
                unshare()
                show(scratch, [f"{scratch}/jobs/1"], f"{scratch}/beside")
                os._exit(0)
            finally:
                os._exit(1)
        failed = os.wait()[1]
    raise SystemExit(bool(failed))
