"""torch.distributed.pipelining."""

from __future__ import annotations

import itertools
from types import FrameType

from disttest._platform import frames

_DEEPEST = 16


def is_inferring_shapes(caller: FrameType) -> bool:
    """Whether a stage calls its module only to learn the shapes."""
    return any(
        each.f_code.co_name.endswith("_inference")
        and each.f_globals.get("__name__") == "torch.distributed.pipelining.stage"
        for each in itertools.islice(frames.outward(caller), _DEEPEST)
    )
