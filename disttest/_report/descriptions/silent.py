"""The words for the bugs that neither hang nor raise."""

from __future__ import annotations

from disttest._diagnosis import causes
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._report.descriptions.description import SAME_ORDER, Description, describe
from disttest._trace.calls import ShardedModule
from disttest._trace.matching import LaidOut


@describe.register
def _buffer_race(cause: causes.BufferRace, verdict: Verdict) -> Description:
    race, call = cause.race, cause.race.call
    name = f"i{call.operation}" if call.point_to_point else call.operation
    chains = [("the use", race.chain), (f"the {name}", call.chain)]
    return Description(
        "BufferRace",
        f"`{race.by}` {'writes' if race.writes else 'reads'} the "
        f"{'output' if race.is_output else 'input'} of the {name}{wording.at(call.site)}, "
        "which is still in flight",
        [
            line
            for title, chain in chains
            for line in (f"Call chain of {title}:", *wording.chain(chain))
        ],
        (
            "Wait for the call's handle before this line",
            "Or give the call a tensor of its own, with clone()",
        ),
    )


@describe.register
def _wrong_layout(cause: causes.WrongLayout, verdict: Verdict) -> Description:
    why = f"its {_laid_out(cause.odd)}, with gaps or repeats between its elements"
    if (other := cause.other) is not None:
        why = f"its {_laid_out(cause.odd)}, but rank {other.part.rank}'s {_laid_out(other)}"
    return Description(
        "InvalidArgument",
        f"the layout makes {cause.odd.part.call.operation} move the wrong elements: {why}",
        advice=("Give the call `.contiguous()` tensors, and copy the result back into the view",),
        rows=cause.rows,
    )


def _laid_out(tensor: LaidOut) -> str:
    layout = tensor.layout
    return f"{layout.role} has strides {list(layout.strides)}" if layout else "is contiguous"


@describe.register
def _replica_mismatch(cause: causes.ReplicaMismatch, verdict: Verdict) -> Description:
    advice = [
        "Call the DDP wrapper itself, not its `.module`",
        "If a parameter gets no gradient on some steps, pass find_unused_parameters=True",
        "Give every rank the same initial values, learning rate and clipping",
        "For a DTensor, check that a Partial gradient is reduced before it is used",
    ]
    if cause.stepped_alone:
        advice = ["Run the last backward pass before each step outside no_sync()"]
    return Description(
        "ReplicaMismatch",
        f"{cause.name} differs from its replica on {wording.ranks(cause.usual)} after step "
        f"{cause.step} of the optimizer",
        advice=advice,
    )


@describe.register
def _swapped_calls(cause: causes.SwappedCalls, verdict: Verdict) -> Description:
    own, other = cause.rows[0], cause.rows[-1]
    assert own.call is not None
    return Description(
        "InvalidArgument",
        f"wrong partners: it runs {own.site} before {other.site}, and {wording.ranks(other.ranks)} "
        f"the other way round, so each {own.call.operation} meets the other line's",
        advice=(SAME_ORDER, "If a set or a listing gives the order, sort it"),
        rows=cause.rows,
    )


@describe.register
def _wrong_module(cause: causes.WrongModule, verdict: Verdict) -> Description:
    subjects = {part.rank: part.call.subject for part in cause.matched.parts if part.call.subject}
    others = [rank for rank in subjects if rank not in cause.ranks]
    return Description(
        "InvalidArgument",
        f"wrong partners: FSDP2's {cause.matched.call.operation} is for "
        f"{_module(subjects[cause.ranks[0]])} here, but for {_module(subjects[others[0]])} on "
        f"{wording.ranks(others)}",
        advice=("Run the same sharded modules on every rank, in one order, even with no input",),
        rows=cause.rows,
    )


def _module(subject: ShardedModule) -> str:
    return (
        subject.name
        or f"{subject.kind} number {subject.nth_there} of those sharded at {subject.site}"
    )


@describe.register
def _different_lines(cause: causes.DifferentLines, verdict: Verdict | None) -> Description:
    call = cause.rows[0].call
    assert call is not None
    lines = "; ".join(f"{wording.ranks(row.ranks)}{wording.at(row.site)}" for row in cause.rows)
    summary = f"{call.operation} pairs up calls from different lines: {lines}"
    return Description("CollectiveWarning", summary, advice=("Move the call out of the condition",))
