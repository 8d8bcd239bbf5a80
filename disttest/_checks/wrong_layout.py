"""Layouts that make the backend move the wrong elements."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from disttest._checks._check import Check, Effect
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._trace.calls import Layout
from disttest._trace.matching import IssuedCall, MatchedCalls

_ADVICE = "Give the call `.contiguous()` tensors, and copy the result back into the view"


class _Tensor(NamedTuple):
    """One tensor of a call, and the rank's part that it belongs to."""

    part: IssuedCall
    layout: Layout | None
    """None for a contiguous one."""

    @property
    def order(self) -> tuple[tuple[int, int], ...] | None:
        return self.layout.order if self.layout else ()

    def __str__(self) -> str:
        layout = self.layout
        return f"{layout.role} has strides {list(layout.strides)}" if layout else "is contiguous"


def _run(evidence: Evidence) -> Iterator[Finding]:
    for matched in itertools.islice(filter(_in_conflict, evidence.agreeing_calls()), 1):
        tensors = _in_conflict(matched)
        if odd := next((each for each in tensors if each.order is None), None):
            why = f"its {odd}, with gaps or repeats between its elements"
        else:
            odd = next(each for each in tensors if each.order)
            other = next(each for each in tensors if each.order != odd.order)
            why = f"its {odd}, but rank {other.part.rank}'s {other}"
        yield Finding(
            "InvalidArgument",
            tuple({each.part.rank: None for each in tensors if each.order == odd.order}),
            odd.part.call.site,
            f"the layout makes {odd.part.call.operation} move the wrong elements: {why}",
            advice=(_ADVICE,),
            rows=evidence.rows_of(matched),
        )


def _in_conflict(matched: MatchedCalls) -> list[_Tensor]:
    """Tensors that meet each other, but whose elements do not travel in one order."""
    for slot in sorted({layout.slot for part in matched.parts for layout in part.call.layouts}):
        tensors = [each for part in matched.parts for each in _in_slot(part, slot)]
        orders = {each.order for each in tensors}
        if None in orders or len(orders) > 1:
            return tensors
    return []


def _in_slot(part: IssuedCall, slot: int) -> list[_Tensor]:
    call = part.call
    if call.layouts:
        return [_Tensor(part, layout) for layout in call.layouts if layout.slot == slot]
    members = call.group.members if call.group else ()
    if call.operation == "all_to_all":
        takes_part = part.rank in (members[each] for each in divmod(slot, len(members)))
    elif call.operation in ("scatter", "gather"):
        takes_part = part.rank in (call.root, *members[slot : slot + 1])
    else:
        takes_part = True
    return [_Tensor(part, None)] if takes_part else []


CHECK = Check(
    "layouts",
    _run,
    kinds=("InvalidArgument",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.CALLS,),
    keeps=lambda matched: bool(_in_conflict(matched)) and matched.origins,
)
