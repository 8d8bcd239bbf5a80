"""NCCL's calls return before the work is done, so its hangs are found from the journals alone."""

import pytest

from disttest._backends import NcclVariant
from disttest._checks import notable
from disttest._diagnosis import deadlock
from disttest._diagnosis.judge import judge
from disttest._evidence.evidence import Evidence
from disttest._evidence.records import Deadlocked, RankRecord, Rules
from disttest._protocol import events
from disttest._trace.calls import Call, Family, Group, Site
from disttest._trace.history import CallHistory
from disttest._trace.journal import Entry, Journal, create_memory

WORLD = Group("0", (0, 1), "nccl", is_default=True)
OTHER = Group("1", (0, 1), "nccl")
EAGER = NcclVariant(is_nccl2=True, is_eager=True, has_pair_communicators=False)
RULES = Rules(timeout=300)


def reduce(group=WORLD, count=4, **more):
    site = Site("train.py", 7)
    return Call(
        "all_reduce", Family.ALL_REDUCE, group, site, ((count,),), (count,), "float32", **more
    )


def transfer(operation, peer, group=WORLD, **more):
    return Call(operation, Family(operation), group, peer=peer, blocking=False, **more)


def first_line(*programs, draining=(), finished=(), inside=(), stalled_for=3):
    """Each program lists calls, and numbers for waits on earlier entries. None if no deadlock.

    The ranks `inside` have not returned from their last call.
    """
    history = CallHistory(len(programs), notable)
    records, journals = [], []
    for rank, program in enumerate(programs):
        journal = Journal(create_memory())
        for number, step in enumerate(program):
            if isinstance(step, Call):
                history.describe(rank, number, step)
                journal.append(Entry.ISSUED, number)
            else:
                journal.append(Entry.WAITED, step)
        journals.append(journal)
        on_host = [
            at
            for at, step in enumerate(program)
            if isinstance(step, Call) and not step.rules.on_stream
        ]
        activity = events.Activity.DRAINS_GPU if rank in draining else events.Activity.RUNNING
        main = events.ThreadView(activity, stalled_for=stalled_for)
        for at in on_host[:1]:
            main = events.ThreadView(events.Activity.WAITS_FOR_CALL, call=program[at], position=at)
        if rank in inside:
            is_creation = (call := program[-1]).family == Family.NEW_GROUP
            activity = events.Activity["CREATES_GROUP" if is_creation else "WAITS_FOR_CALL"]
            main = events.ThreadView(activity, call=call, position=len(program) - 1)
        # A host that waits for its GPU spins.
        before, now = (
            events.ProbeReply(journal.length, main, time=at, cpu_seconds=at) for at in (1.0, 2.0)
        )
        result = events.Finished() if rank in finished else None
        records.append(RankRecord(rank, finished=result, reply=now, earlier_reply=before))
    history.read(journals)
    if not deadlock.is_deadlock(Evidence(records, history.matching(), RULES)):
        return None
    headline = judge(Evidence(records, history.matching(), RULES, Deadlocked())).headline
    for record in records:  # In a run, those that hang are killed before the verdict.
        record.gone = not record.finished
    assert judge(Evidence(records, history.matching(), RULES, Deadlocked())).headline == headline
    return headline


def test_a_rank_finishes_while_the_stream_of_another_waits():
    line = first_line([reduce(), reduce()], [reduce()], finished=[1])
    assert line == "rank 1: Deadlock: finished, with rank 0 waiting in all_reduce at train.py:7"


def test_groups_in_crossed_order_stick_although_every_call_has_its_match():
    line = first_line([reduce(), reduce(OTHER)], [reduce(OTHER), reduce()])
    assert line.startswith("rank 1: Deadlock at train.py:7")


def test_a_mismatch_that_hangs():
    line = first_line([reduce()], [reduce(count=8)])
    assert line.startswith("rank 1: TensorShapeMismatch")


def test_all_receive_first():
    programs = [[transfer("recv", peer), 0, transfer("send", peer), 2] for peer in (1, 0)]
    assert first_line(*programs).startswith("ranks 0-1: Deadlock")


def test_an_unmatched_send_holds_up_the_end_of_the_test():
    line = first_line([transfer("send", 1)], [], draining=[0], finished=[1])
    assert "rank 0 waiting in send(to 1)" in line


@pytest.mark.parametrize(
    "programs",
    [
        ([reduce()], []),
        ([reduce(), reduce(OTHER)], [reduce(), reduce(OTHER)]),
        (
            [reduce(blocking=False), reduce(OTHER, blocking=False), 0, 1],
            [reduce(OTHER, blocking=False), reduce(blocking=False), 0, 1],
        ),
        [[transfer("send", peer), 0, transfer("recv", peer), 2] for peer in (1, 0)],
        ([reduce(timeout=5)], [reduce(OTHER)]),
        (
            [reduce(stream=1), reduce(OTHER, stream=2)],
            [reduce(OTHER, stream=2), reduce(stream=1)],
        ),
    ],
    ids=[
        "peer computes",
        "slow kernels",
        "async crossed",
        "buffered sends",
        "short timeout",
        "side streams",
    ],
)
def test_no_false_alarm(programs):
    assert first_line(*programs) is None


def test_a_host_that_still_answers_is_not_deadlocked():
    assert first_line([reduce(), reduce()], [reduce()], finished=[1], stalled_for=0) is None
    assert first_line([reduce()], [reduce(Group("2", (0, 1), "gloo"))], stalled_for=0) is None


def test_sends_that_no_buffer_has_taken_are_found_after_a_long_stall():
    programs = [[transfer("send", peer), 0, transfer("recv", peer), 2] for peer in (1, 0)]
    assert first_line(*programs, stalled_for=9).startswith("ranks 0-1: Deadlock")


def test_a_first_message_in_its_direction_holds_the_host():
    send, receive = (transfer(each, 1, variant=EAGER) for each in ("send", "recv"))
    back = transfer("send", 0, variant=EAGER)
    line = first_line([receive, 0, send], [back], inside=[0], finished=[1], stalled_for=0)
    assert "rank 0 waiting in send(to 1)" in line
    taken = transfer("recv", 0, variant=EAGER)
    assert first_line([send, send], [taken], inside=[0], finished=[1], stalled_for=0) is None


def test_a_batch_meets_a_plain_call_only_on_one_communicator():
    def programs(**more):
        return [transfer("recv", 1, **more), 0], [transfer("send", 0, batched=True, **more), 0]

    assert ": Deadlock" in first_line(*programs(), stalled_for=9)
    assert first_line(*programs(variant=EAGER), stalled_for=9) is None


def test_a_split_waits_for_every_rank_of_its_parent():
    queue = Group("new_group split 0", (0, 1), "nccl")
    split = Call("new_group", Family.NEW_GROUP, queue, blocking=False, is_split=True)
    line = first_line([split], [], inside=[0], finished=[1])
    assert line.startswith("rank 1: Deadlock: finished, with rank 0 waiting in new_group")
    # A rank that is no member leaves first, while the members still set the group up.
    assert first_line([split], [split], inside=[0], finished=[1]) is None
