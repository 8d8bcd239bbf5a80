"""The kinds of thing that make a step fail. They hold facts, and `_report` has their words."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from disttest import errors
from disttest._evidence.rows import Row
from disttest._protocol import events
from disttest._trace.calls import Call, Site
from disttest._trace.matching import IssuedCall, LaidOut, MatchedCalls
from disttest._trace.streams import Hold


@dataclasses.dataclass(frozen=True)
class Cause:
    """One reason for which a step failed, with the ranks and the line to blame."""

    ranks: tuple[int, ...]
    site: Site | None
    _: dataclasses.KW_ONLY
    error: errors.DistributedError | None = None
    """What it amounts to, for an xfail's `raises` and for a rerun decorator."""
    time: float = 0.0
    is_consequence: bool = False


@dataclasses.dataclass(frozen=True)
class Exceptions(Cause):
    """An exception of one class on one line, on one rank or more."""

    by_rank: Mapping[int, events.Raised]
    dead: tuple[int, ...] = ()
    """The ranks whose death a lost connection may come of."""

    @property
    def first(self) -> events.Raised:
        return next(iter(self.by_rank.values()))


@dataclasses.dataclass(frozen=True)
class Died(Cause):
    """The end of a rank's process, by a signal or an exit."""

    code: int
    activity: str
    stack: str
    last_call: Call | None = None


@dataclasses.dataclass(frozen=True)
class HostLost(Cause):
    """The death of a host, or of the way to it. It ends the run."""

    reason: str


@dataclasses.dataclass(frozen=True)
class RejectedReport(Cause):
    """A failure without an exception: a plugin's own verdict, or a strict xfail that passed."""

    text: str
    is_unexpected_pass: bool
    """It stands only if the expected failure comes on no other rank and in no later phase."""


@dataclasses.dataclass(frozen=True)
class NoResult(Cause):
    """A rank that gave no result, for no reason that is known."""


@dataclasses.dataclass(frozen=True)
class MissingExit(Cause):
    """A normal end of a torch test case that expects an exit code."""

    expected: int


@dataclasses.dataclass(frozen=True)
class LeftGroup(Cause):
    """A rank's leaving its group while others were still using it."""


@dataclasses.dataclass(frozen=True)
class Mismatch(Cause):
    """A call on which its ranks disagree."""

    matched: MatchedCalls
    odd: IssuedCall
    usual: Sequence[IssuedCall]
    rows: Sequence[Row]
    hangs: bool
    took_different_paths: bool


@dataclasses.dataclass(frozen=True)
class Unmatched(Cause):
    """A call that still lacked a partner when the test ended."""

    matched: MatchedCalls
    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class OutOfStep(Cause):
    """A call that only some ranks made, and that met another one, so that a later call failed."""

    call: Call
    callers: tuple[int, ...]
    others: tuple[int, ...]
    rows: Sequence[Row]
    outcome: Cause


@dataclasses.dataclass(frozen=True)
class DestroyedGroup(Cause):
    """A call on a group that had been destroyed."""

    call: Call


@dataclasses.dataclass(frozen=True)
class DroppedHandle(Cause):
    """A send or receive that was cancelled with its handle, and whose partner waits for good."""

    call: Call
    waiting: Row


@dataclasses.dataclass(frozen=True)
class Hang(Cause):
    """A wait for ranks that did not get to the end of the step. The subclass says what ended it."""

    blamed: Row
    stuck: tuple[int, ...]
    """Every rank that is to blame for not going on, in whatever row."""


@dataclasses.dataclass(frozen=True)
class Deadlock(Hang):
    """A hang in which no rank can ever go on."""


@dataclasses.dataclass(frozen=True)
class Timeout(Hang):
    """A hang that lasted until the step's deadline."""

    seconds: float
    was_idle: bool


@dataclasses.dataclass(frozen=True)
class Interruption(Hang):
    """A signal that ended the step, and with it the run."""

    reason: str


@dataclasses.dataclass(frozen=True)
class SlowTeardown(Cause):
    """A rank that was killed when its teardown, after a failure, had had its time."""

    in_communication: bool


@dataclasses.dataclass(frozen=True)
class LateArrival(Cause):
    """A rank's absence from a call when that call's own timeout hit the others."""

    timed_out: Exceptions
    call: Call
    late: Row


@dataclasses.dataclass(frozen=True)
class LoneSkip(Cause):
    """A skip, of the test or of a subtest, on some ranks only."""

    reason: str
    others: tuple[int, ...]
    of_subtest: bool = False


@dataclasses.dataclass(frozen=True)
class MissedFault(Cause):
    """An injected fault that never struck."""

    fault: events.Fault
    planned_there: bool


@dataclasses.dataclass(frozen=True)
class NoSurvivor(Cause):
    """A set of injected faults that struck every rank."""


@dataclasses.dataclass(frozen=True)
class CollectionDifference(Cause):
    """A difference between the tests that ranks found in a file and those that were listed."""

    path: Path
    extra: tuple[str, ...]
    missing: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class BufferRace(Cause):
    """A use of a buffer while an asynchronous call has it."""

    race: events.Raced


@dataclasses.dataclass(frozen=True)
class WrongLayout(Cause):
    """A layout that makes the backend move the wrong elements."""

    odd: LaidOut
    other: LaidOut | None
    """What it meets; None if it is wrong whatever it meets."""
    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class ReplicaMismatch(Cause):
    """A replicated parameter that differs between ranks after an optimizer's step."""

    name: str
    step: int
    usual: tuple[int, ...]
    stepped_alone: bool


@dataclasses.dataclass(frozen=True)
class SwappedCalls(Cause):
    """Two calls that the ranks make in opposite orders."""

    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class WrongModule(Cause):
    """A call of FSDP2's that the ranks make for different modules."""

    matched: MatchedCalls
    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class CrossedTags(Cause):
    """A receive that gets another message than the one with its tag, since NCCL has no tags."""

    receive: IssuedCall
    got: IssuedCall
    meant: IssuedCall
    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class HalfBatched(Cause):
    """A send and its receive, of which only one is in a batch."""

    alone: IssuedCall
    batched: IssuedCall
    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class StreamKnot(Cause):
    """Calls that may wait for each other on NCCL."""

    holds: Sequence[Hold]
    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class PartialFirstBatch(Cause):
    """A batch that is the first call on its group, and in which some members have no part."""

    first: IssuedCall


@dataclasses.dataclass(frozen=True)
class Doubt(Cause):
    """A use of collectives that is a warning, unless a filter makes it an error."""


@dataclasses.dataclass(frozen=True)
class DifferentShapes(Doubt):
    """A call whose tensors have one element count in several shapes."""

    rows: Sequence[Row]


@dataclasses.dataclass(frozen=True)
class NeverWaited(Doubt):
    """An asynchronous call whose completion the test never made sure of."""

    call: Call


@dataclasses.dataclass(frozen=True)
class SkippedNewGroup(Doubt):
    """A new_group that some ranks did not call, and that no other one followed."""

    call: Call


@dataclasses.dataclass(frozen=True)
class DifferentLines(Doubt):
    """A reduction that the ranks call from different lines."""

    rows: Sequence[Row]
