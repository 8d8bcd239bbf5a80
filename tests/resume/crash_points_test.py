"""The crash points are the states that a kill could leave, all of them and no others."""

import itertools
import math
import random

import pytest

from disttest._resume import crash_points
from disttest._resume.changes import Change, Kind, Store
from disttest._resume.cuts import Cuts, with_events
from disttest._resume.folders import FolderState
from disttest._trace.files import Mark, Moment
from disttest._trace.order import Event


def cuts_of(rounds):
    """Each round has a list of changes for each rank, and ends in a barrier."""
    size, clock = len(rounds[0]), itertools.count(1)
    marked = [[] for _ in range(size)]
    for number, by_rank in enumerate(rounds):
        for rank, own in enumerate(by_rank):
            for kind, path, length in own:
                time = next(clock)
                mark = Mark(Moment("", number, time, time), (), False, False)
                event = Event(rank, mark, ((number, math.inf),) * size)
                change = Change(rank, kind, path, None, time, number, size=length)
                marked[rank].append((change, event))
    return Cuts(marked)


def file(path, length=10):
    return [(Kind.RESIZE, path, 0), (Kind.WRITE, path, length)]


def saves(size, count):
    rounds = []
    for step in range(count):
        folder = [(Kind.MAKE_FOLDER, f"step{step}", 0)]
        rounds.append([folder + file(f"step{step}/{rank}", 9000) for rank in range(size)])
        rounds.append([file(f"step{step}/done"), *[[]] * (size - 1)])
    return cuts_of(rounds)


@pytest.mark.parametrize("seed", range(40))
def test_ranks_are_unequally_far_only_between_two_barriers(seed):
    draw, names = random.Random(seed), map(str, itertools.count())
    size = draw.randint(1, 3)
    counts = [[draw.randint(0, 2) for _ in range(size)] for _ in range(3)]
    cuts = cuts_of(
        [[[(Kind.CREATE, next(names), 0) for _ in range(n)] for n in row] for row in counts]
    )
    expected, before = set(), [0] * size
    for row in counts:
        expected |= {
            *itertools.product(*(range(a, a + n + 1) for a, n in zip(before, row, strict=True)))
        }
        before = [a + n for a, n in zip(before, row, strict=True)]
    assert sorted(cuts.all()) == sorted(expected)
    assert {*cuts.some(draw)} <= expected


@pytest.mark.parametrize(("length", "sizes"), [(4096, [0, 0, 4096]), (9000, [0, 0, 4096, 9000])])
def test_a_write_is_torn_only_at_the_edge_of_a_page(length, sizes):
    cuts = cuts_of([[file("a", length)]])
    assert [sum(each.size for each in cuts.changes(cut)) for cut in cuts.all()] == sizes


@pytest.mark.parametrize(
    ("later", "is_new_move"),
    [
        ({"offset": 30}, False),
        ({"offset": 0}, True),
        ({"offset": 30, "steps": 1}, True),
        ({"offset": 30, "steps": 1, "is_in_background": True}, False),
    ],
)
def test_a_header_or_a_later_step_ends_a_series_of_writes(later, is_new_move):
    first = Change(0, Kind.WRITE, "a", None, 1, 0, later.get("is_in_background", False), size=10)
    changes = [*(first._replace(offset=at) for at in (0, 10, 20)), first._replace(**later)]
    (moves,) = Cuts([with_events(changes, [], 1)]).moves
    assert (moves[-1].changes == (changes[-1],)) is is_new_move


def test_folders_are_as_old_as_their_steps(tmp_path):
    names = ["c", "a", "d", "b"]
    changes = [Change(0, Kind.MAKE_FOLDER, name, None, at, at) for at, name in enumerate(names)]
    FolderState(changes).write(Store(tmp_path), folder := tmp_path / "state")
    for field in ("st_ctime_ns", "st_mtime_ns"):
        times = [getattr((folder / name).stat(), field) for name in names]
        assert times == sorted(set(times))


def test_lines_of_several_ranks_may_come_in_any_order(tmp_path):
    store, log = Store(tmp_path), tmp_path / "real" / "log"
    for rank in range(2):
        store.data(rank).write_text(str(rank))
    state = FolderState(Change(rank, Kind.APPEND, "log", None, rank, 0, size=1) for rank in (0, 1))
    log.parent.mkdir()
    for text, unseen in (("10", None), ("102", "log")):
        log.write_text(text)
        assert state.first_difference(store, log.parent) == unseen


def test_a_point_is_put_in_words():
    cuts = saves(2, 1)
    assert str(crash_points.find(cuts, "3.2+1")) == "rank 1 had written half of step0/1"
    assert str(crash_points.find(cuts, "1.2+1")) == (
        "rank 1 had written half of step0/1 and rank 0 had not yet written step0/0"
    )


def test_an_id_finds_its_state_again():
    cuts = saves(3, 1)
    for point in crash_points.choose(cuts, 0)[0]:
        assert crash_points.find(cuts, point.id).state.key == point.state.key
    assert [crash_points.find(cuts, each) for each in ("4.0.0+1", "1.1+1")] == [None, None]


def test_a_sample_follows_the_seed_and_keeps_every_kind():
    cuts = saves(3, 4)
    every = [crash_points.CrashPoint(cuts, cut) for cut in cuts.all()]
    first, again, other = (crash_points.choose(cuts, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len({each.state.key for each in first[0]}) == crash_points.MOST_STATES < first[1]
    # A rank that only finds a folder there makes no new state.
    kinds = {kind for each in every for kind in each.kinds() if kind[0][0] is not Kind.MAKE_FOLDER}
    assert kinds <= {kind for each in first[0] for kind in each.kinds()}


def test_many_ranks_are_sampled_without_a_list_of_all_states():
    cuts = saves(12, 1)
    points, drawn_from = crash_points.choose(cuts, 0)
    assert cuts.all() is None and drawn_from > len(points)
    assert (points[0].cut, points[-1].cut) == ((0,) * 12, cuts.end)
