"""The known faults of etcd's releases, for `gpuqctl up` and the coordinator."""

import re

Release = tuple[int, ...]
REMEDY = (
    "install etcd 3.4.22, 3.5.6 or later, such as Debian's (`apt install etcd-server`) or a release "
    "from etcd.io; `gpuqctl up` moves to a 3.4 or 3.5 that it finds on PATH"
)


def parse(text: str) -> Release:
    """The first version number in the text. Without one, the release counts as the oldest."""
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else (0, 0, 0)


def answers_before_writing(release: Release) -> bool:
    """Whether a cluster of one member acknowledges a write before it is in its log (etcd 14370)."""
    return release < (3, 4, 21) or (3, 5, 0) <= release < (3, 5, 5)


def has_unsafe_defragmentation(release: Release) -> bool:
    """Whether a crash during a defragmentation can damage its data (etcd 14685)."""
    return release < (3, 4, 22) or (3, 5, 0) <= release < (3, 5, 6)
