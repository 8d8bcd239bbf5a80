"""The listeners that the checks of training need."""

from __future__ import annotations

from collections.abc import Callable

from disttest._observer.call_table import CallTable
from disttest._observer.training.backward_passes import BackwardPasses
from disttest._observer.training.hand_averaging import HandAveraging
from disttest._observer.training.hooks import TrainingHooks
from disttest._observer.training.listener import Listener
from disttest._observer.training.loaders import Loaders
from disttest._observer.training.outside_ddp import OutsideDDP
from disttest._observer.training.replicas import Replicas
from disttest._trace.journal import Journal


def watch_training(
    send: Callable[[object], None], call_table: CallTable, journal: Journal
) -> TrainingHooks:
    def listeners() -> list[Listener]:
        replicas = Replicas(send, call_table, journal)
        finders = HandAveraging(replicas), OutsideDDP(replicas)
        return [*finders, replicas, Loaders(send), BackwardPasses(send)]

    return TrainingHooks(call_table, listeners)
