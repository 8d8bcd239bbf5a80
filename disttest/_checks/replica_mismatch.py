"""Replicas of a parameter that differ between ranks."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding, not_checked
from disttest._protocol import events
from disttest._protocol.events import Observation

_Replicas = dict[int, tuple[events.Stepped, events.Digest]]
_ADVICE = (
    "Call the DDP wrapper itself, not its `.module`",
    "If a parameter gets no gradient on some steps, pass find_unused_parameters=True",
    "Give every rank the same initial values, learning rate and clipping",
    "For a DTensor, check that a Partial gradient is reduced before it is used",
)
_ADVICE_IF_ALONE = ("Run the last backward pass before each step outside no_sync()",)


def _run(evidence: Evidence) -> Iterator[Finding]:
    """The first parameter, at the first step, whose replicas differ."""
    may_have_averaged = any(True for _ in evidence.observed(events.MayHaveAveraged))
    seen: dict[tuple[events.ReplicaKey, int | None], _Replicas] = collections.defaultdict(dict)
    for rank, step in evidence.observed(events.Stepped):
        if not evidence.caught_errors.came_before(rank, step.position):
            for digest in step.digests:
                seen[digest.key, digest.step][rank] = (step, digest)
    firsts: dict[str, Finding] = {}
    for (key, _), by_rank in seen.items():
        was_alone = any(digest.has_stepped_alone for _, digest in by_rank.values())
        differ = len({digest.value for _, digest in by_rank.values()}) > 1
        if differ and len(by_rank) == len(key.members) and not (was_alone and may_have_averaged):
            finding = _finding(by_rank, was_alone)
            firsts.setdefault(finding.kind, finding)
    yield from firsts.values()


def _finding(by_rank: _Replicas, was_alone: bool) -> Finding:
    sides = collections.defaultdict(list)
    for rank, (_, digest) in by_rank.items():
        sides[digest.value].append(rank)
    usual, *odd_sides = sorted(sides.values(), key=len, reverse=True)
    odd = tuple(sorted(rank for side in odd_sides for rank in side))
    step, digest = by_rank[odd[0]]
    when = f"after step {digest.step} of the optimizer" if digest.step else "when its training ends"
    summary = f"{digest.key.name} differs from its replica on {wording.ranks(usual)} {when}"
    if digest.has_own_hook:
        reason = f"{summary}, which DDP's comm hook may or may not intend"
        remedy = "If the hook should give all ranks the same gradients, mend it"
        return not_checked(CHECK.subject, odd, step.site, reason, remedy)
    remedies = _ADVICE_IF_ALONE if was_alone else _ADVICE
    return Finding("ReplicaMismatch", odd, step.site, summary, advice=remedies)


CHECK = Check(
    "replicas",
    _run,
    kinds=("ReplicaMismatch",),
    effect=Effect.WRONG_DATA,
    needs=(Observation.REPLICAS,),
)
