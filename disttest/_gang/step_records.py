"""Turns the events of a step into the ranks' records."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from disttest._diagnosis.deadlock import LEAST_STANDSTILL
from disttest._evidence.evidence import Evidence
from disttest._evidence.records import Death, Halt, RankRecord, Rules
from disttest._gang.member import WatchedRank
from disttest._protocol import commands, events
from disttest._trace.files import FileOperation, Signal
from disttest._trace.history import CallHistory
from disttest._trace.saves import Saved

# Across steps, since the reply to a probe may come after the step that sent it.
_probe_numbers = itertools.count(1)


class StepRecords:
    """The records of one step, and the probes that are still to be answered."""

    def __init__(self, members: Sequence[WatchedRank], history: CallHistory, rules: Rules) -> None:
        self.records = [
            RankRecord(rank, takes_part=member.is_alive, gone=not member.is_alive)
            for rank, member in enumerate(members)
        ]
        self.is_closed = False
        """From then on, whatever happens to a rank comes after the verdict's first cause."""
        self.killed: set[int] = set()
        self.unwinding: set[int] = set()
        self.unanswered: dict[int, int] = {}
        self._members = members
        self._history = history
        self._rules = rules
        self._first_signs: dict[int, tuple[float, tuple[int, ...]]] = {}

    def probe(self, records: Iterable[RankRecord], afresh: bool = False) -> None:
        """With `afresh`, a reply that is on its way already does not count."""
        for record in records:
            if afresh or record.rank not in self.unanswered:
                self.unanswered[record.rank] = number = next(_probe_numbers)
                self._members[record.rank].probe(commands.Probe(number))

    def note(self, rank: int, event: object, now: float) -> None:
        record = self.records[rank]
        if isinstance(event, events.Described):
            self._history.describe(rank, event.number, event.call)
        elif isinstance(event, FileOperation | Signal) and not self.is_closed:
            self._history.files.note(rank, event)
        elif isinstance(event, Saved):
            self._history.saves.note(rank, event)
        elif isinstance(event, events.Exited):
            self._note_exit(record, event.code, now)
        elif isinstance(event, events.Lost):
            record.gone, record.lost = True, event.reason
            self.unanswered.pop(rank, None)
        elif isinstance(event, events.ProbeReply):
            self._note_reply(record, dataclasses.replace(event, time=now))
        elif isinstance(event, events.Observed):
            record.observed.append(event)
        elif isinstance(event, events.UnseededDraws):
            record.drew_unseeded = True
        elif self.is_closed:
            self._note_later(record, event)
        else:
            self._note_in_time(record, event, now)

    def evidence(self, halt: Halt | None) -> Evidence:
        """For the verdict. It has the races and conflicts that no earlier verdict had."""
        history, matching = self._history, self._history.matching()
        races, conflicts = history.files.take_races(matching), history.saves.take_conflicts()
        for mark in history.files.marks:
            self.records[mark.rank].marks.append(mark)
        return Evidence(self.records, matching, self._rules, halt, races, conflicts)

    def _note_exit(self, record: RankRecord, code: int, now: float) -> None:
        record.gone = True
        self.unanswered.pop(record.rank, None)
        is_due = self._rules.exits_after_result and record.finished and code == 0
        if not self.is_closed and not is_due:
            record.death = Death(code, now)
        elif self.is_closed and record.rank not in self.killed:
            record.exit_code_later = code

    def _note_reply(self, record: RankRecord, reply: events.ProbeReply) -> None:
        if self.unanswered.get(record.rank) != reply.number:
            return
        del self.unanswered[record.rank]
        if self.is_closed:
            record.reply_later = reply
            return
        if record.reply and reply.time - record.reply.time >= LEAST_STANDSTILL:
            record.earlier_reply = record.reply
        record.reply = reply

    def _note_later(self, record: RankRecord, event: object) -> None:
        match event:
            case events.Finished():
                record.finished_later = event
            case events.Raised():
                record.raised_later.append(event)
        if isinstance(event, events.Unwinding | events.Failing | events.Raised):
            self.unwinding.add(record.rank)

    def _note_in_time(self, record: RankRecord, event: object, now: float) -> None:
        match event:
            case events.Finished() if self._rules.ends_by_exit:
                # Its exit handlers are still to come, and only the exit ends this step.
                record.finished_later, record.reply = event, None
            case events.Finished():
                record.finished = event
            case events.Failing():
                record.failing = True
                self._first_signs[record.rank] = self._sign(now)
            case events.Raised():
                record.failing = False
                time, lengths = self._first_signs.pop(record.rank, self._sign(now))
                record.raised.append(dataclasses.replace(event, time=time, journal_lengths=lengths))
            case events.Skipped():
                record.skipped = record.skipped or event
            case events.ExpectsFailure():
                record.expects_failure = event
            case events.FaultPlanned(fault):
                record.planned.append(fault)
            case events.FaultFired(fault):
                record.fired.append(fault)

    def _sign(self, now: float) -> tuple[float, tuple[int, ...]]:
        return now, tuple(member.journal.length for member in self._members)
