"""Reaches a job's folder wherever it is."""

import os
from contextlib import suppress
from pathlib import Path

from gpuq_sdk.files import remove_tree
from gpuq_sdk.snapshot.layout import INPUT, OUTPUT


class OpenFolder:
    """The keeper moves the folder, and another attempt may then take the place where it was."""

    def __init__(self, home: Path) -> None:
        """`home` is where the folder lies while none of the job's commands runs."""
        self.home = home
        self.descriptor: int | None = None

    @property
    def root(self) -> bytes:
        """The path of the job's files. Its first use must come while none of its commands runs."""
        if self.descriptor is None:
            self.descriptor = os.open(self.home, os.O_RDONLY | os.O_DIRECTORY)
        return b"/proc/self/fd/%d" % self.descriptor

    def is_empty(self) -> bool:
        """Whether it holds no file at all. This check spares short jobs a full scan."""
        try:
            names = set(os.listdir(self.root))
            return names == {INPUT, OUTPUT} and not os.listdir(self.root + b"/" + OUTPUT)
        except OSError:
            return False

    def bring_home(self) -> None:
        """Moves the folder back, if the keeper could not. If this fails too, a link leads to it."""
        with suppress(OSError):
            if not (os.path.lexists(self.home) and os.path.samefile(self.home, self.root)):
                place = os.readlink(self.root)
                remove_tree(self.home)
                try:
                    os.rename(place, self.home)
                except OSError:
                    os.symlink(place, self.home)

    def stray_place(self) -> Path | None:
        """Where the folder is now, if it could not be brought home."""
        if self.descriptor is None or not self.home.is_symlink():
            return None
        return Path(os.fsdecode(os.readlink(self.root)))

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
