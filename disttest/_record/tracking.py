"""`disttest.track`."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping

import numpy
import torch

__tracebackhide__ = True

receivers: list[Callable[[Mapping[str, object]], None]] = []


def track(**values: object) -> None:
    """Names numbers or tensors that must not depend on the world size or on a crash.

    Call it on any of the ranks. It issues no collective, and does nothing in a run that is not
    compared with another.
    """
    for name, value in values.items():
        is_array = isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biuf"
        if not (is_array or isinstance(value, numbers.Real | torch.Tensor)):
            raise TypeError(
                f"disttest.track takes numbers and tensors, but {name} is a "
                f"{type(value).__name__}. Give each value a name of its own: track(loss=loss)"
            )
    for receive in receivers:
        receive(values)
