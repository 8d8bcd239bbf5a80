"""What the zygote and the ranks tell the controller."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from disttest._protocol.calls import Call, Site
from disttest._protocol.commands import NodeKey
from disttest.errors import DistributedError

SerializedReport = dict[str, Any]
SUBTEST_CONTEXT = "_subtest.context"
"""The key that pytest gives the report of a subtest."""


@dataclasses.dataclass(frozen=True)
class Forked:
    pid: int


@dataclasses.dataclass(frozen=True)
class Refused:
    """The zygote cannot go on."""

    reason: str


@dataclasses.dataclass(frozen=True)
class Exited:
    pid: int
    code: int
    """Negative for a signal."""


@dataclasses.dataclass(frozen=True)
class Swept:
    pass


@dataclasses.dataclass(frozen=True)
class Described:
    """Sent before the journal first uses that number."""

    number: int
    call: Call


@dataclasses.dataclass(frozen=True)
class Failing:
    """Sent ahead of Raised, whose traceback takes a while to render."""


@dataclasses.dataclass(frozen=True)
class Raised:
    when: str
    """pytest's name for the phase."""
    class_name: str
    message: str
    site: Site | None
    position: int
    """The length of the rank's journal at that time."""
    report: SerializedReport | None = None
    error: DistributedError | None = None
    """The typed kind; None if the exception is the user's own."""
    lost_peer: bool = False
    xfail_reason: str | None = None
    retry_policies: tuple[int, ...] = ()
    """The indices of the test's retry policies that accept the exception."""
    subtest: str | None = None
    ends_run: bool = False
    time: float = 0.0
    """Set by the controller, here and in a ProbeReply, since a test may mock its rank's clock."""


@dataclasses.dataclass(frozen=True)
class Skipped:
    reason: str
    site: Site | None
    position: int


@dataclasses.dataclass(frozen=True)
class ExpectsFailure:
    """The test's xfail mark, sent early because a crash may follow."""

    reason: str
    class_names: frozenset[str] | None


class Fault(NamedTuple):
    kind: Literal["kill", "freeze", "delay"]
    rank: int
    at_collective: int | None
    seconds: float
    site: Site | None


@dataclasses.dataclass(frozen=True)
class FaultPlanned:
    fault: Fault


@dataclasses.dataclass(frozen=True)
class FaultFired:
    fault: Fault


@dataclasses.dataclass(frozen=True)
class WantsTerminal:
    pass


@dataclasses.dataclass(frozen=True)
class ReleasedTerminal:
    pass


@dataclasses.dataclass(frozen=True)
class ProbeReply:
    """The answer to a Probe."""

    journal_length: int
    site: Site | None = None
    waits_for: int | None = None
    """The journal position of the operation that the main thread waits for."""
    waits_in_torch: bool = False
    """It is where torch's C++ waits for collectives, but also computes."""
    creates: Call | None = None
    """It is in the rendezvous of a new group."""
    drains_gpu: bool = False
    """The test is over, but for the work on its GPU."""
    timeout: float | None = dataclasses.field(default=None, compare=False)
    """The limit that the test put on this wait."""
    group_timeouts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By name, for every group that the rank is in."""
    other_threads: bool = False
    saw_error: bool = False
    cpu_seconds: float = dataclasses.field(default=0.0, compare=False)
    time: float = dataclasses.field(default=0.0, compare=False)


class RecordedWarning(NamedTuple):
    category: str
    message: str
    path: str
    line: int


@dataclasses.dataclass(frozen=True)
class Finished:
    """Ends every step but Quit. Nothing passes without one from each rank."""

    reports: tuple[SerializedReport, ...] = ()
    collected: Mapping[NodeKey, frozenset[str]] = dataclasses.field(default_factory=dict)
    """The ids of the children of each collector."""
    warnings: tuple[RecordedWarning, ...] = ()
    retries: tuple[str, ...] = ()
    """The errors after which a function was retried in place."""
    group_intact: bool = True
    groups_made: int = 0
    """Ranks that differ in this would give their next group different names."""
    saw_error: bool = False
    """Whether a collective raised, even if the test caught that."""
    other_threads: bool = False
    never_waited: tuple[int, ...] = ()
    """Journal positions."""
    torch_modules: tuple[str, ...] = ()
    """Imported since the last step."""
    exit_code: int | None = None
    """What a torch test case passed to sys.exit."""
