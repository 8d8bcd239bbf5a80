"""The call history forgets what has been settled, and nothing that a verdict needs."""

import dataclasses
import random

import pytest

from disttest._checks import notable
from disttest._trace.calls import Call, Family, Group
from disttest._trace.history import RECENT_CALLS, CallHistory
from disttest._trace.journal import SOURCE_BITS, Entry, Journal, create_memory
from disttest._trace.matching import Aspect

WORLD = Group("0", (0, 1, 2), "gloo", is_default=True)
REDUCE = Call("all_reduce", Family.ALL_REDUCE, WORLD, counts=(4,), shapes=((4,),))
MANY = 20 * RECENT_CALLS


def transfer(family, peer, count=1):
    return Call(family, family, WORLD, peer=peer, counts=(count,), blocking=False)


class Gang:
    def __init__(self):
        self.history = CallHistory(3, notable)
        self.journals = [Journal(create_memory()) for _ in range(3)]
        self.numbers = {}

    def issue(self, rank, call):
        if (rank, call) not in self.numbers:
            self.numbers[rank, call] = len(self.numbers)
            self.history.describe(rank, self.numbers[rank, call], call)
        return self.journals[rank].append(Entry.ISSUED, self.numbers[rank, call])

    def hear(self, position, source):
        self.journals[0].append(Entry.RECEIVED, position << SOURCE_BITS | source)

    def read(self):
        self.history.read(self.journals)
        return self.history.matching()

    def train(self, steps):
        sizes = []
        for step in range(steps // 3):
            for rank in range(3):
                self.issue(rank, REDUCE)
                self.issue(rank, transfer(Family.SEND, (rank + 1) % 3))
                self.issue(rank, transfer(Family.RECV, (rank - 1) % 3))
            if step % 300 == 0:
                self.read()
                sizes.append(len(self.history))
        return sizes


def test_its_size_does_not_grow_with_the_length_of_a_test():
    gang = Gang()
    assert max(gang.train(MANY)) <= 3 * 5 * RECENT_CALLS
    matching = gang.read()
    assert (matching.mismatches, matching.incomplete) == ([], [])
    assert matching.calls[0][-1].ordinal == MANY // 3 * 3


def test_an_early_mismatch_and_an_early_stray_send_outlast_the_forgetting():
    gang = Gang()
    for rank in range(3):
        gang.issue(rank, dataclasses.replace(REDUCE, counts=(8,)) if rank == 1 else REDUCE)
    gang.issue(2, dataclasses.replace(transfer(Family.SEND, 0), tag=9))
    gang.train(MANY)
    matching = gang.read()
    assert matching.mismatches[0].disagreement is Aspect.COUNTS
    assert [each.call.tag for each in matching.incomplete] == [9]


@pytest.mark.parametrize("seed", range(20))
def test_receives_from_any_source_are_checked_against_their_real_senders(seed):
    chance, gang = random.Random(seed), Gang()
    senders = chance.choices([1, 2], k=8)
    wrong = chance.choice([None, chance.randrange(8)])
    for count, sender in enumerate(senders):
        gang.issue(sender, transfer(Family.SEND, 0, count))
        is_named = chance.random() < 0.5
        receive = transfer(
            Family.RECV, sender if is_named else None, 99 if count == wrong else count
        )
        position = gang.issue(0, receive)
        if not is_named:
            gang.hear(position, sender)
    assert [each.call.counts[0] for each in gang.read().mismatches] == [wrong] * (wrong is not None)


def test_nothing_is_concluded_while_the_order_of_two_receives_is_unknown():
    gang = Gang()
    for count in (1, 2):
        gang.issue(1, transfer(Family.SEND, 0, count))
    position = gang.issue(0, transfer(Family.RECV, None, 2))
    gang.issue(0, transfer(Family.RECV, 1, 1))
    assert gang.read().mismatches == []
    gang.hear(position, 1)
    assert gang.read().mismatches == []
