"""The races that a history finds are those of vector clocks, and it stays small."""

import itertools
import random

import pytest

from disttest._checks import notable
from disttest._trace.calls import Call, Family, Group, Site
from disttest._trace.file_history import FileHistory
from disttest._trace.files import Action, FileOperation, Moment, Signal
from disttest._trace.history import CallHistory

SIZE = 4
WORLD = tuple(range(SIZE))


class Job:
    """Ranks that take their steps in one order, each with a vector clock."""

    def __init__(self, compared):
        self.history = CallHistory(SIZE, notable, recent=2)
        self.history.files = FileHistory(SIZE, compared)
        self.clocks = [[0] * SIZE for _ in WORLD]
        self.positions = [0] * SIZE
        self.times = itertools.count(1)
        self.operations = []

    def moment(self, rank):
        return Moment("host", self.positions[rank], time := next(self.times), time)

    def issue(self, rank, family, members=WORLD, **fields):
        call = Call(family, family, Group(str(members), members, "nccl"), **fields)
        self.history.add(rank, self.positions[rank], call)
        self.positions[rank] += 1

    def tell(self, givers, takers):
        known = list(map(max, [0] * SIZE, *(self.clocks[rank] for rank in givers)))
        for rank in takers:
            self.clocks[rank] = list(map(max, self.clocks[rank], known))

    def collective(self, family, members):
        root = None if family == Family.BARRIER else members[0]
        for rank in members:
            self.issue(rank, family, members, root=root)
        self.tell(
            [root] if family == Family.BROADCAST else members,
            [root] if family == Family.GATHER else members,
        )

    def message(self, sender, receiver):
        self.issue(sender, Family.SEND, peer=receiver)
        self.issue(receiver, Family.RECV, peer=sender)
        self.tell([sender], [receiver])

    def key(self, giver, taker):
        keys = (str(next(self.times)),)
        self.history.files.note(giver, Signal(self.moment(giver), keys, True, False))
        self.history.files.note(taker, Signal(self.moment(taker), keys, False, True))
        self.tell([giver], [taker])

    def use(self, rank, action, path):
        self.clocks[rank][rank] += 1
        site = Site("job.py", len(self.operations))
        self.history.files.note(rank, FileOperation(self.moment(rank), action, path, site))
        self.operations.append((rank, action, path, self.clocks[rank][:]))

    def catch_up(self):
        self.history.forget_settled()
        self.history.files.after_reading(self.history.matching)

    def found(self):
        races = self.history.files.take_races(self.history.matching())
        return {(race.use.site.line, race.change.site.line) for race in races}

    def due(self):
        return {
            (read, write)
            for read, (reader, action, path, at_read) in enumerate(self.operations)
            for write, (writer, change, other, at_write) in enumerate(self.operations)
            if (action, change, path) == (Action.READ, Action.WRITE, other)
            and at_read[writer] < at_write[writer]
            and at_write[reader] < at_read[reader]
        }


def random_job(seed, compared):
    draw, job = random.Random(seed), Job(compared)
    for _ in range(60):
        job.use(
            draw.choice(WORLD), draw.choice([Action.READ, Action.WRITE]), f"/{draw.choice('ab')}"
        )
        for _ in range(draw.randrange(4)):
            members = tuple(draw.sample(WORLD, draw.choice([2, 2, 2, 3])))
            if len(members) == 2 and (step := draw.choice([job.message, job.key, None])):
                step(*members)
            else:
                family = draw.choice([Family.BARRIER, Family.BROADCAST, Family.GATHER])
                job.collective(family, tuple(sorted(members)))
        job.catch_up()
    return job


@pytest.mark.parametrize("seed", range(25))
def test_forgotten_calls_still_give_their_order(seed):
    job = random_job(seed, compared=1000)
    assert len(job.history) < sum(job.positions) / 2
    assert job.found() == job.due() != set()


@pytest.mark.parametrize("seed", range(25))
def test_a_small_window_finds_the_near_races_and_no_false_one(seed):
    job = random_job(seed, compared=16)
    found, due = job.found(), job.due()
    assert {pair for pair in due if abs(pair[0] - pair[1]) <= 2} <= found <= due


def test_a_long_job_keeps_its_first_race_and_little_else():
    job, most = Job(compared=50), 0
    job.use(0, Action.WRITE, "/early")
    job.use(1, Action.READ, "/early")
    for step in range(1000):
        job.use(step % SIZE, Action.WRITE if step % 2 else Action.READ, "/latest")
        job.collective(Family.BARRIER, WORLD)
        job.catch_up()
        most = max(most, len(job.history) + len(job.history.files))
    assert most < 250
    assert job.found() == {(1, 0)}


def test_an_operation_whose_calls_are_forgotten_already_is_no_race():
    job = Job(compared=50)
    late = FileOperation(job.moment(0), Action.WRITE, "/data", Site("job.py", 1))
    job.collective(Family.BARRIER, WORLD)
    job.use(1, Action.READ, "/data")
    for _ in range(20):
        job.collective(Family.BARRIER, WORLD)
    job.catch_up()
    job.history.files.note(0, late)
    assert job.found() == set()
