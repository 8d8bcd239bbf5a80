"""Calls that gloo has let pass on nccl_sim, but that may hang on NCCL."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from disttest import _backends
from disttest._checks._check import Check, Effect
from disttest._evidence import advice, rows, wording
from disttest._evidence.evidence import Evidence
from disttest._evidence.finding import Finding
from disttest._protocol.events import Observation
from disttest._trace import streams
from disttest._trace.matching import IssuedCall, MatchedCalls

_MOST_LINKS = 6
# p2pTaskAppend and ncclPrepareTasks in NCCL's enqueue.cc; ncclTransportP2pSetup in transport.cc.
_CONNECTING = (
    "NCCL's rule: the first collective on a group, and the first message in each direction between "
    "two ranks, hold up the host until the other side has made its call"
)
# `nccl_variant` in _backends.py has the sources.
_SHARED = (
    "NCCL's rule: from torch 2.15, and with a device_id before, a group's sends, receives and "
    "collectives all run in one order, whatever their peers"
)
# _new_process_group_helper in distributed_c10d.py.
_SPLITTING = (
    "NCCL's rule: split_group needs every rank of the group that is split. From torch 2.15, and "
    "with a device_id before, new_group splits the default group",
    "Make the call on every rank, member or not, and without use_local_synchronization",
)
# pointToPoint in ProcessGroupNCCL.cpp.
_HALF_BATCHED = (
    "NCCL's rule: batched and unbatched calls go through different communicators",
    "Use batch_isend_irecv on both ranks, or on neither",
)
# The docstring of batch_isend_irecv.
_FIRST_BATCH = (
    "NCCL's rule: if a batch is the first call on a group, every member must take part",
    "Call barrier or any other collective on the group before the first batch_isend_irecv",
)


def _run(evidence: Evidence) -> Iterator[Finding]:
    """While the test runs, only what no later call could put right."""
    matching = evidence.matching
    if _backends.NCCL_SIM.name not in matching.backends:
        return
    if matched := next(filter(_is_half_batched, matching.matches), None):
        alone, batched = sorted(matched.parts, key=lambda part: part.call.batched)
        why = (
            f"this {wording.operation(alone.call)} is in no batch, and so never meets "
            f"{wording.issued(batched)}"
        )
        yield _finding((alone.rank,), alone, why, _HALF_BATCHED, evidence.rows_of(matched))
        return
    replay = streams.replay_simulated(matching)
    if cycle := replay.cycle():
        yield _cycle_finding(cycle.dependencies, evidence)
        return
    is_over = not evidence.rules.ends_gang and all(each.finished for each in evidence.records)
    unfinished = {each.call.group for each in matching.incomplete}
    firsts = (each for calls in matching.calls for each in calls if each.makes_communicator)
    for first in (each for each in firsts if is_over and each.call.group not in unfinished):
        if absent := replay.strangers(first):
            why = (
                f"{wording.issued(first)} is the first call on its group, and "
                f"{wording.ranks(absent)} made none"
            )
            yield _finding(absent, first, why, _FIRST_BATCH)
            return
    if is_over and (split := next(filter(_is_partial_split, matching.matches), None)):
        why = f"{wording.issued(split.parts[0])} waits for {wording.ranks(split.absent)} too"
        yield _finding(split.absent, split.parts[0], why, _SPLITTING)


def _is_half_batched(matched: MatchedCalls) -> bool:
    return matched.call.rules is _backends.NCCL_SIM and matched.is_on_two_communicators


def _is_partial_split(matched: MatchedCalls) -> bool:
    call = matched.call
    return call.is_split and call.rules is _backends.NCCL_SIM and bool(matched.absent)


def _cycle_finding(cycle: Sequence[streams.Dependency], evidence: Evidence) -> Finding:
    waiting = [each.waiting for each in cycle]
    links = [
        f"{wording.issued(each.waiting)} waits for {wording.issued(each.awaited)}, which comes "
        f"after {wording.call(following.call)}"
        for each, following in zip(cycle, [*waiting[1:], waiting[0]], strict=True)
    ]
    calls = [each.call for each in waiting if not each.call.is_split]
    remedies = [*advice.nccl_rule(calls), *(_SPLITTING if len(calls) < len(waiting) else ())]
    if any(each.is_connecting and not each.waiting.call.is_split for each in cycle):
        remedies.insert(1, _CONNECTING)
    if any(each.point_to_point and not each.variant.has_pair_communicators for each in calls):
        remedies.insert(1, _SHARED)
    details = ["These wait for each other:", *(f"  {link}" for link in links[:_MOST_LINKS])]
    if len(links) > _MOST_LINKS:
        details.append(f"  and {len(links) - _MOST_LINKS} more")
    ranks = tuple(sorted({each.rank for each in waiting}))
    table = rows.of_waiting(waiting, evidence.records)
    return _finding(ranks, waiting[0], links[0], remedies, table, details)


def _finding(
    ranks: tuple[int, ...],
    at: IssuedCall,
    why: str,
    remedies: Sequence[str],
    table: Sequence[rows.Row] = (),
    details: Sequence[str] = (),
) -> Finding:
    summary = f"may hang on NCCL: {why}"
    return Finding(
        "Deadlock", ranks, at.call.site, summary, details=details, advice=remedies, rows=table
    )


CHECK = Check(
    "hangs on NCCL",
    _run,
    kinds=(),
    effect=Effect.MAY_HANG,
    needs=(Observation.CALLS, Observation.WAITS, Observation.BATCHES, Observation.GROUPS),
    keeps=lambda matched: _is_half_batched(matched) and matched.origins,
    stops_test=lambda evidence: any(_run(evidence)),
)
