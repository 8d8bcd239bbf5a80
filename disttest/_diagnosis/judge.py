"""Judges a step: a pure function of what the ranks reported and how they ended."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from disttest import errors
from disttest._diagnosis import causes
from disttest._diagnosis.causes import Cause
from disttest._diagnosis.findings import (
    collectives,
    divergence,
    failures,
    hangs,
    nccl,
    out_of_step,
    silent,
)
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence import rows
from disttest._evidence.records import Deadlocked, Halt, Interrupted, RankRecord, Rules
from disttest._evidence.waits import Waits
from disttest._protocol.events import Health, Origin
from disttest._trace.matching import Matching

_EXPLAIN_A_HALT = (
    causes.Mismatch,
    causes.LoneSkip,
    causes.CrossedTags,
    causes.HalfBatched,
    causes.StreamKnot,
)


@dataclasses.dataclass
class _Evidence:
    """All that is known of the step."""

    records: Sequence[RankRecord]
    matching: Matching
    rules: Rules
    halt: Halt | None

    @functools.cached_property
    def waits(self) -> Waits:
        return Waits(self.records, self.matching, self.rules.check_collectives)

    @functools.cached_property
    def rows(self) -> list[rows.Row]:
        return rows.of_ranks(self.records, self.waits.by_rank(), self.rules.is_dry_run)

    @functools.cached_property
    def doubts(self) -> list[causes.Doubt]:
        is_checked = self.rules.check_collectives and not self.rules.ends_gang
        found = list(collectives.doubts(self.records, self.matching)) if is_checked else []
        if is_checked and self.rules.sanitize:
            found.extend(silent.doubtful_partners(self.records, self.matching))
        return found

    @property
    def all_skipped(self) -> bool:
        return all(record.skipped for record in self.records)


def judge(
    records: Sequence[RankRecord], matching: Matching, rules: Rules, halt: Halt | None = None
) -> Verdict:
    evidence = _Evidence(records, matching, rules, halt)
    found: list[Cause] = []
    for ranking_pass in _PASSES:
        found = ranking_pass(evidence, found)
    later: list[Cause] = [
        *failures.exceptions(records, later=True),
        *failures.late_deaths(records, rules),
    ]
    later += hangs.slow_teardowns(records)
    aftermath = [cause for cause in later if not _comes_of_broken_gang(cause, evidence)]
    if not found and not aftermath:
        outcome = Outcome.SKIPPED if evidence.all_skipped else Outcome.PASSED
        health = _health(evidence)
        return Verdict(outcome, records, matching, rules, health=health, doubts=evidence.doubts)
    is_mid_step = halt is not None or any(
        each.raised or each.death or each.lost for each in records
    )
    table = evidence.rows if is_mid_step else ()
    verdict = Verdict(
        Outcome.FAILED, records, matching, rules, [*found, *later], table, aftermath=aftermath
    )
    return _apply_xfail(verdict, found) if found else verdict.led_by(aftermath)


def _rank_failures(evidence: _Evidence, _: list[Cause]) -> list[Cause]:
    """Exceptions and deaths: those that stand alone first, and of those the earliest."""
    records = evidence.records
    own = [
        *failures.exceptions(records),
        *failures.deaths(records, evidence.matching, evidence.rules),
    ]
    return sorted(own, key=lambda cause: (cause.is_consequence, _is_xfailed(cause), cause.time))


def _lone_skip(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """An abort or a lost connection may only mean that the ranks' paths parted at the skip."""
    if (skip := divergence.lone_skip(evidence.records)) is None:
        return found

    def stands_alone(cause: Cause) -> bool:
        is_death = isinstance(cause, causes.Died)
        is_abort = is_death and isinstance(cause.error, errors.TensorShapeMismatch)
        return not (cause.is_consequence or is_abort or _is_xfailed(cause))

    return [*filter(stands_alone, found), skip, *(each for each in found if not stands_alone(each))]


