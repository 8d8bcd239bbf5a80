"""The handles and futures of calls, through which a program learns that a call is over."""

from __future__ import annotations

import datetime
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from disttest._observer.call_table import KnownCall
from disttest._torch import groups, hooks, training
from disttest._trace.calls import Call
from disttest._trace.journal import SOURCE_BITS, Entry, Journal

__tracebackhide__ = True

_MOST_IN_FLIGHT = 16


class Issued(NamedTuple):
    """A call that a handle or a future stands for."""

    position: int
    call: Call
    future: Any = None
    """The call's own future, where the one at hand is derived from it."""


class _Callbacks(threading.local):
    """The calls whose futures' callbacks this thread is running."""

    running: tuple[Issued, ...] = ()
    is_backends: bool = False
    """nccl_sim is waiting in a thread of its own, which tells the program nothing."""


class Handles:
    """The wrappers of all the ways to wait for a call, and the calls that none has waited for."""

    def __init__(self, journal: Journal) -> None:
        self.on_complete: Callable[[int, Call], None] = lambda position, call: None
        """Told when the program knows that the call is over."""
        self.after_wait: Callable[[Call], None] = lambda call: None
        self.wrap_callback: Callable[[Sequence[Issued], Any], Any] = lambda _, callback: callback
        self.callbacks = _Callbacks()
        self.is_active = True
        self.saw_error = False
        self.journal = journal
        # The handle that Python is about to be given is this very object, if it is kept alive.
        self._newest: dict[int, tuple[object, tuple[Issued, ...]]] = {}
        self._calls = weakref.WeakKeyDictionary[object, tuple[Issued, ...]]()
        self._unwaited: dict[int, Call] = {}
        self._cancellable: dict[int, object] = {}
        self._left_to_torch: set[int] = set()
        self._wait_codes: list[CodeType | None] = []
        self._is_done: Callable[[object], object] = bool
        self._value_of: Callable[[object], object] = bool
        """With the one above, a future's own methods."""

    def install(self) -> None:
        self._wait_codes = [row.wrap(self._wait) for row in (hooks.WORK_WAIT, *hooks.OTHER_WAITS)]
        for rows, wrap in (
            (hooks.STREAM_WAITS, self._wait_on_stream),
            (hooks.CALLBACKS, self._attach),
        ):
            for row in rows:
                row.wrap(wrap)
        work_poll, future_poll = hooks.POLLS
        work_poll.wrap(functools.partial(self._poll, self._claim))
        future_poll.wrap(functools.partial(self._poll, self._ended_with))
        hooks.GET_FUTURE.wrap(self._get_future)
        hooks.FUTURE_VALUE.wrap(self._value)
        hooks.COLLECT_ALL.wrap(self._collect_all)

    def follow(self, work: object, position: int, known: KnownCall) -> None:
        call = known.call
        calls = (Issued(position, call),)
        self._newest[threading.get_ident()] = (work, calls)
        if call.blocking:
            return
        self._calls[work] = calls
        if known.must_be_waited:
            self._unwaited[position] = call
        if call.point_to_point and call.rules.cancels_on_drop:
            self._cancellable[position] = weakref.ref(work, lambda _: self._dropped(position))

    def follow_batch(self, work: object, last: Issued) -> None:
        """The calls of a batch have one handle, which stands here for the last of them."""
        self._calls[work] = (last,)

    def follow_future(self, future: object, works: Sequence[object]) -> None:
        """Has a future of nccl_sim's stand for the calls of those handles of gloo's."""
        self._calls[future] = tuple(issued for work in works for issued in self._claim(work))

    def note_end(self, works: Sequence[object], has_waited: bool) -> None:
        """The program has learnt, from a handle of nccl_sim's, that their calls are over."""
        for issued in (issued for work in works for issued in self._claim(work)):
            self._note_wait(issued, None) if has_waited else self._note_poll(issued)

    def in_flight(self) -> tuple[int, ...]:
        """The positions of the newest asynchronous calls that the program has yet to wait for."""
        return tuple(self._unwaited)[-_MOST_IN_FLIGHT:]

    def end_step(self) -> tuple[Call, ...]:
        """Returns the distinct asynchronous calls that nothing waited for."""
        self.let_go()
        unwaited = {id(call): call for call in self._unwaited.values()}
        for pending in (self._unwaited, self._cancellable, self._left_to_torch):
            pending.clear()
        self.saw_error = False
        return tuple(unwaited.values())

    def let_go(self) -> None:
        """Drops the newest handles, which keep their groups' connections open."""
        self._newest.clear()

    def wait_at(self, frame: FrameType) -> tuple[Issued, float | None] | None:
        """What a thread's innermost frame waits for, and for how long. A wait records nothing."""
        names = frame.f_locals if any(frame.f_code is code for code in self._wait_codes) else {}
        if not (calls := names.get("calls")):
            return None
        if len(calls) == 1:
            return calls[0], _seconds(names["args"], names["kwargs"])
        # The first error among the calls ends the wait for all, so the shortest timeout counts.
        # After that error the thread is about to wake, which on a busy machine can take a while.
        if any(each.future and self._has_failed(each.future) for each in calls):
            return None
        pending = [each for each in calls if not (each.future and self._is_done(each.future))]
        of_groups = groups.timeouts()
        limits = [each.call.timeout for each in pending]
        limits += [of_groups.get(each.call.group.name) for each in pending if each.call.group]
        return (pending[0], min(filter(None, limits), default=None)) if pending else None

    def _note_wait(self, issued: Issued, limit: float | None) -> None:
        """The program is about to wait for the call, for that many seconds at most."""
        if issued.call.rules.is_ordered:
            self.journal.append(Entry.WAITED, issued.position)
        # Already now, since gloo copies some results within the wait.
        self.on_complete(issued.position, issued.call)

    def _note_poll(self, issued: Issued) -> None:
        """The program has found the call to be over, without waiting."""
        self.on_complete(issued.position, issued.call)

    def _note_callback(self, issued: Issued, following: object) -> None:
        """The program has given the call's future a callback, and may have got a new future."""

    def _leave_to_torch(self, issued: Issued, future: object) -> None:
        """The call's future goes to C++, whose wait is not seen."""
        self._left_to_torch.add(issued.position)

        def complete() -> None:
            self._left_to_torch.discard(issued.position)
            self.on_complete(issued.position, issued.call)

        weakref.finalize(future, complete).atexit = False
        training.after_backward(complete)

    def _dropped(self, position: int) -> None:
        if self.is_active and self._cancellable.pop(position, None):
            self.journal.append(Entry.DROPPED, position)

    def _claim(self, handle: object) -> tuple[Issued, ...]:
        """The calls that a handle or a future stands for, but those whose callback is running."""
        newest = self._newest.get(thread := threading.get_ident())
        if newest is not None and newest[0] is handle:
            calls = self._newest.pop(thread, newest)[1]
        else:
            calls = self._calls.get(handle, ())
        for issued in calls:
            if not issued.call.blocking:
                self._unwaited.pop(issued.position, None)
                self._cancellable.pop(issued.position, None)
        # What a callback knows of its own call, the rest of the program does not.
        if running := self.callbacks.running:
            inside = {each.position for each in running}
            return tuple(each for each in calls if each.position not in inside)
        return calls if self.is_active else ()

    def _ended_with(self, future: object) -> list[Issued]:
        """The calls that are over once a future is done.

        NCCL's is done as soon as the call is queued, and only its `wait` orders the stream: see
        `collective` in torch's ProcessGroupNCCL.cpp, and getFuture in nccl2/WorkNCCL.cpp.
        """
        return [each for each in self._claim(future) if not each.call.rules.is_ordered]

    def _note_error(self, calls: Sequence[Issued]) -> None:
        for issued in calls:
            # The error of a derived future may be a callback's, or another call's.
            if issued.future is None or self._has_failed(issued.future):
                self.saw_error = True
                self.journal.append(Entry.FAILED, issued.position)

    def _wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(handle: object, *args: Any, **kwargs: Any) -> Any:
            calls = self._claim(handle)
            for issued in () if self.callbacks.is_backends else calls:
                self._note_wait(issued, _seconds(args, kwargs) if args or kwargs else None)
            try:
                result = original(handle, *args, **kwargs)
            except Exception:
                self._note_error(calls or self._calls.get(handle, ()))
                raise
            for issued in calls:
                self.after_wait(issued.call)
                if issued.call.peer is None and issued.call.point_to_point:
                    self._note_sender(handle, issued)
            return result

        return wait

    def _wait_on_stream(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(work: object) -> Any:
            for issued in self._calls.get(work, ()):
                if issued.call.rules.on_stream:
                    self._note_wait(issued, None)
            return original(work)

        return wait

    def _note_sender(self, work: object, issued: Issued) -> None:
        source, group = groups.source_of(work), issued.call.group
        if group and source is not None and 0 <= source < len(group.members):
            value = issued.position << SOURCE_BITS | group.members[source]
            self.journal.append(Entry.RECEIVED, value)

    def _poll(
        self, ended: Callable[[object], Sequence[Issued]], original: Callable[..., Any]
    ) -> Callable[..., Any]:
        self._is_done = original  # The future's is wrapped last.

        def poll(handle: object) -> Any:
            for issued in ended(handle) if (is_done := original(handle)) else ():
                self._note_poll(issued)
            return is_done

        return poll

    def _value(self, original: Callable[..., Any]) -> Callable[..., Any]:
        self._value_of = original

        def value(future: object) -> Any:
            for issued in self._ended_with(future):
                self._note_poll(issued)
            try:
                return original(future)
            except Exception:
                self._note_error(self._calls.get(future, ()) if self._is_done(future) else ())
                raise

        return value

    def _has_failed(self, future: object) -> bool:
        try:
            if self._is_done(future):
                self._value_of(future)
        except Exception:
            return True
        return False

    def _get_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_future(work: object) -> Any:
            future = original(work)
            if calls := self._claim(work):
                self._calls[future] = calls
                if groups.rpc_is_running() or training.is_in_comm_hook():
                    self._leave_to_torch(calls[0], future)
            return future

        return get_future

    def _derived(self, future: object) -> tuple[Issued, ...]:
        """The calls of a future that cannot end before that one does."""
        calls = self._calls.get(future, ())
        return tuple(
            each._replace(future=future) if each.future is None else each for each in calls
        )

    def _attach(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def attach(future: object, callback: Callable[[Any], Any]) -> Any:
            if not (calls := self._calls.get(future)):
                return original(future, callback)
            # Without their futures, or one would keep itself alive through its callback.
            plain = [each._replace(future=None) for each in calls]
            wrapped = self.wrap_callback(plain, callback)
            following = original(future, functools.partial(self._run_callback, plain, wrapped))
            if following is not None:
                self._calls[following] = self._derived(future)
            for issued in calls:
                self._note_callback(issued, following)
            return following

        return attach

    def _run_callback(self, calls: Sequence[Issued], callback: Any, done: object) -> Any:
        for issued in calls:
            if issued.position in self._left_to_torch:
                self.on_complete(issued.position, issued.call)
        before = self.callbacks.running
        self.callbacks.running = (*before, *calls)
        try:
            return callback(done)
        finally:
            self.callbacks.running = before

    def _collect_all(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def collect_all(futures: Any) -> Any:
            collected = original(futures := list(futures))
            calls = (issued for future in futures for issued in self._derived(future))
            self._calls[collected] = tuple(calls)
            return collected

        return collect_all


def _seconds(args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
    """The limit among the arguments of a wait."""
    limit = next(iter((*args, *kwargs.values())), None)
    return (limit.total_seconds() if isinstance(limit, datetime.timedelta) else limit) or None
