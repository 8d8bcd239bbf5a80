"""Keeps what one test leaves behind in a rank from failing the next."""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from types import FrameType
from typing import Any

import pytest
import torch.distributed as dist

from disttest._platform.ownership import Owner, owner_of
from disttest._rank import threads
from disttest._rank.reach import Reach
from disttest._torch import groups, hooks

# Each group that tests leave behind keeps its threads and sockets.
_MOST_GROUPS = 48
_RPC = "rpc"
_ALARM = "alarm"


class Leftovers:
    """The plugin that tells a test's leavings from what imports and wide fixtures hold."""

    def __init__(self, other_stacks: Callable[[], dict[int, FrameType]]) -> None:
        self._other_stacks = other_stacks
        self._folder = os.getcwd()
        self._lasting: set[object] = set()
        self._held_by: dict[object, set[object]] = {}
        self._old_groups: list[object] = []
        self._exit_handlers: set[object] = set()
        self._tests = 0
        self._names_groups_afresh = False

    def install(self) -> None:
        def wrap(original: Callable[[Sequence[int]], str]) -> Callable[[Sequence[int]], str]:
            def hash_ranks(ranks: Sequence[int]) -> str:
                # As if the test ran alone, but for a name that no earlier test has used.
                with groups.hidden(self._old_groups):
                    return original([*ranks, -self._tests] if self._tests > 1 else ranks)

            return hash_ranks

        self._names_groups_afresh = bool(hooks.GROUP_HASHING.wrap(wrap))
        register: Any = atexit.register

        @functools.wraps(register)
        def register_and_note(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
            if owner_of(sys._getframe(1).f_code.co_filename) is Owner.USER:
                self._exit_handlers.add(object())
            return register(handler, *args, **kwargs)

        atexit.register = register_and_note

    def accept_all(self) -> None:
        """What is there now belongs to no test."""
        self._lasting = self._held()

    def begin_test(self) -> None:
        self._tests += 1
        left = self._left() if len(groups.live()) > 1 else ()
        self._old_groups = [each for each in left if isinstance(each, dist.ProcessGroup)]
        try:
            os.getcwd()
        except FileNotFoundError:  # The last test moved into its temporary folder.
            os.chdir(self._folder)

    def harm_next_test(self) -> bool:
        """Whether the test has left something that can be got rid of only with the rank."""
        if len(groups.live()) > _MOST_GROUPS or groups.is_coalescing():
            return True
        for each in self._left():
            if isinstance(each, threading.Thread):
                if self._is_at_work(each):
                    return True
            elif each in (_RPC, _ALARM, *self._exit_handlers) or not self._names_groups_afresh:
                return True
        return False

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        before = self._held()
        try:
            return (yield)
        finally:
            self._held_by[fixturedef] = self._held() - before

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._held_by.pop(fixturedef, None)

    def _left(self) -> set[object]:
        return self._held().difference(self._lasting, *self._held_by.values())

    def _is_at_work(self, thread: threading.Thread) -> bool:
        """Python would wait for it at exit, or it is a daemon that may issue a call."""
        if (frame := self._other_stacks().get(thread.ident or 0)) is None:
            return False
        parked = threads.thread_wait(frame)
        if parked and parked.timeout is None:
            return not thread.daemon and not threads.is_idle_in_pool(frame)
        if not thread.daemon or (not threads.is_helper(frame) and Reach(frame).may_communicate()):
            return True
        self._lasting.add(thread)  # So that it is not judged again after each test.
        return False

    def _held(self) -> set[object]:
        things = {*groups.live(), *threading.enumerate(), *self._exit_handlers}
        if groups.rpc_is_running():
            things.add(_RPC)
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            things.add(_ALARM)
        return things
