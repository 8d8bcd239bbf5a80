"""The listeners that the checks of training need."""

from __future__ import annotations

from collections.abc import Callable

from disttest._observer.call_table import CallTable
from disttest._observer.training.backward_passes import BackwardPasses
from disttest._observer.training.hooks import TrainingHooks
from disttest._observer.training.loaders import Loaders
from disttest._observer.training.replicas import Replicas
from disttest._trace.journal import Journal


def watch_training(
    send: Callable[[object], None], call_table: CallTable, journal: Journal
) -> TrainingHooks:
    return TrainingHooks(
        call_table,
        lambda: [Replicas(send, call_table, journal), Loaders(send), BackwardPasses(send)],
    )
