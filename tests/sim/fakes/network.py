"""Connections between processes. As with TCP, what is sent during a cut arrives when it is mended."""

from collections import deque

from tests.sim.fakes.kernel import dice, loop

EVERYONE = "*"
LATENCY = (0.0002, 0.004)

listeners = {}
"""The server at each address."""
detours = {}
"""For a process's name, the address that all its calls reach, or the error that they get."""
_cuts = set()
_deaf = set()
_stalled = {}


def cut(name, other=EVERYONE):
    _cuts.add((name, other))


def hold_replies(name):
    _deaf.add(name)


def mend(name):
    _deaf.discard(name)
    _cuts.difference_update([each for each in _cuts if each[0] == name])
    for wire in list(_stalled):
        wire.resume()


def is_cut(one, other):
    if not _cuts:
        return False
    pairs = ((one, EVERYONE), (other, EVERYONE), (one, other), (other, one))
    return not _cuts.isdisjoint(pairs)


class Wire:
    """One direction of a connection. It runs callbacks in its target, late and in order."""

    def __init__(self, source, target):
        self._ends, self._target = (source.name, target.name), target
        self._on_the_way, self._last_at = deque(), 0.0

    def send(self, callback, *arguments):
        self._on_the_way.append((callback, arguments))
        self._schedule()

    def resume(self):
        if not self._is_blocked():
            for _ in range(_stalled.pop(self)):
                self._schedule()

    def _is_blocked(self):
        return self._target.name in _deaf or is_cut(*self._ends)

    def _schedule(self):
        self._last_at = max(self._last_at, loop.now + dice.uniform(*LATENCY))
        loop.call_at(self._last_at, self._arrive, context=self._target.context)

    def _arrive(self):
        if self._is_blocked():
            _stalled[self] = _stalled.get(self, 0) + 1
        else:
            callback, arguments = self._on_the_way.popleft()
            callback(*arguments)
