"""Gathers what the ranks of a dry run report, and holds once what they have in common."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

from disttest._diagnosis import divergence
from disttest._diagnosis.verdict import Verdict
from disttest._dry_run import verdict as verdicts
from disttest._dry_run.messages import Undecided
from disttest._dry_run.rank_run import RankRun
from disttest._dry_run.schedules import Schedules
from disttest._evidence.records import Halt, Interrupted, RankRecord, Rules
from disttest._protocol import commands, events
from disttest._trace.matching import IssuedCall, Matching

# More would only make the report later: each takes the time to render its traceback.
_MOST_FAILED_RANKS = 16
_MOST_OUTPUTS = 8
_LONGEST_REPEATED_MESSAGE = 1000


class Results:
    """The records and the schedules of the ranks that have had their turn."""

    def __init__(self, size: int, test: commands.NodeKey, rules: Rules, folder: Path) -> None:
        self.ranks_run = 0
        self.reached_test = False
        self.halt: Halt | None = None
        self.chosen: IssuedCall | None = None
        """The first receive from any source for which a sender had to be picked."""
        self.outputs_left_out = 0
        self._test = test
        self._rules = rules
        self._records = [RankRecord(rank, takes_part=False) for rank in range(size)]
        self._schedules = Schedules(size)
        self._undecided: dict[int, Undecided] = {}
        self._cuts: dict[int, int] = {}
        self._lacking: list[int] = []
        self._failed = 0
        self._ends_run = False
        self._known: dict[object, object] = {}
        self._outputs = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._output_places: dict[bytes, tuple[int, int, int]] = {}
        self._output_of: dict[int, tuple[int, int, int]] = {}
        """Where it starts in that file, and the lengths of its short and its whole form."""

    def close(self) -> None:
        self._outputs.close()

    @property
    def is_given_up(self) -> bool:
        """Whether the ranks that are still to come should be spared."""
        return self.halt is not None or self._ends_run or self._failed >= _MOST_FAILED_RANKS

    def add(self, run: RankRun) -> None:
        record = self._records[run.rank] = run.record
        self.ranks_run += 1
        self.reached_test |= run.reached_test
        if run.trace is not None:
            self._schedules.add(run.rank, run.trace)
        if run.undecided is not None:
            self._add_undecided(run.rank, run.undecided)
        if run.cut_at is not None:
            self._cuts[run.rank] = run.cut_at
        if run.lacks_test:
            self._lacking.append(run.rank)
        is_final = any(each.failed and each.xfail_reason is None for each in run.verdicts)
        is_final &= bool(record.raised or record.death or run.halt)
        if run.halt and (self.halt is None or isinstance(run.halt, Interrupted)):
            self.halt = run.halt
        if run.halt or (is_final and not self._failed and record.death):
            self._rules = dataclasses.replace(self._rules, activity=run.rules.activity)
        self._failed += is_final or run.lacks_test or run.cut_at is not None
        self._ends_run |= any(raised.ends_run for raised in record.raised)
        self._keep_output(record, run.member.log())
        record.raised = list(map(self._shared_exception, record.raised))
        record.finished = record.finished and self._shared_result(record.finished)
        record.finished_later = record.finished_later and self._shared_result(record.finished_later)

    def verdict(self, check: Callable[[], None]) -> Verdict:
        """Calls `check` now and then, which may raise."""
        records, undecided, rules = self._records, self._undecided, self._rules
        if self._lacking or self.halt or self.ranks_run < len(records):
            verdict = verdicts.judge_matched(
                records, undecided, Matching(len(records)), rules, self.halt
            )
        else:
            verdict, self.chosen = verdicts.judge_replayed(
                records, undecided, self._cuts, self._schedules, rules, check
            )
        if self._lacking and verdict.stopper is None:
            lacking, test = tuple(sorted(self._lacking)), self._test
            verdict = verdict.with_cause(
                divergence.different_tests(lacking, test.path, (), (test.nodeid,))
            )
        self._load_outputs(verdict)
        return verdict

    def _add_undecided(self, rank: int, undecided: Undecided) -> None:
        source = undecided.source
        if source is not None:
            source = dataclasses.replace(source, group=None, peer=None, root=None)
        key = (undecided.limitation, undecided.site, undecided.by, source and source.site)
        shared = self._known.setdefault(key, dataclasses.replace(undecided, source=source))
        self._undecided[rank] = shared  # type: ignore[assignment]

    def _shared_exception(self, raised: events.Raised) -> events.Raised:
        """Expected ones may be many, so they share a traceback. None is earlier than another."""
        first: events.Raised = self._known.setdefault(  # type: ignore[assignment]
            (raised.class_name, raised.site, raised.subtest), raised
        )
        if first is raised or raised.xfail_reason is None:
            return dataclasses.replace(raised, time=0.0)
        message = raised.message[:_LONGEST_REPEATED_MESSAGE]
        return dataclasses.replace(raised, report=first.report, message=message, time=0.0)

    def _shared_result(self, result: events.Finished) -> events.Finished:
        """Its threads have ended with the rank, so none can yet make a call."""
        reports = tuple(
            (
                each["when"],
                each["outcome"],
                "wasxfail" in each,
                str(each.get(events.SUBTEST_CONTEXT)),
            )
            for each in result.reports
        )
        calls = tuple((call.operation, call.site) for call in result.never_waited)
        places = tuple((each.category, each.path, each.line) for each in result.warnings)
        key = (reports, calls, places, result.retries, result.blind_spots, result.saw_error)
        plain = dataclasses.replace(result, other_threads=False, collected={})
        return self._known.setdefault(key, plain)  # type: ignore[return-value]

    def _keep_output(self, record: RankRecord, log: bytes) -> None:
        """On disk, since it is not known yet which ranks the report will be about."""
        if not record.output:
            return
        digest = hashlib.blake2b(log, digest_size=16).digest()
        if digest not in self._output_places:
            short = record.output.encode(errors="backslashreplace")
            self._output_places[digest] = (self._outputs.tell(), len(short), len(log))
            self._outputs.write(short + log)
        self._output_of[record.rank], record.output = self._output_places[digest], ""

    def _load_outputs(self, verdict: Verdict) -> None:
        leading = [rank for cause in verdict.causes for rank in cause.ranks[:1]]
        leading += [row.ranks[0] for row in verdict.rows]
        blamed = verdict.causes[0].ranks if verdict.causes else ()
        ranks = itertools.chain(leading, blamed, sorted(self._output_of))
        places = dict.fromkeys(filter(None, map(self._output_of.get, ranks)))
        texts = {}
        for place in itertools.islice(places, _MOST_OUTPUTS):
            self._outputs.seek(place[0])
            texts[place] = self._outputs.read(place[1]).decode(), self._outputs.read(place[2])
        for rank, place in self._output_of.items():
            record = self._records[rank]
            record.output, record.log = texts.get(place, ("", None))
            self.outputs_left_out += place not in texts
