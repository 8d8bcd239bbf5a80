"""The trials of the chaos benchmark, and the verdict that each must get."""

import dataclasses
import random

STEPS = 8
KINDS_BY_FAULT = {
    "raise": "ValueError",
    "segfault": "ProcessFailure",
    "sigkill": "ProcessFailure",
    "os_exit": "ProcessFailure",
    "sys_exit": "SystemExit",
    "skip": "PartialSkip",
    "hang": "OperationTimeout",
    "sigstop": "OperationTimeout",
    "return": "Deadlock",
    "recv": "Deadlock",
    "operation": "(Deadlock|InvalidArgument)",
    "count": "TensorShapeMismatch",
    "dtype": "InvalidArgument",
    "reduce_op": "InvalidArgument",
    "stray_send": "UnfinishedWork",
}


@dataclasses.dataclass(frozen=True)
class Trial:
    number: int
    seed: int
    size: int
    fault: str | None
    rank: int
    moment: int
    pause: float
    """The rank first sleeps this long. Some healthy ones outlast two looks for a deadlock."""
    company: str
    """What other thread the ranks have: none, an idle one, or one that works for a while."""
    behind_library: bool


def trials(seed: int, faults: int) -> list[Trial]:
    """A healthy trial follows each faulty one."""
    chance = random.Random(seed)
    planned = []
    for number in range(2 * faults):
        is_faulty = number % 2 == 0
        size = (3, 4)[number // 2 % 2]  # With two ranks there is no odd one out.
        fault = chance.choice(list(KINDS_BY_FAULT)) if is_faulty else None
        pause = 1.6 if not is_faulty and chance.random() < 0.1 else chance.random() * 0.05
        rank, moment = chance.randrange(size), chance.randrange(STEPS)
        company = chance.choice(("none", "idle", "working"))
        seed, behind_library = chance.getrandbits(32), chance.random() < 0.5
        planned.append(
            Trial(number, seed, size, fault, rank, moment, pause, company, behind_library)
        )
    return planned
