"""What the zygote and the ranks tell the controller."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from disttest._frozen import frozen
from disttest._protocol.commands import NodeKey
from disttest._protocol.imports import Imports
from disttest._trace.calls import Call, Chain, Site
from disttest.errors import DistributedError

SerializedReport = dict[str, Any]
# A native call that lasts this many seconds, on a GPU that is stuck, is taken to wait for it.
LEAST_STALL = 2.0
# A test that sets a shorter limit than this may well be waiting for the timeout error.
SHORT_TIMEOUT = 60.0
SUBTEST_CONTEXT = "_subtest.context"
"""The key that pytest gives the report of a subtest."""


@frozen
class Forked:
    """The zygote's answer to Fork."""

    pid: int


@frozen
class Refused:
    """The zygote's word that it cannot go on."""

    reason: str


@frozen
class Exited:
    """The zygote's word that a rank's process has ended."""

    pid: int
    code: int
    """Negative for a signal."""


@frozen
class Lost:
    """The controller's own word, in place of Exited, that a rank's host is gone."""

    reason: str


@frozen
class Swept:
    """The zygote's answer to Sweep."""


@frozen
class Described:
    """What a number in the journal stands for. It is sent before the number is first used."""

    number: int
    call: Call


@frozen
class Failing:
    """The first word of an exception, sent ahead of Raised, whose traceback takes a while."""


@frozen
class UnseededDraws:
    """A rank's word that the test has drawn numbers from a seed that no other rank has."""


class Origin(enum.Enum):
    """Where an exception came from."""

    OWN = enum.auto()
    """The user's code, or anything it called that is no part of torch.distributed."""
    BACKEND = enum.auto()
    """A call of torch.distributed."""
    LOST_PEER = enum.auto()
    """Such a call, because another rank had gone or given up."""


@frozen
class Raised:
    """An exception that fails the step on this rank."""

    when: str
    """pytest's name for the phase."""
    class_name: str
    message: str
    site: Site | None
    position: int
    """The length of the rank's journal at that time."""
    report: SerializedReport | None = None
    error: DistributedError | None = None
    """The typed kind, if it has one."""
    origin: Origin = Origin.OWN
    xfail_reason: str | None = None
    retry_policies: tuple[int, ...] = ()
    """The indices of the test's retry policies that accept the exception."""
    subtest: str | None = None
    ends_run: bool = False
    is_cut: bool = False
    """The report has only the start and the end of a huge message."""
    time: float = 0.0
    """Set by the controller, here and in a ProbeReply, since a test may mock its rank's clock."""
    journal_lengths: tuple[int, ...] = ()
    """Also set by the controller: how far each rank had come by then."""

    @property
    def lost_peer(self) -> bool:
        return self.origin is Origin.LOST_PEER


@frozen
class Skipped:
    """A skip of the step on this rank."""

    reason: str
    site: Site | None
    position: int


@frozen
class ExpectsFailure:
    """The test's xfail mark, sent early because a crash may follow."""

    reason: str
    class_names: frozenset[str] | None


class FaultKind(enum.Enum):
    """What an injected fault does to its rank."""

    KILL = "kill"
    KILL_JOB = "kill_job"
    FREEZE = "freeze"
    DELAY = "delay"


class Fault(NamedTuple):
    """A fault that a test has asked for."""

    kind: FaultKind
    rank: int
    at_collective: int | None
    seconds: float
    site: Site | None


@frozen
class FaultPlanned:
    """Word that this rank has made the call that plans a fault, for itself or another."""

    fault: Fault


@frozen
class FaultFired:
    """Word that a fault is about to strike this rank."""

    fault: Fault


class Observation(enum.Enum):
    """Something that a rank observes through hooks into torch, and that a check may need."""

    CALLS = enum.auto()
    WAITS = enum.auto()
    """Those for handles and futures, with their errors."""
    GROUPS = enum.auto()
    """Their making and their end."""
    BATCHES = enum.auto()
    TENSOR_USES = enum.auto()
    REPLICAS = enum.auto()
    """Models, optimizers and their steps."""
    DATA = enum.auto()
    """The batches of each DataLoader."""
    FSDP_MODULES = enum.auto()
    FILES = enum.auto()
    CHECKPOINTS = enum.auto()


class BlindSpot(NamedTuple):
    """An observation that a rank could not make."""

    observation: Observation
    reason: str
    remedy: str
    site: Site | None = None


class Observed:
    """The base of the events that are for checks. The controller keeps each in its record."""


@frozen
class Raced(Observed):
    """A use of a buffer that belongs to a call in flight."""

    site: Site | None
    chain: Chain
    by: str
    """The operator or the collective that used it."""
    writes: bool
    call: Call
    is_output: bool


@frozen
class WantsTerminal:
    """A debugger's request for the terminal."""


@frozen
class ReleasedTerminal:
    """Word that the debugger has left its prompt."""


@frozen
class Unwinding:
    """The answer to Cancel: the rank has left its test, and is tearing it down."""


