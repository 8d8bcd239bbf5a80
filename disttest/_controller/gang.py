"""The ranks that run tests together, from their fork to their end."""

from __future__ import annotations

import contextlib
import dataclasses
import select
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from disttest._config import backend_names, environment
from disttest._controller.gang_spec import GangSpec
from disttest._controller.held_store import HeldStore
from disttest._controller.member import ForkedMember, Member
from disttest._controller.step import TEARDOWN_LIMIT, Stage, Step, Surroundings
from disttest._diagnosis.history import CallHistory
from disttest._diagnosis.records import Rules
from disttest._diagnosis.verdict import Verdict
from disttest._platform import infrastructure
from disttest._platform.gpu.leases import Lease
from disttest._platform.gpu.placement import Placement
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands
from disttest._protocol.events import Health
from disttest._zygote.client import Zygote

# A short --case-timeout is meant for tests: imports and fixtures' teardown get at least these.
LEAST_START_TIMEOUT = 60.0
_LEAST_END_TIMEOUT = 10.0
_END_TIMEOUT_IF_INTERRUPTED = 1.0
_LIVE_OUTPUT_INTERVAL = 0.05


@dataclasses.dataclass(frozen=True)
class GangSettings:
    """What all the gangs of a run have in common."""

    surroundings: Surroundings
    order: Callable[..., commands.Fork]
    """Makes the order for a rank, from the fields that differ between ranks."""
    case_timeout: float
    observes: bool
    live_output: bool


