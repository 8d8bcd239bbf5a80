"""Turns a rank's checks on and off for each test."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from disttest._observer import interceptors
from disttest._observer.fsdp_modules import FsdpModules
from disttest._observer.interceptors import Interceptor
from disttest._observer.observer import Observer
from disttest._observer.races import Races
from disttest._observer.replicas import Replicas
from disttest._observer.skew import Skew
from disttest._observer.tensor_uses import past_the_mode
from disttest._platform import torch_training


class AllChecks:
    """The checks of one rank, and their places in the chain of interceptors."""

    def __init__(
        self, observer: Observer, send: Callable[[object], None], rank: int, size: int, seed: int
    ) -> None:
        self._observer = observer
        self._races = Races(rank, send)
        self._replicas = Replicas(send, observer)
        self._fsdp = FsdpModules()
        self._skew = Skew(rank, size, seed)
        self._has_sanitizer = False
        self._tests = 0
        observer.device_waits.after_all = self._races.complete_streams
        observer.recorder.on_complete = self._races.complete
        observer.recorder.after_wait = self._skew.after
        observer.find_caller = past_the_mode

    def install(self) -> None:
        if not torch_training.can_watch_operators():
            self._observer.note_missing("each operator", "races on buffers")

    def install_sanitizer(self) -> None:
        """Before any import of the user's, which may already wrap a model."""
        self._has_sanitizer = True
        self._replicas.install()
        if self._fsdp.install():
            self._observer.call_table.subject_of = self._fsdp.subject_of
        else:
            self._observer.note_missing("fully_shard", "ranks that gather different modules")

    @contextlib.contextmanager
    def during_test(
        self, check_collectives: bool, *last: Interceptor, moves_data: bool = True
    ) -> Iterator[None]:
        links: list[Interceptor] = []
        if check_collectives:
            links.append(interceptors.check_peer)
        if check_collectives and moves_data and self._observer.recorder.follows_handles:
            links.append(self._races.intercept)
        if self._has_sanitizer:
            self._replicas.is_on = check_collectives
            self._tests += 1
            self._replicas.begin_test(self._tests)
            self._fsdp.begin_test(self._tests)
            links.append(self._replicas.intercept)
        self._observer.use(*links, *last)
        if self._has_sanitizer:
            self._skew.begin_test()
        try:
            yield
        finally:
            self._skew.end_test()
            self._races.end_test()
            self._replicas.is_on = False
            self._observer.use(*([interceptors.check_peer] if check_collectives else []))
