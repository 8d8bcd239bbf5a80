"""Sets a rank up to run with no peers."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from disttest._config.process_context import World
from disttest._dry_run.messages import VARIABLES, Limitation
from disttest._dry_run.rank.backend import FakeBackend
from disttest._dry_run.rank.handles import DryHandles
from disttest._dry_run.rank.local_journal import LocalJournal
from disttest._dry_run.rank.received import Received
from disttest._dry_run.rank.shapes import Shapes
from disttest._dry_run.rank.shared_state import FakeStores, Folders
from disttest._observer.observer import Observer
from disttest._protocol import commands, events
from disttest._protocol.events import Observation
from disttest._torch import hooks, training
from disttest._torch.hook import Feature

__tracebackhide__ = True

# Its rules are the ones that the calls are played by, so code that asks gets this answer.
_APPARENT_BACKEND = "gloo"


class FakePeers:
    """All that stands in for the peers of one rank."""

    def __init__(self, order: commands.Fork, send: Callable[[object], None]) -> None:
        self.journal = LocalJournal(send)
        self._order = order
        self._send = send
        self._handles = DryHandles(self.journal)
        self._shapes = Shapes()
        self._stores = FakeStores(self.journal)

    def observer(self) -> Observer:
        return Observer(self._order, self._handles, self._send, self.journal.describe)

    def start(self, start: commands.Start, observer: Observer) -> dist.ProcessGroup | None:
        """Returns the default group, if the harness is to make one."""
        os.environ.update(VARIABLES)
        dist.set_debug_level(dist.DebugLevel.OFF)  # DETAIL would connect the ranks, through gloo.
        needs = (Feature.DRY_RUN, Observation.CALLS, Observation.WAITS, Observation.GROUPS)
        hooks.require(*needs, Observation.TENSOR_USES)
        for row in (hooks.MAKE_GROUP, hooks.CREATE_STORE, hooks.FINISHED_WORK, *hooks.STORE_WAITS):
            row.require()
        values = Received(self.journal)
        backend = FakeBackend(self.journal, observer.call_table, self._handles, values)
        observer.install(start.sanitizes, moves_data=False)
        observer.append(backend.intercept)
        observer.groups.divert = self.journal.note_new_group
        for part in (backend, self._stores, values, self._shapes):
            part.install()
        training.allow_bfloat16_hooks(lambda _: True)
        hooks.require(*needs)
        if start.torch_backend is not None:
            rank, size, store = self._order.place.rank, self._order.size, self._stores.stand_in()
            dist.init_process_group(_APPARENT_BACKEND, store=store, rank=rank, world_size=size)
        backend.records_joins = True
        return dist.group.WORLD

    def end(self) -> None:
        if learnt := self._shapes.learnt():
            self._send(learnt)
        self.journal.send()

    def watch(self, world: World) -> World:
        """Watches its folders from their first use, since that slows the rank down."""
        pending = [Folders(self.journal, (world.tmp_path, world.node_tmp_path))]

        class WatchedWorld(World):
            def __getattribute__(self, name: str) -> object:
                if pending and name in ("tmp_path", "node_tmp_path"):
                    pending.pop().install()
                return super().__getattribute__(name)

        WatchedWorld.__qualname__ = World.__qualname__
        return WatchedWorld(**vars(world))

    def refuse_fault(self, fault: events.Fault) -> NoReturn:
        self.journal.give_up(Limitation.FAULT, f"faults.{fault.kind.value}")
