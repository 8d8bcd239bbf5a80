"""Puts off the collection of garbage while test files are imported."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_NEVER = 2**30


@contextlib.contextmanager
def left_for_later() -> Iterator[None]:
    """Imports and items make many objects that stay. A file may still turn collection off."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_NEVER)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(*thresholds)
