"""What runs in a process that `spawn` started, and the report that it sends back."""

from __future__ import annotations

import dataclasses
import faulthandler
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from disttest import errors
from disttest._decorators.outcomes import is_skip
from disttest._platform.gpu import placement

STACK_SIGNAL = signal.SIGUSR1


@dataclasses.dataclass(frozen=True)
class Report:
    """A spawned rank's word of how its function ended. Values stay pickled, so it always reads."""

    pickled_result: bytes | None = None
    skip_reason: str | None = None
    pickled_error: bytes | None = None
    """None also for an error that cannot be pickled."""
    error_text: str | None = None
    traceback_text: str = ""
    time: float = dataclasses.field(default_factory=time.monotonic)


def main(
    func: Callable[..., object],
    rank: int,
    kwargs: dict[str, Any],
    reports: Connection,
    stack_file: str,
) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    faulthandler.enable()
    if placement.SHARING_VARIABLE in os.environ:
        os.environ.update(placement.as_host_of_its_own(f"rank-{rank}"))
    faulthandler.register(STACK_SIGNAL, os.open(stack_file, os.O_WRONLY | os.O_CREAT), chain=False)
    try:
        result = func(rank, **kwargs)
        # Not multiprocessing's pickler, which sends a tensor as a handle that dies with the rank.
        report = Report(pickled_result=pickle.dumps(result))
    except SystemExit:
        raise
    except BaseException as exc:
        report = Report(skip_reason=str(exc)) if is_skip(exc) else _failure(exc)
    reports.send(report)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None, "only a child runs this"
    parent.join()
    os._exit(1)


def _failure(exc: BaseException) -> Report:
    typed = errors.DistributedError.from_exception(exc)
    # What is no failure of torch's stays the program's own exception.
    error = exc if isinstance(typed, errors.InternalError | errors.IoError) else typed
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = None
    return Report(
        pickled_error=pickled,
        error_text="".join(traceback.format_exception_only(exc)).strip(),
        traceback_text="".join(traceback.format_exception(exc)),
    )
