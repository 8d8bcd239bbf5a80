"""The hooks in multiprocessing's Pool, whose idle worker may be one that its peers wait for.

No task can come to that worker if the pool's owner waits, and all open tasks are with those peers.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from multiprocessing import pool
from typing import Any

__tracebackhide__ = True
__cancellable__ = True  # A test that waits in here can still be taken out to its teardown.

_SLICE = 0.5

is_idle = False
"""Whether this process is a worker that waits for a task."""
on_result: list[Callable[[BaseException | None], None]] = []
"""Each is called in a worker after a task, with what that has raised."""


@functools.cache
def install() -> None:
    module: Any = pool
    work, wait = module.worker, module.ApplyResult.wait

    @functools.wraps(work)
    def worker(tasks: Any, results: Any, *args: Any, **kwargs: Any) -> None:
        if threading.current_thread() is threading.main_thread():  # Not in a ThreadPool.
            tasks.get = functools.partial(_get_task, tasks.get)
            results.put = functools.partial(_put_result, results.put)
        work(tasks, results, *args, **kwargs)

    @functools.wraps(wait)
    def wait_and_tell(result: Any, timeout: float | None = None) -> None:
        limit, owner = math.inf if timeout is None else timeout, getattr(result, "_pool", None)
        is_main = threading.current_thread() is threading.main_thread()
        if limit <= _SLICE or not is_main or not owner or isinstance(owner, pool.ThreadPool):
            wait(result, timeout)
        else:
            _wait_in_slices(functools.partial(wait, result), result.ready, owner, limit)

    module.worker, module.ApplyResult.wait = worker, wait_and_tell


def _get_task(get: Callable[[], object]) -> object:
    global is_idle
    is_idle = True
    try:
        return get()
    finally:
        is_idle = False


def _put_result(put: Callable[[object], None], message: Any) -> None:
    has_returned, value = message[-1]
    for callback in on_result:
        callback(None if has_returned else getattr(value, "exc", value))
    put(message)


def _wait_in_slices(
    wait: Callable[[float], None], is_ready: Callable[[], bool], owner: Any, limit: float
) -> None:
    wait(_SLICE)
    if is_ready():
        return
    from disttest._attach import mailbox

    box, left = mailbox.find(), limit - _SLICE  # Counted, since a test may have stopped the clock.
    try:
        while not is_ready() and left > 0:
            if box is not None:
                pids = frozenset(each.pid for each in list(owner._pool))
                tasks = sum(map(_open_tasks, list(owner._cache.values())))
                box.note_pool_wait(mailbox.PoolWait(pids, tasks, limit))
            wait(min(left, _SLICE))
            left -= _SLICE
    finally:
        if box is not None:
            box.note_pool_wait(None)


def _open_tasks(result: object) -> float:
    """An `imap` may have any number still to come."""
    return getattr(result, "_number_left", 1 if isinstance(result, pool.ApplyResult) else math.inf)