class Gang:
    """The owner of some ranks and all that they hold: lease, folder, store and call history.

    `start` comes first, then any number of steps, and `end` last, whatever has happened.
    """

    def __init__(
        self,
        spec: GangSpec,
        folder: Path,
        zygotes: Sequence[Zygote],
        lease: Lease | None,
        settings: GangSettings,
    ) -> None:
        self.spec = spec
        self.folder = folder
        self.placement = Placement(lease.devices, spec.size) if lease else None
        self.health = Health.SOUND
        self._zygotes = zygotes
        self._settings = settings
        self._surroundings = settings.surroundings
        self._members: list[Member] = []
        self._history = CallHistory(spec.members)
        self._store: HeldStore | None = None
        self._last: Verdict | None = None
        """None also while a step is under way, so that one which was cut short is not resumed."""
        self._has_fixtures = False
        self._holdings = contextlib.ExitStack()
        if lease is not None:
            self._holdings.callback(lease.release)
        self._holdings.callback(remove_tree, folder)

    def start(self) -> Verdict:
        spec, settings = self.spec, self._settings
        infrastructure.require_open_files(spec.members)
        infrastructure.require_room(self.folder.parent)
        try:
            self._fork()
        except OSError as error:
            raise infrastructure.InfrastructureFailure.of(error, "start the ranks") from None
        is_ours = spec.has_rank_variables
        start = commands.Start(
            pids=tuple(member.pid for member in self._members),
            backend=spec.backend,
            torch_backend=backend_names.torch_name(spec.backend) if is_ours and spec.init else None,
            store_file=self.folder / "store",
            gpu=None,
            held_port=self._store.port if self._store else None,
            observes=settings.observes,
            sanitizes=spec.sanitize,
        )
        placement = self.placement if is_ours else None
        return self._run(
            lambda rank: dataclasses.replace(
                start, gpu=placement.index(rank) if placement else None
            ),
            Rules("start-up", max(settings.case_timeout, LEAST_START_TIMEOUT)),
        )

    def step(self, command: object, rules: Rules) -> Verdict:
        """Gives every rank the command, and judges what comes of it."""
        self._history.start_over()
        verdict = self._run(lambda _: command, rules)
        if isinstance(command, commands.RunTest):
            self._has_fixtures = command.successor is not None or verdict.failed
        for member in self._members:
            member.forget_output()
        return verdict

    def end(self, is_hurried: bool = False) -> Verdict | None:
        """Lets every rank that can still run tear down and exit. Returns the verdict if that fails.

        Hurry after a failure that is final: its report should not wait for a hang that followed it.
        """
        with self._holdings:
            failure = None
            for command, rules in self._last_steps(is_hurried):
                verdict = self._run(lambda _, command=command: command, rules)  # type: ignore[misc]
                if verdict.failed:
                    failure = failure.followed_by(verdict) if failure else verdict
            return failure

    def _last_steps(self, is_hurried: bool) -> Iterator[tuple[object, Rules]]:
        if (last := self._last) is None:
            return
        timeout = (
            TEARDOWN_LIMIT if is_hurried else max(self._settings.case_timeout, _LEAST_END_TIMEOUT)
        )
        if self._surroundings.interruption():
            timeout = _END_TIMEOUT_IF_INTERRUPTED
            self._surroundings = dataclasses.replace(self._surroundings, interruption=lambda: None)

        def rules(activity: str) -> Rules:
            is_broken = self.health is Health.BROKEN
            return Rules(
                activity,
                timeout,
                check_collectives=last.rules.check_collectives and not is_broken,
                ends_gang=True,
                gang_is_broken=is_broken,
                expected_exit_code=last.rules.expected_exit_code,
                allows_any_exit=last.rules.allows_any_exit,
            )

        if self._has_fixtures:
            yield commands.TearDown(), rules("teardown")
        is_settled = self.health is not Health.BROKEN and not self._history.matching().incomplete
        timeout = min(timeout, LEAST_START_TIMEOUT)
        yield commands.Quit(is_settled), dataclasses.replace(rules("shutdown"), ends_by_exit=True)

    def _fork(self) -> None:
        spec = self.spec
        if spec.has_rank_variables:
            self._store = HeldStore()
            self._holdings.callback(self._store.close)
        for zygote in self._zygotes:
            self._holdings.callback(zygote.sweep)
        for rank in range(spec.members):
            order = self._settings.order(
                rank=None if spec.single_process else rank,
                size=spec.members,
                files=commands.RankFiles(self.folder / f"rank-{rank}"),
                variables=self._variables(rank),
                inherits_variables=spec.torch_spawn is None,
            )
            prefix = "" if spec.single_process else f"[rank {rank}] "
            zygote = self._zygotes[rank % len(self._zygotes)]
            member = ForkedMember(zygote, order, prefix if self._settings.live_output else None)
            self._holdings.callback(member.close)
            self._members.append(member)

    def _variables(self, rank: int) -> dict[str, str]:
        spec, placement = self.spec, self.placement
        variables = dict(spec.torch_spawn.variables if spec.torch_spawn else ())
        if self._store is not None:
            variables |= environment.rank_variables(rank, spec.size, self._store.port)
            variables |= placement.variables(rank) if placement else {}
            variables |= {} if spec.init else {environment.AGENT_STORE_VARIABLE: "True"}
        elif placement:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(placement.devices)
        return variables

    def _run(self, command_for: Callable[[int], object], rules: Rules) -> Verdict:
        rules = dataclasses.replace(rules, single_process=self.spec.single_process)
        self._last = None
        step = Step(self._members, self._history, rules, self._surroundings)
        for rank, member in enumerate(self._members):
            member.send(command_for(rank))
        step.advance()
        while step.stage is not Stage.DONE:
            for rank, event in self._events(step.longest_wait):
                step.note(rank, event)
            step.advance()
        for record, member in zip(step.records, self._members, strict=True):
            member.show_output(to_the_end=True)
            record.output = member.output()
            record.stack = member.stack() if record.gone and record.takes_part else ""
        self._last = verdict = step.verdict()
        for record, member in zip(step.records, self._members, strict=True):
            record.log = member.log() if verdict.failed else None
        self.health = max(self.health, verdict.health)
        return verdict

    def _events(self, timeout: float) -> Iterator[tuple[int, object]]:
        """Waits that long at most."""
        if self._settings.live_output:
            timeout = min(timeout, _LIVE_OUTPUT_INTERVAL)
        if any(zygote.exit_codes for zygote in self._zygotes):
            timeout = 0
        waiter = select.poll()
        for source in (*self._members, *self._zygotes, self._store):
            if source is not None and (fd := source.fileno()) is not None:
                waiter.register(fd, select.POLLIN)
        readable = {fd for fd, _ in waiter.poll(timeout * 1000)}
        if self._store is not None and self._store.fileno() in readable:
            self._store.serve()
        for zygote in self._zygotes:
            if zygote.fileno() in readable:
                zygote.read()
            zygote.check_awake()
        for rank, member in enumerate(self._members):
            for event in member.events(member.fileno() in readable):
                yield rank, event
            member.show_output()
