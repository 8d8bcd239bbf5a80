"""Judges a step: a pure function of what the ranks reported and how they ended."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from disttest import _checks, errors
from disttest._checks._check import Effect
from disttest._diagnosis import divergence, failures, hangs, out_of_step, skipped_backward, xfail
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence import advice, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import NOT_CHECKED, Finding
from disttest._evidence.records import Deadlocked, Interrupted
from disttest._protocol.events import Health, Origin

_LEAVE_TOGETHER = (
    "Wait for all calls, and call dist.barrier(), before a rank destroys a group or exits: a call, "
    "new_group too, can return on one rank while another still needs the connection"
)


def judge(evidence: Evidence) -> Verdict:
    return _Judge(evidence).verdict()


class _Judge:
    """The causes of one step's failure, as they are gathered and ordered. The first is first."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._records, self._rules = evidence.records, evidence.rules
        self._all_skipped = all(record.skipped for record in self._records)
        self._causes: list[Finding] = []
        self._allowed: list[Finding] = []
        self._not_checked: list[Finding] = []
        self._warnings: list[Finding] = []

    def verdict(self) -> Verdict:
        evidence, records, rules = self._evidence, self._records, self._rules
        self._add_own_failures()
        self._add_halt(is_explained=self._add_lone_skip() | self._add_wrong_calls())
        self._add_omissions()
        self._add_wrong_data()
        self._add_unchecked_and_warnings()
        self._causes = self._causes or list(failures.rejected_reports(records))
        if rules.gang_is_broken:
            self._causes = [each for each in self._causes if not _comes_of_broken_gang(each)]
        self._trace_back()
        later: list[Finding] = [*failures.exceptions(records, later=True)]
        later += (*failures.late_deaths(records, rules), *hangs.slow_teardowns(records))
        aftermath = [cause for cause in later if not _comes_of_broken_gang(cause)]
        verdict = Verdict(Outcome.PASSED, records, evidence.matching, rules, allowed=self._allowed)
        if not self._causes and not aftermath:
            outcome = Outcome.SKIPPED if self._all_skipped else Outcome.PASSED
            return dataclasses.replace(
                verdict, outcome=outcome, health=_health(evidence), warnings=self._warnings
            )
        is_mid_step = evidence.halt is not None or any(
            each.raised or each.death or each.lost for each in records
        )
        verdict = dataclasses.replace(
            verdict,
            outcome=Outcome.FAILED,
            causes=[*self._causes, *later],
            rows=evidence.rows if is_mid_step else (),
            aftermath=aftermath,
            not_checked=self._not_checked,
        )
        return xfail.apply(verdict, self._causes) if self._causes else verdict.led_by(aftermath)

    def _check(self, effect: Effect) -> list[Finding]:
        """Runs the checks for bugs with that effect, and returns the findings that count."""
        checks = _checks.all_checks().values() if self._rules.check_collectives else ()
        runs = (check.run(self._evidence) for check in checks if check.effect is effect)
        return self._sort_out(finding for run in runs for finding in run)

    def _sort_out(self, findings: Iterable[Finding]) -> list[Finding]:
        counting: list[Finding] = []
        for finding in findings:
            if finding.kind in self._rules.allowed:
                self._allowed.append(finding)
            else:
                (self._not_checked if finding.kind == NOT_CHECKED else counting).append(finding)
        return counting

    def _add_own_failures(self) -> None:
        """Exceptions and deaths: those that stand alone first, and of those the earliest."""
        self._causes = sorted(
            (*failures.exceptions(self._records), *failures.deaths(self._evidence)),
            key=lambda cause: (cause.is_consequence, xfail.was_expected(cause), cause.time),
        )

    def _add_lone_skip(self) -> bool:
        """An abort or a lost connection may only mean that the ranks' paths parted at the skip."""
        if (skip := divergence.lone_skip(self._records)) is None:
            return False

        def may_follow(cause: Finding) -> bool:
            is_death = isinstance(cause, failures.Died)
            is_abort = is_death and isinstance(cause.error, errors.TensorShapeMismatch)
            return cause.is_consequence or is_abort or xfail.was_expected(cause)

        before = [cause for cause in self._causes if not may_follow(cause)]
        self._causes = [*before, skip, *filter(may_follow, self._causes)]
        return True

    def _add_wrong_calls(self) -> bool:
        """Returns whether there are any, since they explain a deadlock."""
        if isinstance(self._evidence.halt, Interrupted):
            return False
        if found := self._check(Effect.DERAILS):
            self._causes = [found[0], *(each.as_consequence() for each in self._causes)]
        else:
            self._causes += (found := self._check(Effect.MAY_HANG))
        return bool(found)

    def _add_halt(self, is_explained: bool) -> None:
        """A deadlock, a timeout or a signal. Only the last comes before the ranks' own failures."""
        halt = self._evidence.halt
        if halt is not None and not (is_explained and isinstance(halt, Deadlocked)):
            place = 0 if isinstance(halt, Interrupted) else len(self._causes)
            self._causes.insert(place, hangs.halted(halt, self._evidence))

    def _add_omissions(self) -> None:
        """What is wrong with a step in which no rank complained."""
        if self._causes:
            return
        records = self._records
        missing = list(failures.missing_results(records, self._rules))
        if self._all_skipped:
            self._causes = [cause for cause in missing if isinstance(cause, failures.NoResult)]
            return
        self._causes = [*divergence.misfired_faults(records, self._rules.has_next_phase)]
        if any(record.ends_job for record in records):
            return  # The other ranks were killed where they waited.
        self._causes += (*divergence.lone_subtest_skips(records), *missing)
        self._causes += self._check(Effect.LEFT_OVER)

    def _add_wrong_data(self) -> None:
        comes_first = not self._causes or isinstance(self._causes[0], failures.Exceptions)
        place = 0 if comes_first else len(self._causes)
        self._causes[place:place] = self._check(Effect.WRONG_DATA)

    def _add_unchecked_and_warnings(self) -> None:
        """These fail a step only if nothing else has, and a warning only if a filter says so."""
        rules = self._rules
        if rules.check_collectives:
            self._sort_out(_checks.blind_spots(self._evidence))
        if self._causes:
            return
        if self._not_checked and not self._all_skipped:
            self._causes, self._not_checked = self._not_checked, []
        elif not rules.ends_gang:
            self._warnings = self._check(Effect.WARNS)
            self._causes = list(filter(rules.is_error, self._warnings)) if rules.is_error else []

    def _trace_back(self) -> None:
        """Looks behind the first cause for what brought it about."""
        evidence, causes = self._evidence, self._causes
        if causes and causes[0].is_consequence:
            causes[:1] = _source_of_lost_connection(causes[0], evidence)
        if causes and (late := hangs.late_arrival(causes[0], evidence)):
            causes[0] = late
        for search in (skipped_backward.find, out_of_step.find):
            if causes and (parting := search(causes[0], evidence)):
                causes[:1] = (parting, causes[0].as_consequence())
        # Nothing else in the step can be trusted then, since a part of it is not known.
        if lost := failures.lost_host(self._records, self._rules):
            raised = [each for each in causes if isinstance(each, failures.Exceptions)]
            causes[:] = (lost, *(each.as_consequence() for each in raised))


