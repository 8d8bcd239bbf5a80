"""Tells which module FSDP2 is gathering or reducing, in a way that ranks can compare."""

from __future__ import annotations

import collections
import sys
import weakref
from types import FrameType

from disttest._observer.call_table import CallTable
from disttest._platform import frames
from disttest._torch import training
from disttest._trace.calls import ShardedModule


class FsdpModules:
    """The modules that `fully_shard` has been given, each with where and when that was."""

    def __init__(self, call_table: CallTable) -> None:
        self._call_table = call_table
        self._modules = weakref.WeakKeyDictionary[object, ShardedModule]()
        self._test = 0
        self._counts: collections.Counter[object] = collections.Counter()

    def install(self) -> None:
        training.on_composed_module(self._note)

    def begin_test(self, number: int) -> None:
        self._test = number
        self._counts.clear()

    def _module_of(self, caller: FrameType | None) -> ShardedModule | None:
        found = training.fsdp_module_at(caller) if self._modules else None
        known = found and self._modules.get(found[0])
        return known._replace(name=found[1]) if found and known else None

    def _note(self, module: object) -> None:
        self._call_table.module_of = self._module_of  # Only now, since it costs at each call.
        site = frames.site_of(sys._getframe())
        self._counts.update([site, "all"])
        kind, in_test = type(module).__name__, (self._test, self._counts["all"])
        self._modules[module] = ShardedModule("", kind, site, self._counts[site], in_test)
