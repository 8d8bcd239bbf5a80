"""Turns what each rank did alone into what they would have done together, for the usual judge."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from disttest._diagnosis.judge import judge
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._dry_run import new_groups, notes
from disttest._dry_run.messages import Limitation, Undecided
from disttest._dry_run.replay import DryReplay, Stop
from disttest._dry_run.schedules import Schedules
from disttest._evidence.evidence import Evidence
from disttest._evidence.records import Deadlocked, Halt, RankRecord, Rules
from disttest._protocol import events
from disttest._trace.calls import Family
from disttest._trace.matching import IssuedCall, Matching

# How undecided ranks are shown to the judge, which then leaves their unmatched calls alone.
_MAY_YET_CALL = events.Finished(other_threads=True)
_MAY_END_IN_AN_ERROR = (Limitation.TIMING, Limitation.ERROR)


def judge_replayed(
    records: Sequence[RankRecord],
    undecided: Mapping[int, Undecided],
    cuts: Mapping[int, int],
    schedules: Schedules,
    rules: Rules,
    check: Callable[[], None],
) -> tuple[Verdict, IssuedCall | None]:
    """Also returns the first receive from any source for which a sender had to be picked."""
    replay = DryReplay(schedules, [cuts.get(each.rank, _first_failure(each)) for each in records])
    replay.run_to_end(check)
    stops = dict(sorted(replay.stops.items()))
    undecided = {
        rank: each
        for rank, each in undecided.items()
        # The error that a rank expected may be the very one that would end its wait.
        if rank not in stops
        or (each.limitation is Limitation.ERROR and replay.positions[rank] == cuts[rank] - 1)
    }
    for rank, stop in stops.items():
        if rank not in undecided and (limitation := _limitation_at(stop, replay, rules)):
            call = stop.part.call
            undecided[rank] = Undecided(limitation, call.site, call.operation)
    hard = {rank: stop for rank, stop in stops.items() if rank not in undecided}
    # A rank that skips beside an undecided one may not be alone in that.
    open_ranks = {*undecided, *(each.rank for each in records if each.skipped and undecided)}
    # One that died has taken its calls with it.
    open_ranks |= {each.rank for each in records if each.death and not schedules.has(each.rank)}
    may_go_on = _held_up_only_by(open_ranks - hard.keys(), hard, replay)
    failed = {each.rank for each in records if _has_broken_off(each) and each.rank not in stops}
    explained = _held_up_only_by((open_ranks | failed) - hard.keys(), hard, replay)
    for rank, stop in stops.items():
        _stop_at(records[rank], stop.part)
        if rank in undecided and undecided[rank].limitation in _MAY_END_IN_AN_ERROR:
            stop.part.failed_at = replay.positions[rank]
        if rank in may_go_on or rank in undecided:
            records[rank].is_undecided, records[rank].reply = True, None

    def has_ended(rank: int) -> bool:
        return rank not in stops and rank not in open_ranks and rank not in failed

    progress = map(new_groups.RankProgress, itertools.count(), schedules.by_rank, replay.positions)
    matching = replay.matching(filter(None, [new_groups.first_fault(list(progress), has_ended)]))
    halt = Deadlocked() if hard.keys() - explained else None
    return judge_matched(records, undecided, matching, rules, halt), replay.chosen


def judge_matched(
    records: Sequence[RankRecord],
    undecided: Mapping[int, Undecided],
    matching: Matching,
    rules: Rules,
    halt: Halt | None,
) -> Verdict:
    """`matching` is empty for a run that was given up before every rank had had its turn."""
    for record in records if undecided else ():
        record.is_undecided |= record.rank in undecided or record.skipped is not None
        record.skipped = None
        if record.is_undecided:
            record.finished = _MAY_YET_CALL
        elif record.finished:  # Or a strict xfail would be said to have passed.
            record.finished = dataclasses.replace(record.finished, reports=())
    verdict = judge(Evidence(records, matching, rules, halt))
    if verdict.failed or not undecided:
        return verdict
    ranks = collections.defaultdict(list)
    for rank, each in sorted(undecided.items()):
        ranks[each].append(rank)
    why = notes.undecided(ranks, is_whole=all(record.takes_part for record in records))
    return Verdict(Outcome.SKIPPED, records, matching, rules, undecided=why)


def _first_failure(record: RankRecord) -> int | None:
    """A rank that has raised is held back, so its later calls meet nothing."""
    return next((each.position for each in record.raised if each.subtest is None), None)


def _has_broken_off(record: RankRecord) -> bool:
    return record.has_failed or record.death is not None


def _limitation_at(stop: Stop, replay: DryReplay, rules: Rules) -> Limitation | None:
    """What keeps the dry run from knowing that this wait never ends."""
    if aspect := stop.matched.disagreement:
        return None if rules.minds(aspect) else Limitation.UNCHECKED_MISMATCH
    if stop.part.call.bucket_checksum is not None and replay.differs_in_buckets(stop.matched):
        return Limitation.SAME_AS_ROOT
    return Limitation.TIMING if stop.is_loose else None


def _held_up_only_by(free: set[int], stops: Mapping[int, Stop], replay: DryReplay) -> set[int]:
    """The waiting ranks that could go on if those did."""
    if not free:
        return set()
    waiting: dict[int, list[int]] = collections.defaultdict(list)
    lacking: dict[int, int] = {}
    watchers: dict[int, list[int]] = collections.defaultdict(list)
    lists = []  # Thousands of ranks may wait for one list, which is then gone through once.
    for rank, stop in stops.items():
        if stop.matched.disagreement:
            continue
        lists.append(needed := replay.awaited_by(stop))
        waiting[id(needed)].append(rank)
        if id(needed) not in lacking:
            takes_any = stop.part.call.family == Family.RECV
            lacking[id(needed)] = 1 if takes_any else len(needed)
            for each in needed:
                watchers[each].append(id(needed))
    freed, queue = set(), list(free)
    while queue:
        for key in watchers.pop(queue.pop(), ()):
            lacking[key] -= 1
            if lacking[key] == 0:
                freed.update(waiting[key])
                queue += waiting[key]
    return freed


def _stop_at(record: RankRecord, part: IssuedCall) -> None:
    """Takes back all that the rank did after that call, which it would never have got past."""
    record.finished = record.skipped = record.death = None
    record.raised_later, record.hung_in_teardown, record.gone = [], False, False
    record.exit_code_later = record.finished_later = None
    record.raised = [each for each in record.raised if each.position <= part.position]
    call = part.call
    main = events.ThreadView(
        events.Activity.WAITS_FOR_CALL, "", call.site, call.chain, call, part.position
    )
    record.reply = events.ProbeReply(part.position, main)
