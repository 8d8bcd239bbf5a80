"""The ranks that run tests together, from their fork to their end."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from disttest import _backends, _checks
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.records import Halt, Rules
from disttest._frozen import frozen
from disttest._gang.held_store import HeldStore
from disttest._gang.local_ranks import HostRanks
from disttest._gang.member import Member
from disttest._gang.spec import GangSpec
from disttest._gang.step import TEARDOWN_LIMIT, Stage, Step, StepContext
from disttest._platform import descriptors
from disttest._protocol import commands
from disttest._protocol.events import Health
from disttest._protocol.places import Node
from disttest._trace.history import CallHistory

# A short --case-timeout is meant for tests: imports and fixtures' teardown get at least these.
LEAST_START_TIMEOUT = 60.0
LEAST_END_TIMEOUT = 10.0
END_TIMEOUT_IF_INTERRUPTED = 1.0
LIVE_OUTPUT_INTERVAL = 0.05


class StartedJobs(Protocol):
    """The jobs that single_process tests start themselves."""

    def preparation(self) -> Callable[..., None]: ...

    def begin(self, rules: Rules) -> None: ...

    def filenos(self) -> list[int | None]: ...

    def advance(self) -> bool: ...

    def end_stuck(self) -> None: ...

    def stop(self, halt: Halt) -> None: ...

    def conclude(self, starter: Verdict) -> Verdict: ...

    def close(self) -> None: ...


@frozen
class GangSettings:
    """What a gang is told beside its spec."""

    context: StepContext
    case_timeout: float
    observes: bool
    live_output: bool
    nodes: tuple[Node, ...] = ()
    """Empty if there is only one."""
    unshared: str | None = None
    """Why the ranks cannot share a folder, if they cannot."""
    replaces_backend: bool = False
    jobs: StartedJobs | None = None


class Gang:
    """The owner of some ranks, on whatever hosts, and of their store and call history.

    `start` comes first, then any number of steps, and `end` last, whatever has happened.
    """

    def __init__(
        self,
        spec: GangSpec,
        folder: Path,
        hosts: Sequence[HostRanks],
        store: HeldStore | None,
        settings: GangSettings,
    ) -> None:
        self.spec = spec
        self.folder = folder
        self.health = Health.CLEAN
        self._hosts = hosts
        self._store = store
        self._settings = settings
        self._context = settings.context
        self._members: list[Member] = []
        self._history = CallHistory(spec.members, _checks.notable)
        self._last: Verdict | None = None
        """None also while a step is under way, so that one which was cut short is not resumed."""
        self._has_fixtures = False
        self._holdings = contextlib.ExitStack()
        for holding in filter(None, (store, settings.jobs, *hosts)):
            self._holdings.callback(holding.close)

    @property
    def shared_gpu_note(self) -> str | None:
        return next(filter(None, (host.shared_gpu_note for host in self._hosts)), None)

    def start(self) -> Verdict:
        spec, settings = self.spec, self._settings
        for host in reversed(self._hosts):
            host.begin()
        self._members = [member for host in self._hosts for member in host.members()]
        makes_group = spec.has_rank_variables and spec.init
        start = commands.Start(
            pids=tuple(member.pid for member in self._members),
            backend=spec.backend,
            torch_backend=_backends.torch_name(spec.backend) if makes_group else None,
            store_file=self.folder / "store" if len(self._hosts) == 1 else None,
            held_port=self._store.port if self._store else None,
            observes=settings.observes,
            sanitizes=spec.sanitize,
            unshared=settings.unshared,
            replaces_backend=settings.replaces_backend,
            prepare=settings.jobs.preparation() if settings.jobs else None,
        )
        return self._run(start, Rules("start-up", max(settings.case_timeout, LEAST_START_TIMEOUT)))

    def step(self, command: object, rules: Rules) -> Verdict:
        """Gives every rank the command, and judges what comes of it."""
        self._history.start_over()
        verdict = self._run(command, rules)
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
                verdict = self._run(command, rules)
                if verdict.failed:
                    failure = failure.followed_by(verdict) if failure else verdict
            return failure

    def _last_steps(self, is_hurried: bool) -> Iterator[tuple[object, Rules]]:
        if (last := self._last) is None:
            return
        timeout = (
            TEARDOWN_LIMIT if is_hurried else max(self._settings.case_timeout, LEAST_END_TIMEOUT)
        )
        if self._context.interruption():
            timeout = END_TIMEOUT_IF_INTERRUPTED
            self._context = dataclasses.replace(self._context, interruption=lambda: None)

        def rules(activity: str) -> Rules:
            is_broken = self.health is Health.BROKEN
            return Rules(
                activity,
                timeout,
                check_collectives=last.rules.check_collectives and not is_broken,
                allowed=last.rules.allowed,
                ends_gang=True,
                gang_is_broken=is_broken,
                expected_exit_code=last.rules.expected_exit_code,
                allows_any_exit=last.rules.allows_any_exit,
            )

        if self._has_fixtures:
            yield commands.TearDown(), rules("teardown")
        is_settled = self.health is not Health.BROKEN and not self._history.matching().incomplete
        timeout = timeout if timeout == math.inf else min(timeout, LEAST_START_TIMEOUT)
        yield commands.Quit(is_settled), dataclasses.replace(rules("shutdown"), ends_by_exit=True)

    def _run(self, command: object, rules: Rules) -> Verdict:
        rules = dataclasses.replace(
            rules, single_process=self.spec.single_process, nodes=self._settings.nodes
        )
        self._last = None
        step, jobs = Step(self._members, self._history, rules, self._context), self._settings.jobs
        if jobs is not None:
            jobs.begin(rules)
        for member in self._members:
            member.send(command)
        step.advance()
        while step.stage is not Stage.DONE:
            for rank, event in self._events(step.longest_wait):
                step.note(rank, event)
            if jobs is not None and jobs.advance():
                step.abandon()
            step.advance()
            if jobs is not None and step.halt is not None:
                jobs.stop(step.halt)  # Before their parent's death takes them along.
            if jobs is not None and step.stage is Stage.UNWINDING:
                jobs.end_stuck()
        for record, member in zip(step.records, self._members, strict=True):
            member.show_output(to_the_end=True)
            record.output = member.output()
            record.stack = member.stack() if record.gone and record.takes_part else ""
        self._last = own = step.verdict()
        verdict = jobs.conclude(own) if jobs else own
        for record, member in zip(step.records, self._members, strict=True):
            record.log = member.log() if verdict.failed else None
        self.health = max(self.health, verdict.health)
        return verdict

    def _events(self, timeout: float) -> Iterator[tuple[int, object]]:
        """Waits that long at most."""
        if self._settings.live_output:
            timeout = min(timeout, LIVE_OUTPUT_INTERVAL)
        if any(host.has_news for host in self._hosts):
            timeout = 0
        own = (source.fileno() for source in (*self._members, self._store) if source is not None)
        of_hosts = (fd for host in self._hosts for fd in host.filenos())
        of_jobs = self._settings.jobs.filenos() if self._settings.jobs else ()
        readable = descriptors.readable([*own, *of_hosts, *of_jobs], timeout)
        if self._store is not None and self._store.fileno() in readable:
            self._store.serve()
        for host in self._hosts:
            host.read(readable)
        for rank, member in enumerate(self._members):
            for event in member.events(member.fileno() in readable):
                yield rank, event
            member.show_output()
