"""What the last capture holds, which the next one need not copy again."""

from gpuq_sdk.snapshot.tree import FileStat, Tree


class LastCapture:
    """The watch reads it, and the stager and the uploads keep it up to date."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        """The files as of the last capture, or as the job found them."""
        self.stamps: dict[bytes, int] = {}
        """The stamps of the files that the next upload can reuse."""
        self.bulk: dict[bytes, FileStat] = {}
        """The files that have been stored beside the checkpoints, which it can reuse too."""
        self.is_sure = True
        """Whether a file that is still as in `tree` is known to be stored that way."""

    def version_of(self, path: bytes) -> FileStat | None:
        """The version of a file that the next capture can refer to."""
        node = self.tree.nodes.get(path)
        return node if node and self.stamps.get(path) == node.stamp else self.bulk.get(path)
