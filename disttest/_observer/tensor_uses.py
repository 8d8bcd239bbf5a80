"""The hooks that show each use of a tensor, in whatever thread, while a call is in flight."""

from __future__ import annotations

import _thread
import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from disttest._platform import frames
from disttest._torch import hooks, training
from disttest._torch.dispatcher import UncompiledMode, next_kernel
from disttest._torch.hook import hide_from_compiler

__tracebackhide__ = True

_SIGNAL: Any = signal.SIGRTMIN + 10


class EveryOperator(UncompiledMode):
    """The mode that shows each operator to a check, and changes nothing."""

    def __init__(self, check: Callable[[Any, Any, dict[str, Any]], object]) -> None:
        super().__init__()
        self._check = check
        self.threads_inside: set[int] = set()
        """torch takes the mode off while it runs, and puts it back afterwards."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "namespace", "") != "c10d":
            self._check(func, args, kwargs)
            return next_kernel(func, types, args)(*args, **kwargs)
        self.threads_inside.add(threading.get_ident())
        try:
            return next_kernel(func, types, args)(*args, **kwargs)
        finally:
            self.threads_inside.discard(threading.get_ident())


_MODE_CODE = EveryOperator.__torch_dispatch__.__code__


def in_each_new_thread(run: Callable[[], object]) -> None:
    """Runs that first in each thread that `threading` starts from now on."""

    def at_first_call(*_: object) -> None:
        sys.setprofile(None)
        run()

    threading.setprofile(at_first_call)


class TensorUses:
    """The switch of that mode in all threads, and the patches for the reads that pass it by.

    A mode slows each operator, and only its own thread can turn it on. So the main thread has it
    only while it is wanted, and the threads that Python starts have it for good.
    """

    def __init__(
        self,
        is_wanted: Callable[[], bool],
        on_operator: Callable[[Any, Any, dict[str, Any]], None],
        on_read: Callable[[torch.Tensor, str], None],
    ) -> None:
        self._is_wanted = is_wanted
        self._on_read = on_read
        self._mode = EveryOperator(on_operator)
        self._main = threading.main_thread().ident
        self._thread = threading.local()
        self._readers: dict[Any, Any] = {}
        for method in (self._switch_on_in_main, self._follow_backward):
            hide_from_compiler(method.__code__)

    def watch_new_threads(self) -> None:
        def switch_on() -> None:
            self._thread.has_it_for_good = True
            self._mode.switch(True)

        in_each_new_thread(switch_on)
        with contextlib.suppress(ValueError):  # Ray may join a group outside the main thread.
            signal.signal(_SIGNAL, self._switch_on_in_main)

    def leave_new_threads(self) -> None:
        threading.setprofile(None)

    def start(self) -> None:
        if not self._readers:  # Once a test, since it empties Python's caches of methods.
            self._readers = {row: row.get() for row in hooks.DIRECT_READERS}
            for row in self._readers:
                row.wrap(functools.partial(self._reading, row.name))
        self._switch_on()
        if threading.get_ident() != self._main:
            _thread.interrupt_main(_SIGNAL)  # This cuts no system call short.

    def pause(self) -> None:
        """Turns the mode off in this thread, if it is no longer wanted."""
        if self._readers and not self._is_wanted() and self._is_switchable():
            self._mode.switch(False)

    def end_test(self) -> None:
        self.pause()
        while self._readers:
            row, original = self._readers.popitem()
            row.set(original)

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        """For a thread of C++'s, and for C++ that would hand the mode on to one."""
        is_inside = threading.get_ident() in self._mode.threads_inside
        was_on = is_inside or self._mode.switch(is_on)
        try:
            yield
        finally:
            if not is_inside:
                self._mode.switch(was_on)

    def _is_switchable(self) -> bool:
        is_inside = threading.get_ident() in self._mode.threads_inside
        return not (is_inside or hasattr(self._thread, "has_it_for_good"))

    def _switch_on(self) -> None:
        if self._is_switchable():
            self._mode.switch(True)
            if training.is_in_backward() and sys.getprofile() is None:
                sys.setprofile(self._follow_backward)

    def _switch_on_in_main(self, _: int, frame: FrameType | None) -> None:
        if self._is_wanted() and all(
            each.f_code is not _MODE_CODE for each in frames.outward(frame)
        ):
            self._switch_on()

    def _follow_backward(self, frame: FrameType, event: str, _: object) -> None:
        """Sets the mode in each later hook, and after the pass: autograd undoes what a hook set."""
        if event == "call":
            is_hook = frame.f_back is None or training.runs_backward(frame.f_back)
            if is_hook and frame.f_code is not _MODE_CODE:
                self._mode.switch(self._is_wanted())
        elif training.runs_backward(frame) and not training.is_in_backward():
            # Any event: from Python 3.12, a native call that was under way has none for its end.
            sys.setprofile(None)
            self._mode.switch(self._is_wanted())

    def _reading(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._on_read(tensor, name.strip("_").replace("reduce_ex", "pickle"))
            return original(tensor, *args, **kwargs)

        return read
