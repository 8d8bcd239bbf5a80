"""The hooks in multiprocessing, which see how a child's target ends and who reads its exit code.

They go in when multiprocessing is imported: a child may import torch late, and its parent never.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess

TYPE_CHECKING = False  # A process that never imports torch is spared typing.
if TYPE_CHECKING:
    from typing import Any

on_error: list[Callable[[BaseException], None]] = []
"""Each is called in a child with what its target has raised."""
on_end: list[Callable[[], None]] = []
"""Each is called in a child that is about to exit, which it may do without exit handlers."""


@functools.cache
def install() -> None:
    process_class: Any = BaseProcess
    start = process_class._bootstrap

    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        process.run = functools.partial(_run_target, process.run)
        try:
            return start(process, *args, **kwargs)
        finally:
            for callback in on_end:
                callback()

    process_class._bootstrap = bootstrap
    process_class.exitcode = property(functools.partial(_exit_code, process_class.exitcode))


def _run_target(run: Callable[[], None]) -> None:
    try:
        run()
    except BaseException as error:
        for callback in on_error:
            callback(error)
        raise


def _exit_code(original: property, process: BaseProcess) -> int | None:
    """A Pool reads the codes of its workers only to replace them, which tells nobody."""
    code: int | None = original.__get__(process)
    is_pool = sys._getframe(1).f_globals.get("__package__") == "multiprocessing"
    if code and process.pid and not is_pool:
        from disttest._attach import mailbox

        if box := mailbox.find():
            box.note_exit_code_read(process.pid)
    return code
