"""The largest world is played, judged and shown in little memory. Its traces are made up."""

import pickle
import tracemalloc

from disttest._dry_run.messages import Program, Trace
from disttest._dry_run.schedules import Schedules
from disttest._dry_run.verdict import judge_replayed
from disttest._evidence import tables
from disttest._evidence.records import RankRecord, Rules
from disttest._protocol import events
from disttest._report import page
from disttest._trace.calls import Call, Family, Group, Site
from disttest._trace.journal import Entry, encode

WIDTH = 8
CALL = Call("all_reduce", Family.ALL_REDUCE, None, Site("train.py", 7), counts=(4,))


def program(groups):
    """One blocking call on each of those groups."""
    calls = (((Entry.ISSUED, group), (Entry.WAITED, 2 * at)) for at, group in enumerate(groups))
    entries = [encode(*entry) for pair in calls for entry in pair]
    return pickle.dumps(Program(entries, {group: (CALL, group, 0) for group in groups}))


def judged(size, steps, odd_rank=None):
    """In each step, a rank calls along both dimensions of a mesh. The odd one ends a call early."""
    schedules = Schedules(size)
    usual, odd = program([0, 1] * steps), program(([0, 1] * steps)[:-1])
    columns = [Group(f"c{at}", tuple(range(at, size, WIDTH)), "dry_run") for at in range(WIDTH)]
    for rank in range(size):
        first = rank - rank % WIDTH
        row = Group(f"r{first}", tuple(range(first, first + WIDTH)), "dry_run")
        own = odd if rank == odd_rank else usual
        schedules.add(rank, Trace(own, (columns[rank % WIDTH], row), (None,), pickle.dumps(()), ()))
    records = [RankRecord(rank, finished=events.Finished()) for rank in range(size)]
    return judge_replayed(records, {}, {}, schedules, Rules(is_dry_run=True), lambda: None)[0]


def test_one_rank_of_the_largest_world_is_found():
    verdict = judged(16_384, steps=1, odd_rank=9_999)
    assert verdict.headline.startswith("rank 9999: Deadlock: finished, with")
    assert len(tables.render(verdict.rows)) == 4
    assert len(page.section("test", verdict, "")) < 5_000


def test_memory_does_not_grow_with_the_calls_that_ranks_share(monkeypatch):
    monkeypatch.setattr("disttest._dry_run.replay._CALLS_KEPT", 0)

    def peak(steps):
        tracemalloc.start()
        try:
            assert not judged(256, steps).failed
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.5 * peak(4)
