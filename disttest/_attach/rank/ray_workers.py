"""Has Ray's workers report on their training before Ray kills them, as it does with no warning."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from disttest._attach import mailbox
from disttest._platform.when_imported import when_imported
from disttest._protocol.events import BlindSpot, Observation

UNREPORTED = BlindSpot(
    Observation.REPLICAS,
    "Ray killed the worker before it had reported on its training",
    "Call ray.shutdown or ray.kill by those names, in a process that has imported torch",
)


def is_worker() -> bool:
    return "ray" in sys.modules and sys.argv[0].endswith("default_worker.py")


def install() -> None:
    when_imported("ray", _wrap)


def _wrap() -> None:
    ray: Any = sys.modules["ray"]
    ray.shutdown, ray.kill = map(_after_reports, (ray.shutdown, ray.kill))
    start = ray.init

    @functools.wraps(start)
    def init(*args: Any, **kwargs: Any) -> Any:
        context = start(*args, **kwargs)
        atexit.register(_await_reports)  # So that it runs before Ray's own.
        return context

    ray.init = init
    atexit.register(_await_reports)


def _after_reports(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _await_reports()
        return function(*args, **kwargs)

    return call


def _await_reports() -> None:
    with contextlib.suppress(OSError):
        if box := mailbox.find():
            with contextlib.closing(box.connect()) as channel:
                channel.send(mailbox.Report())
                channel.receive()