def _mismatch(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """Whatever follows a mismatched call is its consequence."""
    records, matching, halt = evidence.records, evidence.matching, evidence.halt
    if not evidence.rules.check_collectives or isinstance(halt, Interrupted):
        return found
    matched, ran_to_its_end = matching.mismatch, not found and halt is None
    if not matched or not collectives.counts_against_test(
        matched, records, matching, ran_to_its_end
    ):
        return found
    first = collectives.mismatch(matched, records, hangs=isinstance(halt, Deadlocked))
    return [first, *(dataclasses.replace(cause, is_consequence=True) for cause in found)]


def _nccl_rules(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """Messages that went astray explain whatever follows. A hang that gloo let pass does not."""
    records, matching, rules = evidence.records, evidence.matching, evidence.rules
    if not rules.check_collectives or isinstance(evidence.halt, Interrupted):
        return found
    if crossed := nccl.crossed_tags(records, matching):
        return [crossed, *found]
    is_over = not rules.ends_gang and all(each.finished and not each.saw_error for each in records)
    hang = nccl.may_hang(records, matching, is_over)
    return [*found, hang] if hang else found


def _halt(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """A deadlock, a timeout or a signal. Only the last comes before the ranks' own failures."""
    halt = evidence.halt
    if halt is None:
        return found
    is_explained = any(isinstance(cause, _EXPLAIN_A_HALT) for cause in found)
    if isinstance(halt, Deadlocked) and is_explained:
        return found
    cause = hangs.halted(halt, evidence.records, evidence.waits, evidence.rows, evidence.rules)
    return [cause, *found] if isinstance(halt, Interrupted) else [*found, cause]


def _omissions(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """What is wrong with a step in which no rank complained."""
    records, rules = evidence.records, evidence.rules
    if found:
        return found
    found = list(failures.missing_results(records, rules))
    if evidence.all_skipped:
        return [cause for cause in found if isinstance(cause, causes.NoResult)]
    found[:0] = [*divergence.misfired_faults(records), *divergence.lone_subtest_skips(records)]
    was_upset = any(
        each.struck_on_purpose or each.saw_error or (each.death and not rules.ends_by_exit)
        for each in records
    )
    if rules.check_collectives and not was_upset:
        found.extend(collectives.left_over(records, evidence.matching))
    return found


def _corruption(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """Wrong data explains a failed assertion, but not a hang, a death or calls out of step."""
    records, matching, rules = evidence.records, evidence.matching, evidence.rules
    if not rules.check_collectives:
        return found
    wrong: list[Cause | None] = [*silent.races(records), silent.wrong_layout(records, matching)]
    is_in_step = not (matching.mismatch or matching.incomplete)
    if rules.sanitize and is_in_step and not any(each.saw_error for each in records):
        wrong += [silent.wrong_partners(records, matching), silent.diverged_replicas(records)]
    if found and not isinstance(found[0], causes.Exceptions):
        return [*found, *filter(None, wrong)]
    return [*filter(None, wrong), *found]


def _doubts_made_errors(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    is_error = evidence.rules.is_error
    if found or is_error is None:
        return found
    return [doubt for doubt in evidence.doubts if is_error(doubt)]


def _rejected_reports(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    return found or list(failures.rejected_reports(evidence.records))


def _excuse_broken_gang(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    if not evidence.rules.gang_is_broken:
        return found
    return [cause for cause in found if not _comes_of_broken_gang(cause, evidence)]


def _source_of_lost_connection(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """No rank failed or died of itself, so point at those that closed their connections."""
    if not found or not found[0].is_consequence:
        return found
    left = tuple(
        each.rank
        for each in evidence.records
        if each.finished and (each.gone or each.finished.left_group)
    )
    if left:
        return [causes.LeftGroup(left, None, error=found[0].error), *found]
    return [dataclasses.replace(found[0], is_consequence=False), *found[1:]]


def _late_arrival(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    late = found and hangs.late_arrival(found[0], evidence.matching, evidence.rows)
    return [late, *found[1:]] if late else found


def _earlier_parting(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    parting = found and out_of_step.find(found[0], evidence.matching, evidence.records)
    if not parting:
        return found
    return [parting, dataclasses.replace(found[0], is_consequence=True), *found[1:]]


def _lost_host(evidence: _Evidence, found: list[Cause]) -> list[Cause]:
    """Nothing else in the step can be trusted, since a part of it is not known."""
    if (lost := failures.lost_host(evidence.records)) is None:
        return found
    raised = (cause for cause in found if isinstance(cause, causes.Exceptions))
    return [lost, *(dataclasses.replace(cause, is_consequence=True) for cause in raised)]


# Each pass takes the causes so far, the first one first, and adds to them or reorders them.
_PASSES: tuple[Callable[[_Evidence, list[Cause]], list[Cause]], ...] = (
    _rank_failures,
    _lone_skip,
    _mismatch,
    _nccl_rules,
    _halt,
    _omissions,
    _corruption,
    _doubts_made_errors,
    _rejected_reports,
    _excuse_broken_gang,
    _source_of_lost_connection,
    _late_arrival,
    _earlier_parting,
    _lost_host,
)


def _comes_of_broken_gang(cause: Cause, evidence: _Evidence) -> bool:
    """Whether it is what must be expected of collectives once they are out of step."""
    match cause:
        case causes.Exceptions():
            return cause.first.origin is not Origin.OWN and not cause.first.ends_run
        case causes.Died():
            return not isinstance(cause.error, errors.ProcessFailure)
        case causes.SlowTeardown():
            return cause.in_communication
        case causes.Deadlock() | causes.DroppedHandle():
            return True
        case causes.Timeout():
            replies = [evidence.records[rank].reply for rank in cause.stuck]
            return not cause.blamed.is_busy or all(
                reply and reply.main.in_communication for reply in replies
            )
    return False


def _is_xfailed(cause: Cause) -> bool:
    return isinstance(cause, causes.Exceptions) and cause.first.xfail_reason is not None


def _apply_xfail(verdict: Verdict, found: Sequence[Cause]) -> Verdict:
    """Every cause that is no mere consequence must be one that each of its ranks expected."""
    standing = [cause for cause in found if not cause.is_consequence]
    reasons = [_xfail_reason(cause, verdict.records) for cause in standing]
    if all(reason is None for reason in reasons):
        return verdict
    uncovered = [cause for cause, reason in zip(standing, reasons, strict=True) if reason is None]
    uncovered += [cause for cause in verdict.aftermath if not _is_xfailed(cause)]
    rejected = failures.rejected_reports(verdict.records)
    uncovered += [cause for cause in rejected if not cause.is_unexpected_pass]
    if uncovered:
        return verdict.led_by(uncovered)
    return dataclasses.replace(verdict, xfail_reason=reasons[0], aftermath=())


def _xfail_reason(cause: Cause, records: Sequence[RankRecord]) -> str | None:
    if isinstance(cause, causes.LateArrival):
        cause = cause.timed_out
    if isinstance(cause, causes.Exceptions):
        return cause.first.xfail_reason
    if isinstance(
        cause, causes.RejectedReport | causes.Interruption | causes.NoResult | causes.HostLost
    ):
        return None
    kind = errors.CollectiveWarning if isinstance(cause, causes.Doubt) else RuntimeError
    classes = {each.__name__ for each in (type(cause.error) if cause.error else kind).__mro__}
    reason = None
    for rank in cause.stuck if isinstance(cause, causes.Hang) else cause.ranks:
        mark = records[rank].expects_failure
        if mark is None or not (mark.class_names is None or mark.class_names & classes):
            return None
        reason = mark.reason
    return reason


def _health(evidence: _Evidence) -> Health:
    records, matching = evidence.records, evidence.matching
    results = [record.finished for record in records if record.finished and not record.gone]
    if len(results) < len(records) or any(each.saw_error or each.exit_code for each in results):
        return Health.BROKEN
    health = max(result.health for result in results)
    if matching.mismatch or (matching.incomplete and not evidence.rules.check_collectives):
        return Health.BROKEN
    if matching.incomplete:  # A thread may yet make the calls, or did so unseen.
        is_open = any(result.other_threads for result in results)
        return max(health, Health.DIRTY if is_open else Health.BROKEN)
    is_uneven = len({result.groups_made for result in results}) > 1
    if is_uneven or any(result.never_waited for result in results):
        return max(health, Health.DIRTY)
    return health
