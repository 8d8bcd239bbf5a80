"""Random programs for four ranks. Each is legal at first, and most are then changed on one rank."""

import copy
import os
import random

import pytest
import torch
import torch.distributed as dist

SIZE = 4
GROUPS = ([0, 1, 2, 3], [0, 1], [2, 3], [1, 2, 3], [0, 1, 2, 3])
ROOTED = ("broadcast", "reduce", "gather", "scatter")
COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "barrier", *ROOTED)
# With fewer, gloo's reduce leaves some ranks of its ring nothing to wait for.
ELEMENTS = 96
ANY_SOURCE_TAG = 100
FIRST, COUNT = (int(os.environ.get(name, 0)) for name in ("FIRST_SEED", "PROGRAMS"))


def legal_program(chance):
    """For each rank a list of steps, which keep one order over all the ranks."""
    steps = [[] for _ in range(SIZE)]
    for serial in range(chance.randint(3, 7)):
        group = chance.randrange(len(GROUPS))
        members = GROUPS[group]
        common = {"group": group, "count": ELEMENTS, "dtype": torch.float32}
        if chance.random() < 0.6:
            call = {"op": chance.choice(COLLECTIVES), "root": chance.choice(members)}
            calls = dict.fromkeys(members, call)
        else:
            sender, receiver = chance.sample(members, 2)
            # A tag of its own keeps it from a race, whose outcome gloo would leave to chance.
            is_any = chance.random() < 0.25
            tag = ANY_SOURCE_TAG + serial if is_any else chance.randrange(2)
            calls = {
                sender: {"op": "send", "peer": receiver, "tag": tag},
                receiver: {"op": "recv", "peer": None if is_any else sender, "tag": tag},
            }
        for rank, call in calls.items():
            # After how many further steps it is waited for.
            steps[rank].append({**common, **call, "delay": chance.choice([0, 0, 0, 1, 9])})
    return steps


def program(seed):
    chance = random.Random(seed)
    steps = legal_program(chance)
    own = chance.choice([each for each in steps if each])
    at = chance.randrange(len(own))
    step = own[at]
    match chance.choice(["none", "omit", "repeat", "move", "move", "move", "move", "alter"]):
        case "omit":
            del own[at]
        case "repeat":
            own.insert(at, copy.copy(step))
        case "move":
            own.insert(chance.choice([0, len(own)]), own.pop(at))
        case "alter" if "tag" in step and chance.random() < 0.5:
            step["tag"] += 1
        case "alter":
            step.update(chance.choice([{"count": 2 * ELEMENTS}, {"dtype": torch.int32}]))
    return steps


def issue(step, group, rank):
    op, root, size = step["op"], step.get("root"), group.size()
    x = torch.ones(step["count"], dtype=step["dtype"])
    each = [x.clone() for _ in range(size)]
    if op == "send":
        return dist.isend(x, step["peer"], group, step["tag"])
    if op == "recv":
        return dist.irecv(x, step["peer"], group, step["tag"])
    function, *args = {
        "all_reduce": (dist.all_reduce, x),
        "all_gather": (dist.all_gather, each, x),
        "all_to_all": (dist.all_to_all_single, x.clone(), x),
        "barrier": (dist.barrier,),
        "broadcast": (dist.broadcast, x, root),
        "reduce": (dist.reduce, x, root),
        "gather": (dist.gather, x, each if rank == root else None, root),
        "scatter": (dist.scatter, x, each if rank == root else None, root),
    }[op]
    return function(*args, group=group, async_op=True)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_program(world, seed):
    groups = [dist.group.WORLD, *map(dist.new_group, GROUPS[1:])]
    pending = []
    for at, step in enumerate(program(seed)[world.rank]):
        pending.append((at + step["delay"], issue(step, groups[step["group"]], world.rank)))
        for entry in [entry for entry in pending if entry[0] <= at]:
            entry[1].wait()
            pending.remove(entry)
    for _, work in pending:
        work.wait()
