"""Wraps a framework's function so that a fault in the wrapper never keeps it from running."""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable, Iterator

from gpuq_hook.channel import carefully


class Invocation:
    """One call of a wrapped function."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.result: Any = None

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def get(self, name: str, default: Any = None) -> Any:
        return self._bound().arguments.get(name, default)

    def set(self, name: str, value: Any) -> None:
        if not self.takes(name):
            raise TypeError(f"{self.function.__qualname__} has no argument {name}")
        bound = self._bound()
        bound.arguments[name] = value
        self.args, self.kwargs = bound.args, bound.kwargs

    def answer(self, result: Any) -> None:
        """Has the call return this, and not run the function."""
        self.function = lambda *args, **kwargs: result

    def _bound(self) -> inspect.BoundArguments:
        return inspect.signature(self.function).bind_partial(*self.args, **self.kwargs)


Advice = Callable[[Invocation], Iterator[None]]


def wrap(
    owner: Any, name: str, advice: Advice, is_bypassed: Callable[[], bool] = lambda: False
) -> None:
    """The advice runs up to its `yield` before the function, and on from there once that has returned.

    If the function raises, only the advice's `finally` clauses run.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_bypassed():
            return original(*args, **kwargs)
        call = Invocation(original, args, kwargs)
        steps: Any = advice(call)
        carefully(next, steps, None)
        try:
            call.result = call.function(*call.args, **call.kwargs)
        except BaseException:
            carefully(steps.close)
            raise
        carefully(next, steps, None)
        return call.result

    setattr(owner, name, wrapper)
