"""Keeps a script that sets CUDA_VISIBLE_DEVICES itself on the job's own GPUs.

Every Python of a job runs this at its start, so it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import os

from gpuq_hook.names import OWN_GPUS

VISIBLE = "CUDA_VISIBLE_DEVICES"


def keep_to_own() -> None:
    if OWN_GPUS not in os.environ:
        return
    own = os.environ[OWN_GPUS]
    plain = type(os.environ)

    class Environment(plain):  # type: ignore[valid-type, misc]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, _corrected(value, own) if name == VISIBLE else value)

        def __delitem__(self, name: str) -> None:
            super().__delitem__(name)
            if name == VISIBLE:  # Without it, CUDA would take all of the node's GPUs.
                os.putenv(VISIBLE, own)

    os.environ.__class__ = Environment
    os.environ[VISIBLE] = os.environ.get(VISIBLE, own)


def _corrected(asked: str, own: str) -> str:
    """A list with a GPU of another job's is taken to count the job's own, from 0."""
    if not isinstance(asked, str):
        return asked
    words = [word.strip() for word in asked.split(",")]
    names = own.split(",") if own else []
    # CUDA stops at the first word that names no GPU, such as -1.
    count = next(
        (i for i, w in enumerate(words) if not (w.isdecimal() or w[:4] in ("GPU-", "MIG-"))), None
    )
    words = words[:count]
    if set(words) <= set(names):
        return asked
    # The ranks of one job may each name their place, and a place that is also a name was left alone.
    for place in range(len(names)):
        if str(place) in names:
            other = names.index(str(place))
            names[place], names[other] = names[other], names[place]
    places = (int(word) if word.isdecimal() else index for index, word in enumerate(words))
    given = ",".join(dict.fromkeys(names[place % len(names)] for place in places if names))
    if names or os.path.exists("/dev/nvidiactl"):
        from gpuq_hook import channel

        outcome = f"so it gets {given}" if names else "and it has been given no GPU"
        text = f"it set {VISIBLE}={asked[:60]}, which names GPUs that are not its own, {outcome}"
        channel.carefully(lambda: channel.tell("moved", text=text))
    return given
