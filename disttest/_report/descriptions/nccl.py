"""The words for the rules of NCCL that a test has broken."""

from __future__ import annotations

from collections.abc import Iterable

from disttest._diagnosis import causes
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._report.descriptions.description import Description, describe
from disttest._trace.calls import Call
from disttest._trace.matching import IssuedCall

_MOST_HOLDS = 6
_UNBATCHED = (
    "NCCL's rule: an unbatched send or receive, asynchronous or not, holds up the later ones until "
    "its partner runs",
    "Put the sends and receives of one exchange into one batch_isend_irecv, on both ranks; or "
    "have one rank send first and the other receive first",
)
_BATCHES = (
    "NCCL's rule: a batch holds up its group's later calls until all its sends and receives have "
    "met their partners, which must be in batches too",
    "Split the sends and receives into batch_isend_irecv calls alike on both ranks, in one order",
)
_GROUP_ORDER = (
    "NCCL's rule: all ranks must use their groups in one order, even for asynchronous calls",
    "Issue the calls on these groups in the same order on every rank",
)
_CONNECTING = (
    "NCCL's rule: the first call on a group, and the first unbatched one between two ranks, "
    "returns only when the other members have made theirs"
)


def rule_and_remedy(waiting: Iterable[Call]) -> tuple[str, ...]:
    """For calls that wait for each other. Empty if NCCL has no rule of its own about them."""
    calls = [call for call in waiting if call.has_nccl_rules]
    if len({call.group for call in calls}) > 1:
        return _GROUP_ORDER
    if any(call.point_to_point and not call.batched for call in calls):
        return _UNBATCHED
    return _BATCHES if any(call.point_to_point for call in calls) else ()


@describe.register
def _stream_knot(cause: causes.StreamKnot, verdict: Verdict) -> Description:
    holds = cause.holds
    links = [
        f"{_of_rank(hold.waiting)} waits for {_of_rank(hold.awaited)}, which comes after "
        f"{_named(following.waiting.call)}"
        for hold, following in zip(holds, [*holds[1:], holds[0]], strict=True)
    ]
    advice = list(rule_and_remedy(hold.waiting.call for hold in holds))
    if any(hold.is_connecting for hold in holds):
        advice.insert(1, _CONNECTING)
    more = [f"  and {len(links) - _MOST_HOLDS} more"] if len(links) > _MOST_HOLDS else []
    details = ["These wait for each other:", *(f"  {link}" for link in links[:_MOST_HOLDS]), *more]
    return Description("Deadlock", f"may hang on NCCL: {links[0]}", details, advice, cause.rows)


@describe.register
def _half_batched(cause: causes.HalfBatched, verdict: Verdict) -> Description:
    summary = (
        f"may hang on NCCL: this {wording.operation(cause.alone.call)} is in no batch, and so "
        f"never meets {_of_rank(cause.batched)}"
    )
    advice = (
        "NCCL's rule: batched and unbatched calls go through different communicators",
        "Use batch_isend_irecv on both ranks, or on neither",
    )
    return Description("Deadlock", summary, advice=advice, rows=cause.rows)


@describe.register
def _partial_first_batch(cause: causes.PartialFirstBatch, verdict: Verdict) -> Description:
    summary = (
        f"may hang on NCCL: {_of_rank(cause.first)} is the first call on its group, and "
        f"{wording.ranks(cause.ranks)} made none"
    )
    advice = (
        "NCCL's rule: if a batch is the first call on a group, every member must take part",
        "Call barrier or any other collective on the group before the first batch_isend_irecv",
    )
    return Description("Deadlock", summary, advice=advice)


@describe.register
def _crossed_tags(cause: causes.CrossedTags, verdict: Verdict) -> Description:
    summary = (
        f"NCCL ignores tags, so this {wording.operation(cause.receive.call)} gets "
        f"{_of_rank(cause.got)}, and not its {_named(cause.meant.call)}"
    )
    advice = (
        "NCCL's rule: messages between two ranks are paired by their order alone",
        "Receive the messages in the order in which they are sent",
    )
    return Description("InvalidArgument", summary, advice=advice, rows=cause.rows)


def _of_rank(issued: IssuedCall) -> str:
    return f"rank {issued.rank}'s {_named(issued.call)}"


def _named(call: Call) -> str:
    group = (
        "" if call.group is None or call.group.is_default else f" on {wording.group(call.group)}"
    )
    return f"{'batched ' * call.batched}{wording.operation(call)}{group}{wording.at(call.site)}"
