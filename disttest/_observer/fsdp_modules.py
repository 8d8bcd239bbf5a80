"""Tells which module FSDP2 is gathering or reducing, in a way that ranks can compare."""

from __future__ import annotations

import collections
import itertools
import sys
import weakref
from types import FrameType

from disttest._platform import frames, torch_training
from disttest._trace.calls import ShardedModule

_DEEPEST_FRAME = 12


class FsdpModules:
    """The modules that `fully_shard` has been given, each with where and when that was."""

    def __init__(self) -> None:
        self._subjects = weakref.WeakKeyDictionary[object, ShardedModule]()
        self._test = 0
        self._counts: collections.Counter[object] = collections.Counter()

    def install(self) -> bool:
        return bool(torch_training.on_composable_module(self._note))

    def begin_test(self, number: int) -> None:
        self._test = number
        self._counts.clear()

    def subject_of(self, caller: FrameType | None) -> ShardedModule | None:
        for frame in itertools.islice(frames.outward(caller), _DEEPEST_FRAME):
            if found := torch_training.fsdp_module_at(frame):
                module, name = found
                subject = self._subjects.get(module)
                return subject and subject._replace(name=name)
        return None

    def _note(self, module: object) -> None:
        site = frames.site_of(sys._getframe())
        self._counts.update([site, "all"])
        kind, in_test = type(module).__name__, (self._test, self._counts["all"])
        self._subjects[module] = ShardedModule("", kind, site, self._counts[site], in_test)
