"""Watches waits for the keys of a store."""

from __future__ import annotations

import datetime
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from disttest._config import process_context
from disttest._config.environment import LOOPBACK
from disttest._platform import frames, processes, torch_private
from disttest._protocol.calls import Call, Family

__tracebackhide__ = True

_METHODS = ("get", "wait", "multi_get")


class StoreWait(NamedTuple):
    """One thread's wait for keys."""

    call: Call
    serial: int
    """Tells it from the next wait for the same keys."""
    open_to_others: bool
    """Whether a process that is no rank might set them."""


class Stores:
    """The wrappers of a store's waiting methods. A probe reads their frames."""

    def __init__(self, scratch: Path) -> None:
        self.held_port: int | None = None
        self._scratch = scratch
        self._codes: list[CodeType] = []
        self._serials = itertools.count()

    def install(self) -> bool:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            def method(store: object, *args: Any, **kwargs: Any) -> Any:
                serial = next(self._serials)  # noqa: F841
                return original(store, *args, **kwargs)

            return method

        codes = [torch_private.wrap_method("Store", name, wrap) for name in _METHODS]
        self._codes = list(filter(None, codes))
        return all(codes)

    def wait_at(self, frame: FrameType) -> StoreWait | None:
        names = frame.f_locals if any(frame.f_code is code for code in self._codes) else {}
        if "serial" not in names:
            return None
        store = names["store"]
        given: list[Any] = [*names["args"], *names["kwargs"].values()]
        keys, *rest = given
        limit = next((each for each in rest if isinstance(each, datetime.timedelta)), store.timeout)
        places = list(frames.places_of(frame))
        call = Call(
            f"store.{frame.f_code.co_name}",
            Family.STORE,
            None,
            frames.user_site(places),
            keys=(keys,) if isinstance(keys, str) else tuple(map(str, keys)),
            timeout=limit.total_seconds() or None,
            chain=frames.chain(places),
        )
        return StoreWait(call, names["serial"], self._is_open(torch_private.innermost_store(store)))

    def _is_open(self, store: Any) -> bool:
        ranks = process_context.current.rank_pids
        if isinstance(store, dist.HashStore):
            return False
        if isinstance(store, dist.FileStore):
            is_private = Path(store.path).resolve().is_relative_to(self._scratch.resolve())  # type: ignore[attr-defined]
        elif isinstance(store, dist.TCPStore) and store.host in (LOOPBACK, "localhost", "::1"):
            is_private = store.port == self.held_port or processes.any_listens_on(ranks, store.port)
        else:
            return True
        # The zygote adopts what a rank has started and let go of.
        return not is_private or bool(processes.helpers_of([*ranks, os.getppid()]))
