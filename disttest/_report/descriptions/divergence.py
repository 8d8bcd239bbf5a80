"""The words for the causes in which the ranks did not do the same, or not what was planned."""

from __future__ import annotations

from disttest._diagnosis import causes
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._report.descriptions.description import Description, describe

_MOST_NAMES = 3


@describe.register
def _lone_skip(cause: causes.LoneSkip, verdict: Verdict) -> Description:
    what = " a subtest" if cause.of_subtest else ""
    return Description(
        "PartialSkip",
        f"skipped{what} ({cause.reason}), but {wording.ranks(cause.others)} did not",
        advice=("Make the condition of the skip the same on every rank",),
    )


@describe.register
def _missed_fault(cause: causes.MissedFault, verdict: Verdict) -> Description:
    why = "the rank did not make that call itself"
    if cause.planned_there:
        why = f"the rank never came to collective {cause.fault.at_collective}"
    return Description("MissedFault", f"faults.{cause.fault.kind.value} never struck: {why}")


@describe.register
def _no_survivor(cause: causes.NoSurvivor, verdict: Verdict) -> Description:
    return Description("NoSurvivor", "faults struck every rank, so none could pass")


@describe.register
def _collection_difference(cause: causes.CollectionDifference, verdict: Verdict) -> Description:
    parts = [
        f"{verb} {', '.join(name.partition('::')[2] for name in names[:_MOST_NAMES])}"
        + (f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else "")
        for verb, names in (("also has", cause.extra), ("lacks", cause.missing))
        if names
    ]
    difference = " and ".join(parts) or "lacks the file"
    return Description(
        "ConfigurationError",
        f"collected different tests from {cause.path.name}: it {difference}",
        advice=(
            "Let neither the rank nor chance decide which tests exist, or what they are called",
            "If the tests depend on WORLD_SIZE at import, run one world size at a time",
        ),
    )
