"""Tells a project's build what git knows of it, in the files that `git archive` fills in for that."""

import json
from pathlib import Path

from gpuq_sdk.files import remove_tree


def describe(folder: Path, description: str) -> None:
    """setuptools-scm and hatch-vcs read the first file, and dunamai's users the second."""
    if not description:
        return
    commit = description.rpartition("-g")[2]
    tagged = description if commit != description else ""
    known = {"hash-full": commit, "hash-short": commit[:7], "refs": "", "describe": tagged}
    texts = {
        ".git_archival.txt": f"node: {commit}\n" + (tagged and f"describe-name: {tagged}\n"),
        ".git_archival.json": json.dumps(known | {"timestamp": "1970-01-01T00:00:00+00:00"}),
    }
    for name, text in texts.items():
        remove_tree(folder / name)
        (folder / name).write_text(text)