def _source_of_lost_connection(lost: Finding, evidence: Evidence) -> list[Finding]:
    """No rank failed or died of itself, so point at those that closed their connections."""
    left = tuple(
        each.rank
        for each in evidence.records
        if each.finished and not each.raised and (each.gone or each.finished.left_group)
    )
    if not left:
        return [lost.as_consequence(False)]
    summary = "finished and left its group while others were still using it"
    missed = next((each for each in evidence.matching.incomplete if {*left} & {*each.absent}), None)
    if missed is None:
        summary += f", and cut off {wording.ranks(lost.ranks)}{wording.at(lost.site)}"
        remedy = (_LEAVE_TOGETHER,)
        cut = Finding("CommunicationError", left, None, summary, advice=remedy, error=lost.error)
        return [cut, lost]
    left, call = tuple(rank for rank in left if rank in missed.absent), missed.call
    summary += f", and never came to the {wording.operation(call)}{wording.at(call.site)}"
    facts = ("CommunicationError", left, None, summary)
    rows = evidence.rows_of(missed)
    early = failures.LeftEarly(*facts, advice=(advice.SAME_ORDER,), rows=rows, error=lost.error)
    return [early, lost]


def _comes_of_broken_gang(cause: Finding) -> bool:
    """Whether it is what must be expected of collectives once they are out of step."""
    match cause:
        case failures.Exceptions():
            return cause.first.origin is not Origin.OWN and not cause.first.ends_run
        case failures.Died():
            return not isinstance(cause.error, errors.ProcessFailure)
    return isinstance(cause, hangs.Hang) and cause.in_communication


def _health(evidence: Evidence) -> Health:
    records, matching = evidence.records, evidence.matching
    results = [record.finished for record in records if record.finished and not record.gone]
    if len(results) < len(records) or any(each.saw_error or each.exit_code for each in results):
        return Health.BROKEN
    health = max(result.health for result in results)
    if matching.mismatches or (matching.incomplete and not evidence.rules.check_collectives):
        return Health.BROKEN
    if matching.incomplete:  # A thread may yet make the calls, or did so unseen.
        is_open = any(result.other_threads for result in results)
        return max(health, Health.DIRTY if is_open else Health.BROKEN)
    is_uneven = len({result.groups_made for result in results}) > 1
    if is_uneven or any(result.never_waited for result in results):
        return max(health, Health.DIRTY)
    return health
