"""Listens for ranks that another launcher has started, and sorts them into jobs."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Collection
from pathlib import Path
from time import monotonic

from disttest._attach import mailbox
from disttest._attach.job import Job
from disttest._attach.member import AttachedMember
from disttest._attach.results import Results
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.finding import not_checked
from disttest._evidence.records import Deadlocked, Halt, Interrupted, Rules
from disttest._frozen import frozen
from disttest._gang.deadlock_detector import Notify
from disttest._platform import descriptors
from disttest._platform.scratch import remove_tree
from disttest._protocol import commands

_ANSWER_LIMIT = 1.0
_REPORT_LIMIT = 30.0
# Whoever drives this comes back sooner, so a longer gap is time spent suspended.
_LONGEST_GAP = 0.5


class Jobs:
    """All the jobs below one process. A job may outlast the step in which it began."""

    def __init__(self, listener: mailbox.Listener, notify: Notify) -> None:
        self.mailbox, self._listener = listener
        self.results = Results()
        self.running: list[Job] = []
        self._settings = self.mailbox.read_settings()
        self._last_reading, self._now = monotonic(), 0.0
        self._notify = notify
        self._rules = Rules()
        self._newcomers: list[AttachedMember] = []
        self._launchers: list[AttachedMember] = []
        """Those that wait until the ranks have reported."""
        self._stuck: list[Job] = []

    @property
    def members(self) -> list[AttachedMember]:
        """Those that are still there."""
        return [each for job in self.running for each in job.members.values() if not each.has_gone]

    def preparation(self) -> Callable[..., None]:
        """What the process that runs single_process tests must call, with its pytest config."""
        return _Preparation(self.mailbox.folder)

    def begin(self, rules: Rules) -> None:
        """The jobs that start from now on are watched by these rules."""
        self.results = Results()
        self._rules = Rules(
            "the job",
            rules.timeout,
            rules.timeout_source,
            sanitize=rules.sanitize,
            allowed=rules.allowed,
            is_error=rules.is_error,
            exits_after_result=True,
        )
        settings = self._settings._replace(
            observes=rules.check_collectives, sanitizes=rules.sanitize
        )
        if settings != self._settings:
            self.mailbox.write_settings(settings)
            self._settings = settings

    def filenos(self) -> list[int | None]:
        return [
            self._listener.fileno(),
            *(each.fileno() for each in self._newcomers + self.members),
        ]

    def advance(self) -> bool:
        """Returns whether a job has been found stuck, which is then judged."""
        self._read()
        if self._launchers:
            self._collect_reports()
        for job in list(self.running):
            if job.is_over:
                self._end(job)
            elif not self.results.is_halted and job.is_stuck(self._now):
                self.results.add(job, job.verdict(self._now, Deadlocked()), is_halted=True)
                self.running.remove(job)
                self._stuck.append(job)
        return self.results.is_halted

    def end_stuck(self) -> None:
        """Not before their launcher is out of the way, or it would report their deaths."""
        # An idle worker has its pool's lock, without which the test could not close the pool.
        self._signal(
            self._stuck, signal.SIGKILL, spared={pid for job in self._stuck for pid in job.idle}
        )
        while self._stuck:
            self._stuck.pop().close()

    def note_interruption(self, reason: str) -> None:
        """Keeps where the ranks are, for the report if the signal should end their launcher."""
        self._probe()
        for job in self.running:
            self.results.add(job, job.verdict(self._now, Interrupted(reason)))

    def stop(self, halt: Halt) -> None:
        """Ends all ranks, which first write their stacks."""
        self._probe()
        for job in self.running:
            job.close_records()
        self._signal(self.running, signal.SIGSTOP, commands.STACK_SIGNAL, signal.SIGCONT)
        self._wait_until(lambda: not self.members)
        self._signal(self.running, signal.SIGKILL)
        for job in list(self.running):
            self._end(job, halt)

    def conclude(self, starter: Verdict, is_command: bool = False) -> Verdict:
        """Joins the verdict on the process that started the jobs with those on the jobs."""
        self._read()
        for job in list(self.running):
            if all(member.has_gone for member in job.members.values()):
                self._end(job)
            elif (verdict := job.verdict(self._now)) and verdict.failed:
                self.results.add(job, verdict)
        for problem in self.mailbox.take_problems():
            remedy = "Run the ranks on a Python and a torch that disttest supports"
            reason = f"it cannot be watched ({problem})"
            self.results.unchecked.append(not_checked("a process", (), None, reason, remedy))
        return self.results.joined_with(starter, is_command)

    def close(self) -> None:
        self.end_stuck()
        self._listener.close()
        for member in self._newcomers + self._launchers:
            member.close()
        for job in self.running:
            job.close()
        remove_tree(self.mailbox.folder)

    def _read(self) -> None:
        reading = monotonic()
        self._now += min(reading - self._last_reading, _LONGEST_GAP)
        self._last_reading = reading
        with contextlib.suppress(BlockingIOError):
            while True:
                self._newcomers.append(AttachedMember(self._listener.accept()[0]))
        for job in self.running:
            job.read(self._now)
        for member in list(self._newcomers):
            if join := member.read_join():
                (job := self._job_for(join)).add(member, self._now)
                job.read(self._now)
            elif member.asks_for_reports:
                self._launchers.append(member)
            elif member.has_gone:
                member.close()
            else:
                continue
            self._newcomers.remove(member)

    def _job_for(self, join: mailbox.Join) -> Job:
        job = next((each for each in self.running if each.has_room_for(join)), None)
        if job is None:
            job = Job(join, self.results.note_start(join), self._rules, self._notify, self.mailbox)
            self.running.append(job)
        return job

    def _end(self, job: Job, halt: Halt | None = None) -> None:
        self.results.add(job, job.verdict(self._now, halt))
        self.running.remove(job)
        job.close()

    def _collect_reports(self) -> None:
        launchers, self._launchers = self._launchers, []
        for member in self.members:
            member.probe(mailbox.Report())
        self._probe(_REPORT_LIMIT)  # A rank answers in order.
        for launcher in launchers:
            launcher.close()

    def _probe(self, limit: float = _ANSWER_LIMIT) -> None:
        self._read()
        for job in self.running:
            job.probe()
        self._wait_until(lambda: all(job.has_all_answers for job in self.running), limit)

    def _wait_until(self, is_done: Callable[[], bool], limit: float = _ANSWER_LIMIT) -> None:
        deadline = monotonic() + limit
        while not is_done() and (left := deadline - monotonic()) > 0:
            descriptors.readable(self.filenos(), left)
            self._read()

    def _signal(self, jobs: list[Job], *numbers: int, spared: Collection[int] = ()) -> None:
        for number in numbers:
            for member in (member for job in jobs for member in job.members.values()):
                # A test's own process is its gang's to end.
                if member.join.stack is not None and member.pid not in spared:
                    member.signal(number)


@frozen
class _Preparation:
    """A call of `arm_for_tests` that the controller can send without importing torch."""

    folder: Path

    def __call__(self, config: object) -> None:
        from disttest._attach.rank.arming import arm_for_tests

        arm_for_tests(self.folder, config)  # type: ignore[arg-type]