class Activity(enum.Enum):
    """What a thread was doing when its rank was probed."""

    RUNNING = enum.auto()
    """It computes, sleeps or waits for something unknown, and so may go on by itself."""
    WAITS_FOR_CALL = enum.auto()
    """It waits for an operation in the journal."""
    WAITS_IN_TORCH = enum.auto()
    """It is where torch's C++ waits for collectives, but also computes."""
    CREATES_GROUP = enum.auto()
    WAITS_FOR_KEYS = enum.auto()
    WAITS_FOR_THREAD = enum.auto()
    """Only another thread of its rank, which itself waits for peers, can wake it."""
    WAITS_FOR_GPU = enum.auto()
    """It waits for all the work on its GPU."""
    DRAINS_GPU = enum.auto()
    """The test is over, but for the work on its GPU."""
    WAITS_FOR_TASK = enum.auto()
    """It is an idle worker of a Pool, which has no task for it until its peers have returned."""


@frozen
class ThreadView:
    """One thread of a rank, as a probe found it."""

    activity: Activity = Activity.RUNNING
    name: str = ""
    site: Site | None = None
    chain: Chain = ()
    call: Call | None = None
    """What it waits for."""
    position: int | None = None
    """That call's place in the journal; for a wait on a store, a count of such waits."""
    uncertain: bool = False
    """The wait may be able to end without the other ranks."""
    in_communication: bool = False
    """It is inside torch.distributed, even if what it waits for is not known."""
    timeout: float | None = dataclasses.field(default=None, compare=False)
    """The limit that the test put on this wait."""
    stalled_for: float = dataclasses.field(default=0.0, compare=False)
    """The seconds for which it has been in one native call. Measured only beside NCCL."""

    @property
    def has_returned(self) -> bool:
        """Whether it has left the user's code, though its rank has given no result."""
        return self.activity in (Activity.DRAINS_GPU, Activity.WAITS_FOR_TASK)


@frozen
class ProbeReply:
    """The answer to a Probe."""

    journal_length: int
    main: ThreadView = ThreadView()
    others: tuple[ThreadView, ...] = ()
    """Those that wait for peers or might yet issue a call. Idle service threads are left out."""
    group_timeouts: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By name, for every group that the rank is in."""
    has_aborted: bool = False
    """It has aborted a group, which frees the streams that waited in it."""
    has_helpers: bool = dataclasses.field(default=False, compare=False)
    """It sees a process that might set a store's keys, and that other ranks may not see."""
    number: int = dataclasses.field(default=0, compare=False)
    """That of the probe."""
    alarm: float | None = dataclasses.field(default=None, compare=False)
    """The seconds until a timer's signal, which may end any wait."""
    cpu_seconds: float = dataclasses.field(default=0.0, compare=False)
    wants_cpu: bool = dataclasses.field(default=False, compare=False)
    """Its main thread is not asleep. On a busy machine it may still get little time."""
    task_error: Raised | None = dataclasses.field(default=None, compare=False)
    """What ended the last task of a rank that now waits for another."""
    time: float = dataclasses.field(default=0.0, compare=False)

    def limit_of(self, call: Call, thread: ThreadView) -> float:
        """The seconds after which the thread's wait for that call would end by itself."""
        of_group = self.group_timeouts.get(call.group.name) if call.group else None
        limits = (thread.timeout, self.alarm, call.timeout, of_group)
        return min((limit for limit in limits if limit is not None), default=math.inf)


class RecordedWarning(NamedTuple):
    """A warning that a rank's pytest recorded."""

    category: str
    message: str
    path: str
    line: int


class Health(enum.IntEnum):
    """What a rank, or a gang, is still good for. The worst of its ranks is the gang's."""

    CLEAN = enum.auto()
    """It can run the next test."""
    DIRTY = enum.auto()
    """Its collectives work, but it holds something that the next test must not meet."""
    BROKEN = enum.auto()
    """Its collectives cannot be expected to work."""


@frozen
class Finished:
    """A rank's word that it has done the step. Nothing passes without one from each rank."""

    reports: tuple[SerializedReport, ...] = ()
    collected: Mapping[NodeKey, frozenset[str]] = dataclasses.field(default_factory=dict)
    """The ids of the children of each collector."""
    warnings: tuple[RecordedWarning, ...] = ()
    retries: tuple[str, ...] = ()
    """The errors after which a function was retried in place."""
    health: Health = Health.CLEAN
    left_group: bool = False
    """The default group is no longer the one that the step began with."""
    groups_made: int = 0
    """Ranks that differ in this would give their next group different names."""
    saw_error: bool = False
    """Whether a collective raised, even if the test caught that. Its group may not work now."""
    aborted: frozenset[str] = frozenset()
    """The names of the groups that it has aborted."""
    other_threads: bool = False
    never_waited: tuple[Call, ...] = ()
    blind_spots: tuple[BlindSpot, ...] = ()
    imports: Imports = dataclasses.field(default_factory=Imports)
    exit_code: int | None = None
    """What a torch test case passed to sys.exit."""
