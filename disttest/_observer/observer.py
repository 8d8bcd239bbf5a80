"""Sends each collective through the chain of interceptors before it is issued.

It sits in torch's dispatcher, below the public functions: there it also sees what C++ issues, is
immune to `from torch.distributed import all_reduce`, and is invisible to torch.compile.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch.distributed as dist

from disttest._observer import direct_calls, interceptors, operators
from disttest._observer.batches import Batches
from disttest._observer.call_table import CallTable
from disttest._observer.device_waits import DeviceWaits
from disttest._observer.group_creation import GroupCreation
from disttest._observer.interceptors import Interceptor, Invocation
from disttest._observer.recorder import Recorder
from disttest._observer.stores import Stores
from disttest._platform import torch_private
from disttest._trace.journal import Journal

__tracebackhide__ = True

_UNSEEN = "deadlocks and mismatches there are not detected, and no fault strikes there"


class Observer:
    """A rank's hooks in torch.distributed."""

    def __init__(
        self, journal: Journal, send: Callable[[object], None], rank: int, size: int, scratch: Path
    ) -> None:
        self.find_caller: Callable[[FrameType | None], FrameType | None] = lambda frame: frame
        """Looks past a check that has come between the caller and the dispatcher."""
        self._rank = rank
        self.call_table = CallTable(send, rank, size)
        self.recorder = Recorder(journal)
        self.groups = GroupCreation(self.call_table, journal, size)
        self.stores = Stores(scratch)
        self.batches = Batches(self.call_table, self.recorder, journal)
        self.device_waits = DeviceWaits()
        self.call_table.on_nccl_call = self._watch_nccl
        self._after_recorder: list[Interceptor] = []
        self._links: tuple[Interceptor, ...] = ()
        self._not_installed: list[str] = []
        self._unread: dict[str, None] = {}
        self.use()

    def use(self, *links: Interceptor) -> None:
        """Sets the interceptors that calls pass through before they are recorded."""
        self._links = links
        self._issue = interceptors.chain([*links, self.recorder.intercept, *self._after_recorder])

    def append(self, link: Interceptor) -> None:
        """Adds an interceptor for good, which calls pass through once they are recorded."""
        if link not in self._after_recorder:
            self._after_recorder.append(link)
            self.use(*self._links)

    def install(self) -> None:
        readers = operators.readers()
        missed = [
            name
            for name, reader in readers.items()
            if not (reader and torch_private.interpose(reader.operator, self._kernel(reader)))
        ]
        which = "any collective" if len(missed) == len(readers) else f"c10d's {', '.join(missed)}"
        unknown = operators.unknown_operators() if self._rank == 0 else []
        whole = {
            f"this torch does not let disttest watch {which}: {_UNSEEN}": not missed,
            f"disttest does not know c10d's {', '.join(unknown)}: {_UNSEEN}": not unknown,
            _lacks("waits on handles", "deadlocks, races and calls that nothing waits for"): (
                self.recorder.install()
            ),
            _lacks("new_group", "different lists of ranks"): (
                self.groups.install(lambda: self.recorder.is_active)
            ),
            _lacks("batches", "deadlocks in them on NCCL"): self.batches.install(),
            _lacks("stores", "deadlocks on their keys"): self.stores.install(),
            _lacks("the end of a group", "calls on a destroyed one"): (
                torch_private.wrap_method("ProcessGroup", "shutdown", self._watch_shutdown)
            ),
        }
        self._not_installed = [text for text, is_whole in whole.items() if not is_whole]
        for owner in ("ProcessGroup", "Backend", "ProcessGroupNCCL"):
            torch_private.wrap_method(owner, "abort", self._watch_abort)
        direct_calls.install(self.call_table, self._issue_directly)
        os.register_at_fork(after_in_child=lambda: setattr(self.recorder, "is_active", False))

    def note_missing(self, subject: str, findings: str) -> None:
        if (text := _lacks(subject, findings)) not in self._not_installed:
            self._not_installed.append(text)

    def take_checks_off(self) -> tuple[str, ...]:
        """What could not be watched since the last call, each as a sentence."""
        unread, self._unread = self._unread, {}
        return (*self._not_installed, *unread)

    def _kernel(self, reader: operators.Reader) -> Callable[..., Any]:
        operator, recorder = reader.operator, self.recorder
        recognise = self.call_table.recognise

        def work_of(result: Any) -> object:
            boxed = result[-1] if type(result) is tuple else result
            return None if boxed is None else operator.unbox_work(boxed)

        def kernel(keys: Any, *args: Any) -> Any:
            backend = functools.partial(operator.redispatch, keys & operator.keys_below)
            known = None
            try:
                if recorder.is_active:
                    group = operator.unbox_group(args[reader.group_index])
                    known = recognise(reader, group, args, self.find_caller(sys._getframe().f_back))
            except Exception as error:
                recorder.saw_error = True  # The journal has a gap now, so it must not be judged.
                self._unread[
                    f"a call of c10d's {operator.name} could not be read ({type(error).__name__}), "
                    "so mismatches and unfinished work were not checked"
                ] = None
            if known is None:
                return backend(*args)
            return self._issue(Invocation(known, group, args, backend, work_of, operator))

        return kernel

    def _issue_directly(self, invocation: Invocation) -> Any:
        is_active = self.recorder.is_active
        return self._issue(invocation) if is_active else invocation.backend(*invocation.args)

    def _watch_nccl(self) -> None:
        self.device_waits.install()
        self.append(self.batches.intercept)

    def _watch_abort(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def abort(group: object, *args: Any, **kwargs: Any) -> Any:
            self.recorder.saw_error = self.recorder.has_aborted = True
            return original(group, *args, **kwargs)

        return abort

    def _watch_shutdown(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def shutdown(group: dist.ProcessGroup) -> Any:
            self.call_table.note_destroyed(group)
            self.recorder.let_go()
            return original(group)

        return shutdown


def _lacks(subject: str, findings: str) -> str:
    return f"this torch does not let disttest watch {subject}: {findings} are not detected"
