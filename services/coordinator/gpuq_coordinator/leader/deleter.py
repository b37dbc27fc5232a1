"""The only code that deletes from the store.

etcd refuses a deposed leader's commits, but the store would obey it, and what that leader takes for
garbage may be a result that its successor has committed. So every delete takes three steps in order:

1. List the keys.
2. Prove the lead to etcd. Every listed key was then written under this leader or an earlier one.
3. Ask the state which of them are dead. A dead key never comes to life again.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping

from gpuq_coordinator.etcd.election import Leadership
from gpuq_coordinator.store.bucket import Store
from gpuq_sdk.errors import UnavailableError

log = logging.getLogger(__name__)

Choose = Callable[[Mapping[str, int]], Awaitable[list[str]]]
"""Takes the objects' sizes by their keys below a prefix, and returns those that may be deleted."""


class Deleter:
    """Takes the three steps, and remembers a refusal by the store for `doctor` and the metrics."""

    def __init__(self, store: Store, leadership: Leadership) -> None:
        self._store = store
        self._leadership = leadership
        self.trouble = ""
        """Why the last delete failed, if it did."""

    async def delete(self, prefix: str, choose: Choose, listed: list[str] | None = None) -> None:
        """Deletes the keys that `choose` picks. If `listed` is given, the store is not listed."""
        keys = dict.fromkeys(listed or (), 0) or await self._store.run(self._store.sizes, prefix)
        if not keys:
            return
        await self._leadership.prove()
        if not (dead := await choose(keys)):
            return
        try:
            await self._store.run(self._store.delete, [prefix + key for key in dead])
        except UnavailableError as error:
            if str(error) != self.trouble:
                log.warning("space cannot be freed: %s", error)
            self.trouble = str(error)
            raise
        self.trouble = ""


async def all_of(keys: Mapping[str, int]) -> list[str]:
    return list(keys)
