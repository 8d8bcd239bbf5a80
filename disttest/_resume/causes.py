"""The ways in which a resumed run can fail to be the same run, with their remedies."""

from __future__ import annotations

import enum
from collections.abc import Hashable, Sequence
from typing import NamedTuple

_ATOMIC = (
    "Write each checkpoint under a new name. When all ranks have finished, as after a barrier, "
    "mark it complete by one rename, and resume only from checkpoints that are so marked"
)


class Cause(enum.Enum):
    """What went wrong. The value is the remedy."""

    FAILED = f"It may have read a checkpoint that was not complete. {_ATOMIC}"
    MIXED_WEIGHTS = _ATOMIC
    OTHER_WEIGHTS = "Save every parameter in its own dtype, and load all of them before training"
    STEP_COUNT = "Save the number of the next step in the checkpoint itself, and go on from there"
    OPTIMIZER = (
        "Save the optimizer's state_dict with the weights, and load it before the first step"
    )
    SETTINGS = (
        "Save the scheduler's state_dict after its step. Make the scheduler before loading the "
        "optimizer's state, and then load both"
    )
    GENERATOR = (
        "Save each rank's generators under a key of its own, and restore them last. Or seed them "
        "from the number of the step"
    )
    DATA = (
        "Save the epoch and the place in it, call set_epoch, and skip the batches that are done. "
        "At another world size, keep the whole batch the same"
    )
    UNTRAINED = (
        "Save and load the whole state_dict of each model, with its buffers, and that of an "
        "averaged copy too"
    )
    LAST_WEIGHTS = (
        "Save what the program loads at its end, such as the best weights or an average, and load "
        "it even if no step is left"
    )
    OTHER_STATE = (
        "Save whatever else lasts from step to step, such as a loss scale, accumulated "
        "gradients and running totals"
    )
    LOST = "Remove or overwrite a checkpoint only after a newer one is complete on all ranks"
    NEVER = "Have the test look in the same folder at its start, and load what it finds there"


class Mismatch(NamedTuple):
    """One resumed run's difference from the whole run."""

    cause: Cause
    text: str
    """Completes "the resumed run ..."."""
    details: Sequence[str] = ()
    which: Hashable = None
    """Tells apart the findings that have one cause."""
    earlier: str | None = None
    """The id of another crash point, without which this one would seem fine."""
