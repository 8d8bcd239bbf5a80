"""The step's state machine and the judge, fed with events and a clock instead of processes."""

import dataclasses
import random
import signal

import pytest

from disttest._checks import notable
from disttest._diagnosis import deadlock, hangs
from disttest._diagnosis.judge import judge
from disttest._evidence.evidence import Evidence
from disttest._evidence.records import Death, RankRecord, Rules
from disttest._gang.step import Stage, Step, StepContext
from disttest._protocol import commands, events
from disttest._trace.history import CallHistory
from disttest._trace.matching import Matching

RULES = Rules(timeout=20)
XFAIL = events.ExpectsFailure("known", frozenset({"KeyError"}))


def raised(name="ValueError", **more):
    return events.Raised("call", name, "", None, 0, **more)


def exits(code):
    return events.Exited(0, code)


def struck(kind):
    fault = events.Fault(kind, 0, None, 0, None)
    return events.FaultFired(fault)


WAIT = "for Proceed"
LOST = raised("RuntimeError", origin=events.Origin.LOST_PEER)
EXPECTED = raised("KeyError", xfail_reason="known")
FINISHED = events.Finished()
PASSING = {
    "passes": [FINISHED],
    "is killed on purpose": [struck(events.FaultKind.KILL), exits(-signal.SIGKILL)],
    "is frozen on purpose": [struck(events.FaultKind.FREEZE)],
}
EXPECTING = {"fails as expected": [XFAIL, events.Failing(), EXPECTED, WAIT, FINISHED]}
CONSEQUENCES = {"loses a peer": [events.Failing(), LOST, WAIT, FINISHED]}
FAILING = {
    "raises": [events.Failing(), raised(), WAIT, FINISHED],
    "fails a subtest": [raised(subtest="n=1"), FINISHED],
    "dies while failing": [events.Failing(), exits(-signal.SIGSEGV)],
    "crashes": [exits(-signal.SIGABRT)],
    "exits with 0": [exits(0)],
    "hangs": [],
    "dies otherwise than planned": [struck(events.FaultKind.KILL), exits(1)],
    "fails as expected, then hangs": [XFAIL, EXPECTED, WAIT],
    "fails as expected, then crashes": [XFAIL, EXPECTED, WAIT, exits(-signal.SIGABRT)],
    "fails as expected, then raises": [XFAIL, EXPECTED, WAIT, raised(), FINISHED],
}
SCRIPTS = PASSING | EXPECTING | CONSEQUENCES | FAILING


class ScriptedMember:
    """A rank that sends its script, and answers probes and signals as a real one would."""

    is_alive = True
    length = 0

    def __init__(self, script):
        self.journal = self
        self.script = list(script)
        self.urgent = []
        self.may_proceed = self.is_halted = False

    def next_event(self):
        if self.script[:1] == [WAIT] and self.may_proceed:
            del self.script[0]
        queue = self.urgent or ([] if self.is_halted or WAIT in self.script[:1] else self.script)
        event = queue.pop(0) if queue and self.is_alive else None
        self.is_alive &= not isinstance(event, events.Exited)
        return event

    def send(self, command):
        self.may_proceed |= isinstance(command, commands.Proceed)

    def probe(self, command):
        if isinstance(command, commands.Probe):
            self.urgent.append(events.ProbeReply(0, number=command.number))

    def signal(self, number):
        self.is_halted = True
        if number in (signal.SIGKILL, commands.STACK_SIGNAL):
            self.urgent.append(exits(-number))

    def is_stopped(self):
        return False


@dataclasses.dataclass
class World:
    now: float = 0.0
    interruption: str | None = None
    in_use: bool = False

    def release(self, member):
        pass

    def step(self, members, rules=RULES):
        context = StepContext(lambda: self.now, lambda: self.interruption, self, lambda *_: None)
        return Step(members, CallHistory(len(members), notable), rules, context)


def play(names, chance, interrupt_at=None):
    world, members = World(), [ScriptedMember(SCRIPTS[name]) for name in names]
    step = world.step(members)
    for turn in range(10_000):
        for rank in chance.choices(range(len(members)), k=chance.randrange(4)):
            if (event := members[rank].next_event()) is not None:
                step.note(rank, event)
        world.now += chance.random() * step.longest_wait
        world.interruption = "a signal" if turn == interrupt_at else world.interruption
        step.advance()
        if step.stage is Stage.DONE:
            return step.verdict()
    raise AssertionError(f"the step never ended: {names}")


@pytest.mark.parametrize("seed", range(4))
def test_in_any_order_of_events_only_ranks_that_say_so_pass(seed):
    chance, outcomes = random.Random(seed), set()
    for _ in range(250):
        weights = [8 if name in PASSING | EXPECTING else 1 for name in SCRIPTS]
        names = chance.choices(list(SCRIPTS), weights, k=chance.randint(1, 4))
        interrupt_at = chance.randrange(8) if chance.random() < 0.1 else None
        verdict = play(names, chance, interrupt_at)
        should_pass = "passes" in names and PASSING.keys() >= set(names)
        outcomes.add((verdict.failed, verdict.xfail_reason))
        if not verdict.failed:
            assert should_pass, names
            assert all(each.finished or each.struck_on_purpose for each in verdict.records)
        elif interrupt_at is None:
            assert not should_pass, names
        if verdict.xfail_reason is not None and interrupt_at is None:
            assert FAILING.keys().isdisjoint(names), names
        assert all(cause.headline(RULES) for cause in verdict.causes)
    assert outcomes == {(False, None), (True, None), (True, "known")}


@pytest.mark.parametrize("seed", range(4))
def test_whatever_the_records_hold_a_rank_without_a_result_is_no_pass(seed):
    chance, passes = random.Random(seed), 0
    for _ in range(2000):
        records = [
            RankRecord(
                rank,
                finished=chance.choice([None, FINISHED, FINISHED]),
                gone=chance.random() < 0.3,
                death=chance.choice([*[None] * 6, Death(0, 0), Death(-signal.SIGKILL, 0)]),
                skipped=chance.choice([*[None] * 4, events.Skipped("", None, 0)]),
                fired=[struck(kind).fault for kind in events.FaultKind if chance.random() < 0.1],
            )
            for rank in range(chance.randint(1, 3))
        ]
        if not judge(Evidence(records, Matching(len(records)), RULES)).failed:
            passes += 1
            assert all(each.finished or each.struck_on_purpose for each in records), records
    assert passes > 100


@pytest.mark.parametrize("pause", ["suspended", "under a debugger"])
def test_a_pause_does_not_count_against_the_timeout(pause):
    world, member = World(), ScriptedMember([])
    step = world.step([member])
    world.in_use = pause == "under a debugger"
    for _ in range(1000 if world.in_use else 1):
        world.now += 0.25 if world.in_use else 3600
        step.advance()
    world.in_use = False
    assert step.stage is Stage.RUNNING
    while step.stage is not Stage.DONE:
        world.now += step.longest_wait
        step.advance()
        if event := member.next_event():
            step.note(0, event)
    assert isinstance(step.verdict().causes[0], hangs.Timeout)


@pytest.mark.parametrize("awake", [(True, True), (True, False), (False, True)])
def test_a_rank_that_gets_no_core_is_not_idle_but_one_that_polls_is(awake):
    record = RankRecord(0)
    record.earlier_reply, record.reply = (
        events.ProbeReply(0, time=at, cpu_seconds=at / 100, wants_cpu=each)
        for at, each in enumerate(awake)
    )
    assert deadlock.is_idle([record]) != all(awake)
