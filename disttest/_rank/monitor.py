"""A thread that tells the controller what the rank's other threads are doing."""

from __future__ import annotations

import _thread
import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from resource import RUSAGE_SELF, RUSAGE_THREAD, getrusage
from types import FrameType

from disttest._observer import interceptors
from disttest._observer.observer import Observer
from disttest._platform import frames, processes, thread_states
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._protocol.events import Activity, ThreadView
from disttest._rank import exceptions, threads
from disttest._torch import groups, source_files

_RPC = ThreadView(name="RPC agent")


class Monitor:
    """The rank's end of the probe channel."""

    def __init__(
        self, observer: Observer, send: Callable[[object], None], obey: Callable[[object], None]
    ) -> None:
        """`obey` takes each command that is no probe."""
        self.in_step = False
        self._observer = observer
        self._journal = observer.journal
        self._send = send
        self._obey = obey
        self._main = threading.main_thread().ident or 0
        self._drains_gpu = False

    def start(self, probe: Channel, in_step: bool = False) -> None:
        self.in_step = in_step
        # Not a threading.Thread, which a test that lists or joins its threads would find.
        _thread.start_new_thread(self._answer, (probe,))

    @contextlib.contextmanager
    def draining_gpu(self) -> Iterator[None]:
        self._drains_gpu = True
        try:
            yield
        finally:
            self._drains_gpu = False

    def other_stacks(self) -> dict[int, FrameType]:
        """The innermost frame of each thread but the main one and the monitors."""
        return {
            each: frame
            for each, frame in sys._current_frames().items()
            if each != self._main and list(frames.outward(frame))[-1].f_code is not _MONITOR_CODE
        }

    def has_other_threads(self) -> bool:
        return bool(groups.rpc_is_running() or self.other_stacks())

    def threads_in_play(self) -> tuple[ThreadView, ...]:
        """The other threads that wait for peers, or might yet issue a call."""
        return self._survey()[0]

    def _answer(self, probe: Channel) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        processes.name_this_thread(thread_states.MONITOR_NAME)
        while (command := probe.receive()) is not None:
            if not isinstance(command, commands.Probe):
                self._obey(command)
                continue
            try:
                reply = self._look()
            except Exception:  # A test's mock is in the way. This answer rules out a deadlock.
                reply = events.ProbeReply(self._journal.length, others=(ThreadView(),))
            self._send(dataclasses.replace(reply, number=command.number))
        probe.close()

    def _look(self) -> events.ProbeReply:
        length = self._journal.length
        frame = sys._current_frames()[self._main]
        stalled_for = self._observer.device_waits.main_stalled_for() if self.in_step else 0.0
        main = dataclasses.replace(self._view(frame), stalled_for=stalled_for)
        if self._drains_gpu:
            main = dataclasses.replace(main, activity=Activity.DRAINS_GPU)
        parked = threads.thread_wait(frame)
        if parked and parked.timeout is not None and parked.timeout < events.SHORT_TIMEOUT:
            parked = None
        others: tuple[ThreadView, ...] = ()
        has_helpers = False
        # While the main thread can go on, the others do not matter, and they take time to judge.
        if main.activity is not Activity.RUNNING or parked or stalled_for or not self.in_step:
            others, survey = self._survey()
            has_helpers = self._observer.stores.hides_helpers()
            if parked and survey.ends_only_with_peers(parked.awaited):
                main = dataclasses.replace(main, activity=Activity.WAITS_FOR_THREAD)
            if survey.any_parked and main.activity is Activity.WAITS_FOR_CALL:
                # The callback of a transfer that is still going on may wake one.
                main = dataclasses.replace(main, uncertain=True)
        return events.ProbeReply(
            length,
            main,
            others,
            group_timeouts=groups.timeouts(),
            has_aborted=bool(self._observer.aborted),
            has_helpers=has_helpers,
            alarm=signal.getitimer(signal.ITIMER_REAL)[0] or None,
            cpu_seconds=sum(getrusage(RUSAGE_SELF)[:2]) - sum(getrusage(RUSAGE_THREAD)[:2]),
            wants_cpu=thread_states.main_thread_runs(),
        )

    def _survey(self) -> tuple[tuple[ThreadView, ...], threads.Threads]:
        stacks = self.other_stacks()
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        views = {
            each: self._view(frame, names.get(each, "unnamed")) for each, frame in stacks.items()
        }
        waiting = [each for each, view in views.items() if view.activity is not Activity.RUNNING]
        survey = threads.Threads(stacks, waiting)
        in_play = [views[each] for each in sorted([*waiting, *survey.may_yet_call()])]
        return (*in_play, *([_RPC] if groups.rpc_is_running() else [])), survey

    def _view(self, frame: FrameType, name: str = "") -> ThreadView:
        observer, path = self._observer, frame.f_code.co_filename
        places = list(frames.places_of(frame))
        view = ThreadView(
            name=name,
            site=frames.user_site(places),
            chain=frames.chain(places),
            in_communication=exceptions.is_communication(path),
        )
        replace = dataclasses.replace
        if wait := observer.handles.wait_at(frame):
            (position, call, _), limit = wait
            view = replace(view, call=call, position=position, timeout=limit)
            return replace(view, activity=Activity.WAITS_FOR_CALL)
        if (inside := interceptors.inside_backend(frame)) and inside.position is not None:
            view = replace(view, call=inside.known.call, position=inside.position, uncertain=True)
            return replace(view, activity=Activity.WAITS_FOR_CALL)
        if last := observer.batches.ending_at(frame):
            view = replace(view, call=last.call, position=last.position, uncertain=True)
            return replace(view, activity=Activity.WAITS_FOR_CALL)
        if observer.device_waits.is_at(frame):
            return replace(view, activity=Activity.WAITS_FOR_GPU)
        if keys := observer.stores.wait_at(frame):
            view = replace(
                view, call=keys.call, position=keys.serial, uncertain=keys.open_to_others
            )
            return replace(view, activity=Activity.WAITS_FOR_KEYS)
        if creation := observer.groups.rendezvous_at(frame):
            return replace(view, activity=Activity.CREATES_GROUP, call=creation)
        if source_files.may_wait_natively(path):
            return replace(view, activity=Activity.WAITS_IN_TORCH)
        return view


_MONITOR_CODE = Monitor._answer.__code__
