"""What the launcher tells the library about the process that it runs in."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from disttest._config.hash_seeds import DEFAULT_SEED

if TYPE_CHECKING:
    import torch

    from disttest._protocol.events import Fault

_TRUE = ("1", "true", "t", "yes", "y", "on")
_FALSE = ("0", "false", "f", "no", "n", "off", "")

# The most for which --sanitize holds a rank back in one test.
SKEW_SECONDS = 0.5

# A test class whose attribute of this name is true runs on ranks, also under plain pytest.
RUNS_ON_RANKS_ATTRIBUTE = "_disttest_runs_on_ranks"
# A function's attribute of this name holds its tuple of RetryPolicy, innermost first.
RETRY_ATTRIBUTE = "_disttest_retry_policies"
# The pytest plugin of this name is registered in ranks only.
RANK_PLUGIN = "disttest-rank"
# And this one under the disttest command only, where every test runs on ranks.
LAUNCHER_PLUGIN = "disttest._launcher.session"


@dataclasses.dataclass(frozen=True)
class World:
    """One rank's view of the group that a test runs on."""

    rank: int
    size: int
    backend: str
    device: torch.device
    tmp_path: Path
    """An empty folder for this test, shared by all ranks."""
    phase: int = 0
    """Which of the marker's `phases` is running."""
    node: int = 0
    nodes: int = 1
    local_rank: int = 0
    """This rank's number among those of its node."""
    local_size: int = 1
    node_tmp_path: Path = Path()
    """An empty folder for this test, shared by the ranks of this node only."""


@dataclasses.dataclass(frozen=True, eq=False)
class RetryPolicy:
    """The rule for which failures deserve another try, and for how many tries there are."""

    accepts: Callable[[BaseException], bool]
    max_try: int | None


def read_switch(variable: str) -> bool:
    """The value of an environment variable that is true or false. Raises ValueError if neither."""
    text = os.environ.get(variable, "")
    if (word := text.strip().lower()) not in (*_TRUE, *_FALSE):
        raise ValueError(
            f"{variable} must be 1, true, yes or on, or 0, false, no or off, not {text!r}"
        )
    return word in _TRUE


def retry_policies(item: object) -> tuple[RetryPolicy, ...]:
    """Those of a pytest item's function."""
    return getattr(getattr(item, "obj", None), RETRY_ATTRIBUTE, ())


@dataclasses.dataclass
class ProcessContext:
    """What the launcher has told this process. The defaults are for one that it did not start."""

    seed: int = DEFAULT_SEED
    rank: int | None = None
    """Set for a rank's whole life; None in the controller and in a single_process test."""
    rank_pids: tuple[int, ...] = ()
    """The process ids of this rank's gang, in rank order."""
    layout: tuple[int, ...] = ()
    """How many of them are on each node."""
    is_srun_task: bool = False
    """Whether srun itself started this process, and the other ranks of its job."""
    world: Callable[[], World] | None = None
    """Gives the World of the running test; None outside a test on ranks."""
    gang_retries: tuple[RetryPolicy, ...] = ()
    """The running test's own policies, which the launcher applies to the whole gang."""
    on_retry: Callable[[BaseException], None] | None = None
    """Told of each in-place retry, so that the test's report can show it."""
    inject: Callable[[Fault], None] | None = None
    """Plans a fault for the running test; None outside a test on ranks."""


current = ProcessContext()
