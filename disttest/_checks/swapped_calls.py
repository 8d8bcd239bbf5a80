"""Lines that the ranks run in different orders, so that each one's call meets another's."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from disttest._checks._check import Check, Effect
from disttest._evidence import advice, branches, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._trace.calls import Chain, Family
from disttest._trace.matching import MatchedCalls

_WITHOUT_DATA = (Family.BARRIER, Family.MONITORED_BARRIER, Family.NEW_GROUP)
_ADVICE = (advice.SAME_ORDER, "If a set or a listing gives the order, sort it")


class _Pair(NamedTuple):
    """A call that two ranks make from different lines, with the user's frames of each."""

    matched: MatchedCalls
    own: Chain
    other: Chain


def _run(evidence: Evidence) -> Iterator[Finding]:
    # Ranks that are out of step pair their lines wrongly too, and have failed for that.
    broken = {each.call.group for each in evidence.matching.mismatches if not each.has_failed}
    if not evidence.ran_to_its_end:
        broken |= {each.call.group for each in evidence.matching.incomplete}
    pairs: dict[object, list[_Pair]] = collections.defaultdict(list)
    for matched in evidence.agreeing_calls():
        sides = _sides(matched) if matched.call.group not in broken else {}
        for rank, other in itertools.islice(sides.items(), 1, None):
            pair = _Pair(matched, next(iter(sides.values())), other)
            # Ranks that take turns at being the root swap lines by design.
            earlier = pairs[matched.call.group, matched.call.root, rank]
            if any(each[1:] == pair[1:] for each in earlier):
                continue
            if cycle := _cycle(pair, earlier):
                yield _finding(
                    cycle[-1].matched if len(cycle) == 2 else matched, len(cycle), evidence
                )
                return
            earlier.append(pair)


def _sides(matched: MatchedCalls) -> dict[int, Chain]:
    """The first rank, and each that is on another line than it, with the user's frames."""
    if matched.is_uniform or matched.call.point_to_point or matched.call.family in _WITHOUT_DATA:
        return {}
    chains = {
        part.rank: tuple(frame for frame in part.call.chain if frame.is_users)
        for part in matched.parts
    }
    (first, usual), *_ = chains.items()
    odd = {rank: chain for rank, chain in chains.items() if chain[-1:] != usual[-1:]}
    return {first: usual, **odd} if odd and all(chains.values()) else {}


def _cycle(start: _Pair, earlier: Sequence[_Pair]) -> list[_Pair] | None:
    """Pairs in which both ranks run the same lines, with no condition to choose between them."""
    paths, seen = [[start]], {start.other[-1]}
    for path in paths:  # The list grows meanwhile.
        for pair in (each for each in earlier if each.own[-1] == path[-1].other[-1]):
            if branches.are_alike(start.own, pair.own) and branches.are_alike(
                start.other, pair.other
            ):
                if pair.other[-1] == start.own[-1]:
                    return [*path, pair]
                if pair.other[-1] not in seen:
                    seen.add(pair.other[-1])
                    paths.append([*path, pair])
    return None


def _finding(matched: MatchedCalls, lines: int, evidence: Evidence) -> Finding:
    table = evidence.rows_of(matched)
    own = table[0]
    other = next(row for row in reversed(table) if row.site != own.site)
    operation = matched.call.operation
    summary = (
        f"wrong partners: it runs {own.site} before {other.site}, and {wording.ranks(other.ranks)} "
        f"the other way round, so each {operation} meets the other line's"
        if lines == 2
        else f"wrong partners: it runs {lines} lines in another order than "
        f"{wording.ranks(other.ranks)}, so this {operation} meets the one at {other.site}"
    )
    return Finding("InvalidArgument", own.ranks, own.site, summary, advice=_ADVICE, rows=table)


CHECK = Check(
    "the order of lines",
    _run,
    kinds=("InvalidArgument",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.CALLS,),
    keeps=lambda matched: bool(_sides(matched)) and (matched.call.root, matched.origins),
)
