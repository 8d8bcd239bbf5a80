"""Writes each call to the journal, and follows its handle until something waits for it."""

from __future__ import annotations

import datetime
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from disttest._observer.futures import Futures
from disttest._observer.interceptors import Invocation, Proceed
from disttest._platform import torch_private, torch_training
from disttest._trace.calls import Call, Family
from disttest._trace.journal import SOURCE_BITS, Entry, Journal

__tracebackhide__ = True

_ISSUED = int(Entry.ISSUED)


class Issued(NamedTuple):
    """A call, and its place in the journal."""

    position: int
    call: Call


class Recorder:
    """The last interceptor, with the wrappers of the handles' methods."""

    def __init__(self, journal: Journal) -> None:
        self.saw_error = False
        self.has_aborted = False
        self.is_active = True
        self.on_complete: Callable[[int, Call], None] = lambda position, call: None
        """Told when the program learns that the call at that position is over."""
        self.after_wait: Callable[[Call], None] = lambda call: None
        self.follows_handles = False
        self._futures = Futures()
        self._journal = journal
        # The handle that Python is about to be given is this very object, if it is kept alive.
        self._newest: dict[int, tuple[object, Issued]] = {}
        self._handles = weakref.WeakKeyDictionary[object, Issued]()
        self._collected = weakref.WeakKeyDictionary[object, list[Any]]()
        """The futures that one from `collect_all` stands for."""
        self._unwaited: dict[int, Call] = {}
        self._cancellable: dict[int, object] = {}
        self._wait_codes: list[CodeType] = []

    def install(self) -> bool:
        """Returns whether waits can be followed."""
        waits = [torch_private.wrap_method(each, "wait", self._wait) for each in ("Work", "Future")]
        self._wait_codes = list(filter(None, waits))
        for name in ("synchronize", "block_current_stream"):
            torch_private.wrap_method("Work", name, self._wait_on_stream)
        others = [
            torch_private.wrap_method("Work", "get_future", self._get_future),
            torch_private.wrap_method("Work", "is_completed", self._is_completed),
            self._futures.install(),
            torch_private.wrap_method("Future", "then", self._then),
            torch_training.wrap_collect_all(self._collect_all),
        ]
        self.follows_handles = all([*waits, *others])
        return self.follows_handles

    def intercept(self, proceed: Proceed, invocation: Invocation) -> Any:
        known = invocation.known
        invocation.position = position = self._journal.append(_ISSUED, known.number)
        try:
            result = proceed(invocation)
        except Exception as error:
            self.saw_error = True
            # This one waits inside the call, so its peers may well have seen it.
            if known.call.family != Family.MONITORED_BARRIER or "monitoredBarrier" not in str(
                error
            ):
                self._journal.append(Entry.REFUSED, position)
            raise
        if known.tracks_work and result is not None and (work := invocation.work_of(result)):
            self._follow(work, Issued(position, known.call), known.must_be_waited)
        return result

    def end_step(self) -> tuple[Call, ...]:
        """Returns the distinct asynchronous calls that nothing waited for."""
        self.let_go()
        unwaited = {id(call): call for call in self._unwaited.values()}
        self._unwaited.clear()
        self._cancellable.clear()
        self.saw_error = self.has_aborted = False
        return tuple(unwaited.values())

    def let_go(self) -> None:
        """A handle keeps its group's connections open."""
        self._newest.clear()

    def wait_at(self, frame: FrameType) -> tuple[Issued, float | None] | None:
        """What a thread's innermost frame waits for, and for how long. A wait records nothing."""
        if not any(frame.f_code is code for code in self._wait_codes):
            return None
        names = frame.f_locals
        if (issued := names.get("issued")) is None:
            return self._wait_for_all(names.get("handle"))
        limit = next(iter((*names["args"], *names["kwargs"].values())), None)
        if isinstance(limit, datetime.timedelta):
            limit = limit.total_seconds()
        return issued, limit or None

    def follow_batch(self, work: object, last: Issued) -> None:
        """The calls of a batch have one handle, which stands here for the last of them."""
        self._handles[work] = last

    def _wait_for_all(self, collected: object) -> tuple[Issued, float | None] | None:
        """The first error among the calls ends that wait, so the shortest timeout counts."""
        if collected is None or not (pending := list(self._pending_in(collected))):
            return None
        of_groups = torch_private.group_timeouts() or {}
        limits = [each.call.timeout for each in pending]
        limits += [of_groups.get(each.call.group.name) for each in pending if each.call.group]
        return pending[0], min(filter(None, limits), default=None)

    def _pending_in(self, collected: object) -> Iterator[Issued]:
        for future in self._collected.get(collected, ()):
            if not future.done():
                yield from filter(None, [self._handles.get(future), *self._pending_in(future)])

    def _follow(self, work: object, issued: Issued, must_be_waited: bool) -> None:
        self._newest[threading.get_ident()] = (work, issued)
        call = issued.call
        if call.blocking or not self.follows_handles:
            return
        self._handles[work] = issued
        if must_be_waited:
            self._unwaited[issued.position] = call
        if call.point_to_point and call.group and call.group.backend == "gloo":
            self._cancellable[issued.position] = weakref.ref(work, lambda _: self._dropped(issued))

    def _dropped(self, issued: Issued) -> None:
        if self.is_active and self._cancellable.pop(issued.position, None):
            self._journal.append(Entry.DROPPED, issued.position)

    def _claim(self, handle: object) -> Issued | None:
        newest = self._newest.get(threading.get_ident())
        if newest is not None and newest[0] is handle:
            self._newest.pop(threading.get_ident(), None)
            issued: Issued | None = newest[1]
        else:
            issued = self._handles.get(handle)
        if issued is not None and not issued.call.blocking:
            self._unwaited.pop(issued.position, None)
            self._cancellable.pop(issued.position, None)
        return issued

    def _wait(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(handle: object, *args: Any, **kwargs: Any) -> Any:
            issued = self._claim(handle) if self.is_active else None
            if issued and issued.call.has_nccl_rules:
                self._journal.append(Entry.WAITED, issued.position)
            if issued:  # Already now, since gloo copies some results within the wait.
                self.on_complete(*issued)
            try:
                result = original(handle, *args, **kwargs)
            except Exception:
                self.saw_error = True
                raise
            if issued:
                self.after_wait(issued.call)
            if issued and issued.call.peer is None and issued.call.point_to_point:
                self._note_sender(handle, issued)
            return result

        return wait

    def _wait_on_stream(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wait(work: object) -> Any:
            if (issued := self._handles.get(work)) and issued.call.on_stream:
                self._journal.append(Entry.WAITED, issued.position)
                self.on_complete(*issued)
            return original(work)

        return wait

    def _note_sender(self, work: object, issued: Issued) -> None:
        source, group = torch_private.source_of(work), issued.call.group
        if group and source is not None and 0 <= source < len(group.members):
            self._journal.append(
                Entry.RECEIVED, issued.position << SOURCE_BITS | group.members[source]
            )

    def _get_future(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def get_future(work: object) -> Any:
            future = original(work)
            if issued := self._claim(work):
                self._handles[future] = issued
                self._futures.follow(future, functools.partial(self.on_complete, *issued))
            return future

        return get_future

    def _then(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def then(future: object, callback: Callable[[Any], Any]) -> Any:
            following = original(future, callback)
            if issued := self._handles.get(future):  # It cannot end before the call does.
                self._handles[following] = issued
            if parts := self._collected.get(future):
                self._collected[following] = parts
            return following

        return then

    def _collect_all(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def collect_all(futures: Any) -> Any:
            futures = list(futures)
            self._collected[collected := original(futures)] = futures
            return collected

        return collect_all

    def _is_completed(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def is_completed(work: object) -> Any:
            if (completed := original(work)) and (issued := self._claim(work)):
                self.on_complete(*issued)
            return completed

        return is_completed
