"""Faults to inject into a rank, for testing code that must survive them.

Call these on every rank of a test; only the chosen rank is hit. With `at_collective=N`, the fault
strikes as that rank is about to issue its Nth collective, send or receive, counted from the call.
A rank that is killed or frozen on purpose is no failure. A fault that never strikes is one.
"""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable

from disttest._config import process_context
from disttest._platform import frames
from disttest._protocol.events import Fault, FaultKind
from disttest._protocol.places import ranks_by_node
from disttest.errors import ConfigurationError, InvalidArgument, RankOutOfBounds

__all__ = ["delay", "freeze", "kill", "kill_job", "kill_node"]
__tracebackhide__ = True

_LONGEST_SLEEP = 1e9


def kill(rank: int, *, at_collective: int | None = None) -> None:
    """Ends the rank with SIGKILL, so that its connections close."""
    _plan(FaultKind.KILL, rank, at_collective)


def kill_node(node: int, *, at_collective: int | None = None) -> None:
    """Ends each rank of the node, as `kill` does."""
    _require_ranks("kill_node")
    nodes = ranks_by_node(process_context.current.layout)
    if type(node) is not int or not 0 <= node < len(nodes):
        raise InvalidArgument("node", f"got {node!r}", f"a whole number from 0 to {len(nodes) - 1}")
    # This rank's own turn comes last, since it may be its end.
    for rank in sorted(nodes[node], key=lambda rank: rank == process_context.current.rank):
        _plan(FaultKind.KILL, rank, at_collective)


def kill_job(at_collective: int | None = None) -> None:
    """Ends every rank with SIGKILL, and with that the phase. The next of the test's `phases` runs.

    A rank stops here, and all die together once the others have stopped too or wait for it.
    """
    _require_ranks("kill_job")
    _plan(FaultKind.KILL_JOB, process_context.current.rank or 0, at_collective)


def freeze(rank: int, *, at_collective: int | None = None) -> None:
    """Stops the rank for the rest of the test, with its connections open."""
    _plan(FaultKind.FREEZE, rank, at_collective)


def delay(rank: int, seconds: float, *, at_collective: int | None = None) -> None:
    """Makes the rank sleep, and then go on."""
    if not isinstance(seconds, int | float) or not 0 < seconds <= _LONGEST_SLEEP:
        raise InvalidArgument(
            "seconds", f"got {reprlib.repr(seconds)}", "a number above 0, up to 1e9"
        )
    _plan(FaultKind.DELAY, rank, at_collective, seconds)


def _require_ranks(name: str) -> Callable[[Fault], None]:
    if (inject := process_context.current.inject) is None:
        raise ConfigurationError(
            f"faults.{name} works only in a test that runs on ranks: "
            "give the test the `world` fixture"
        )
    return inject


def _plan(
    kind: FaultKind,
    rank: int,
    at_collective: int | None,
    seconds: float = 0,
) -> None:
    inject = _require_ranks(kind.value)
    size = len(process_context.current.rank_pids)
    if type(rank) is not int:
        raise InvalidArgument("rank", f"got {rank!r}", "one rank, as a whole number")
    if not 0 <= rank < size:
        raise RankOutOfBounds(rank, size)
    if at_collective is not None and (type(at_collective) is not int or at_collective < 1):
        raise InvalidArgument(
            "at_collective", f"got {at_collective!r}", "a whole number from 1, or None for at once"
        )
    inject(Fault(kind, rank, at_collective, seconds, frames.site_of(sys._getframe())))
