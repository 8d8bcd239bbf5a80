"""One function for each kind of thing that makes a step fail."""

from disttest._diagnosis.causes.cause import Cause
from disttest._diagnosis.causes.collectives import destroyed_group, mismatch, unmatched
from disttest._diagnosis.causes.divergence import (
    collection_difference,
    lone_skip,
    lone_subtest_skips,
    missed_faults,
    subtests,
)
from disttest._diagnosis.causes.failures import (
    deaths,
    exceptions,
    exit_code,
    failed_reports,
    late_deaths,
)
from disttest._diagnosis.causes.hangs import deadlock, halted, timed_out_on_absence

__all__ = [
    "Cause",
    "collection_difference",
    "deadlock",
    "deaths",
    "destroyed_group",
    "exceptions",
    "exit_code",
    "failed_reports",
    "halted",
    "late_deaths",
    "lone_skip",
    "lone_subtest_skips",
    "mismatch",
    "missed_faults",
    "subtests",
    "timed_out_on_absence",
    "unmatched",
]
