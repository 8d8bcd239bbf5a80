"""Whether a test's xfail marks cover the causes of its failure."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from disttest import errors
from disttest._diagnosis import failures, hangs
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.finding import NOT_CHECKED, WARNING, Finding
from disttest._evidence.records import RankRecord

_NEVER_EXPECTED = (
    failures.RejectedReport | failures.NoResult | failures.HostLost | hangs.Interruption
)


def was_expected(cause: Finding) -> bool:
    return isinstance(cause, failures.Exceptions) and cause.first.xfail_reason is not None


def apply(verdict: Verdict, found: Sequence[Finding]) -> Verdict:
    """Every cause that is no mere consequence must be one that each of its ranks expected."""
    standing = [cause for cause in found if not cause.is_consequence]
    reasons = [_reason(cause, verdict.records) for cause in standing]
    if all(reason is None for reason in reasons):
        return verdict
    uncovered = [cause for cause, reason in zip(standing, reasons, strict=True) if reason is None]
    uncovered += [cause for cause in verdict.aftermath if not was_expected(cause)]
    rejected = failures.rejected_reports(verdict.records)
    uncovered += [cause for cause in rejected if not isinstance(cause, failures.UnexpectedPass)]
    if uncovered:
        return verdict.led_by(uncovered)
    return dataclasses.replace(verdict, xfail_reason=reasons[0], aftermath=())


def _reason(cause: Finding, records: Sequence[RankRecord]) -> str | None:
    if isinstance(cause, hangs.LateArrival):
        cause = cause.timed_out
    if isinstance(cause, failures.Exceptions):
        return cause.first.xfail_reason
    if isinstance(cause, _NEVER_EXPECTED) or cause.kind == NOT_CHECKED:
        return None
    kind = errors.CollectiveWarning if cause.kind == WARNING else RuntimeError
    classes = {each.__name__ for each in (type(cause.error) if cause.error else kind).__mro__}
    reason = None
    for rank in cause.stuck if isinstance(cause, hangs.Hang) else cause.ranks:
        mark = records[rank].expects_failure
        if mark is None or not (mark.class_names is None or mark.class_names & classes):
            return None
        reason = mark.reason
    return reason
