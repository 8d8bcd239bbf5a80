"""Follows the future of a call, to learn when the program knows that the call is over."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from disttest._platform import torch_private, torch_training

__tracebackhide__ = True


class Futures:
    """The wrappers of a future's methods, but for `wait`, which the recorder has."""

    def __init__(self) -> None:
        self._completions = weakref.WeakKeyDictionary[object, Any]()

    def install(self) -> bool:
        wrap = functools.partial(torch_private.wrap_method, "Future")
        wrapped = [wrap(name, self._with_callback) for name in ("then", "add_done_callback")]
        wrapped += [wrap("done", self._done), wrap("value", self._value)]
        return all(wrapped) and bool(torch_training.wrap_collect_all(self._collect_all))

    def follow(self, future: object, complete: Callable[[], None]) -> None:
        # A future that Python lets go of may be in the hands of C++, whose wait is not seen.
        self._completions[future] = completion = weakref.finalize(future, complete)
        completion.atexit = False

    def _complete(self, future: object) -> None:
        if self._completions and (completion := self._completions.pop(future, None)):
            completion()

    def _with_callback(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def attach(future: object, callback: Callable[[Any], Any]) -> Any:
            completion = self._completions.get(future) if self._completions else None
            if completion is None or (detached := completion.detach()) is None:
                return original(future, callback)

            def run(done: object) -> Any:
                detached[1]()
                return callback(done)

            return original(future, run)

        return attach

    def _done(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def done(future: object) -> Any:
            if is_done := original(future):
                self._complete(future)
            return is_done

        return done

    def _value(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def value(future: object) -> Any:
            self._complete(future)
            return original(future)

        return value

    def _collect_all(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def collect_all(futures: Any) -> Any:
            futures = list(futures)
            for future in filter(None, futures):  # C++ learns when each is over, unseen.
                self._complete(future)
            return original(futures)

        return collect_all
