"""Receives that get another message than the one with their tag, since NCCL has no tags."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator

from disttest._checks._check import Check, Effect
from disttest._evidence import wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._trace.matching import MatchedCalls

# The docstring of isend.
_ADVICE = (
    "NCCL's rule: messages between two ranks are paired by their order alone",
    "Receive the messages in the order in which they are sent",
)


def _run(evidence: Evidence) -> Iterator[Finding]:
    by_route: dict[object, list[MatchedCalls]] = collections.defaultdict(list)
    for matched in filter(_tags, evidence.matching.matches):
        by_route[matched.call.group, *(part.rank for part in matched.parts)].append(matched)
    for pairs in by_route.values():
        sends = {matched.call.tag: matched.call for matched in reversed(pairs)}
        for matched in pairs:
            got, receive = matched.parts
            if meant := sends.get(receive.call.tag):
                yield Finding(
                    "InvalidArgument",
                    (receive.rank,),
                    receive.call.site,
                    f"NCCL ignores tags, so this {wording.operation(receive.call)} gets "
                    f"{wording.issued(got)}, and not its {wording.call(meant)}",
                    advice=_ADVICE,
                    rows=evidence.rows_of(matched),
                )
                return


def _tags(matched: MatchedCalls) -> Hashable:
    """A key for a send and a receive that NCCL pairs although their tags differ."""
    send, receive = matched.call, matched.parts[-1].call
    is_crossed = send.tag != receive.tag and send.rules.is_ordered
    return is_crossed and (send.tag, receive.tag, matched.origins)


CHECK = Check(
    "tags on NCCL",
    _run,
    kinds=("InvalidArgument",),
    effect=Effect.DERAILS,
    needs=(Observation.CALLS,),
    keeps=_tags,
)
