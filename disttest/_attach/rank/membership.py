"""A process's part in one job after another: from its default group's making to its end."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from pathlib import Path
from types import FrameType

import torch.distributed as dist

from disttest import _backends
from disttest._attach import mailbox
from disttest._attach.rank import pools, ray_workers
from disttest._attach.rank.endings import Endings
from disttest._config.environment import AGENT_STORE_VARIABLE
from disttest._observer.handles import Handles
from disttest._observer.observer import Observer
from disttest._platform import frames, thread_states
from disttest._platform.ownership import Owner, owner_of
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._protocol.imports import HolderSpec
from disttest._protocol.places import Place
from disttest._rank.monitor import Monitor
from disttest._torch import hooks
from disttest._trace import journal

_JOB_KEY = "disttest/job"
_RESTARTS = ("RESTART_COUNT", "MAX_RESTARTS")
_OUTSIDE_LIBRARIES = (Owner.USER, Owner.HARNESS)


class Membership:
    """The observer of a process, and its connection for the job that it is in, if any."""

    def __init__(self) -> None:
        self._journal = journal.Journal(journal.create_memory())
        self.endings = Endings(self.send, self._journal, self.leave)
        self._observer: Observer | None = None
        self._monitor: Monitor | None = None
        self._channels: tuple[Channel, ...] = ()
        self._in_job = contextlib.ExitStack()
        os.register_at_fork(after_in_child=self._drop_connection)

    @property
    def has_threads_in_play(self) -> bool:
        """Whether a thread other than the main one waits for peers, or might yet issue a call."""
        try:
            return bool(self._channels and self._monitor and self._monitor.threads_in_play())
        except Exception:  # A test's mock is in the way.
            return True

    def send(self, event: object) -> None:
        for channel in self._channels[:1]:
            channel.send(event)

    def join(
        self,
        box: mailbox.Mailbox,
        settings: mailbox.Settings,
        store: dist.Store,
        rank: int,
        size: int,
        is_test: bool,
    ) -> None:
        """Tells the controller before the members connect, so that none can get ahead of that."""
        self._in_job.close()  # A fork has its parent's.
        stack = None if is_test else self.endings.watch(box.folder)
        restarts = [int(os.environ.get(f"TORCHELASTIC_{name}", 0)) for name in _RESTARTS]
        # Whichever member comes first names the job. Its store may outlive a restart.
        name = store.compare_set(_JOB_KEY, "", os.urandom(16).hex()).decode()
        site = frames.site_of(sys._getframe())
        job, may_restart = f"{name}-{restarts[0]}", restarts[0] < restarts[1]
        self._connect(box, mailbox.Join(job, rank, size, tuple(sys.argv), site, stack, may_restart))
        self._order = _order(box.folder, rank, size, settings.seed)
        observer = self._observe(settings)
        self._in_job.enter_context(observer.during_test(True))
        observer.tell_blind_spots(lambda spot: self.send(mailbox.Unseen(spot)))
        if ray_workers.is_worker():
            observer.on_training(lambda: self.send(mailbox.Unreported(ray_workers.UNREPORTED)))
        self._monitor = Monitor(observer, self._answer, self._obey)
        self._monitor.start(self._channels[1], True)

    def leave(self, lives_on: bool = False, exiting: mailbox.Exiting | None = None) -> None:
        if self._channels and self._observer is not None:
            self._in_job.close()
            result = events.Finished(left_group=lives_on)
            self.send(self._observer.added_to(result, reports_blind_spots=True))
            self._observer.handles.is_active = False
            channels, self._channels = self._channels, ()
            if exiting is None:
                channels[0].hang_up()
            else:
                channels[0].send(exiting)
                os.dup(channels[0].fileno())  # Only the exit closes this one.
                channels[0].close()

    def at_exit(self) -> None:
        """A thread that asks for the GIL inside torch while Python shuts down aborts the process.

        The monitor does so to answer a probe, and gloo's to free a tensor that our hooks have seen.
        """
        channels = self._channels
        self.leave(exiting=self.endings.at_exit() if channels else None)
        for probe in channels[1:]:
            probe.shut_down()
        thread_states.wait_for_late_threads()

    def _connect(self, box: mailbox.Mailbox, join: mailbox.Join) -> None:
        channel = box.connect()
        probe, far = Channel.pair()
        self._journal.start_over(memory := journal.create_memory())
        channel.send(join, (far, memory))
        os.close(far)
        self._channels = (channel, probe)

    def _observe(self, settings: mailbox.Settings) -> Observer:
        """Hooks cannot be taken out again, so a process has one observer for all its jobs."""
        if self._observer is not None:
            self._observer.start_over(self._order)
            return self._observer
        hooks.try_all()
        observer = Observer(self._order, Handles(self._journal), self.send, self.send)
        if _backends.uses(settings.backend or "", _backends.NCCL_SIM):
            from disttest._nccl_sim.simulation import Simulation

            (simulation := Simulation(observer.handles)).install()
            observer.append(simulation.intercept)
        observer.install(settings.sanitizes)
        self._observer = observer
        return observer

    def _answer(self, reply: object) -> None:
        # If the answer shows a deadlock, the rank is killed with whatever its buffers hold.
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()  # type: ignore[union-attr]
        if pools.is_idle and isinstance(reply, events.ProbeReply):
            main = events.ThreadView(events.Activity.WAITS_FOR_TASK)
            others = (events.ThreadView(),) * self.has_threads_in_play
            reply = dataclasses.replace(
                reply, main=main, others=others, task_error=self.endings.task_error
            )
        self.send(reply)

    def _obey(self, command: object) -> None:
        assert self._observer is not None
        if isinstance(command, mailbox.Report):
            self._report_if_idle(self._observer)
        # torchrun's store is for the ranks alone, while a parent of theirs may use any other.
        elif isinstance(command, mailbox.Peers) and os.environ.get(AGENT_STORE_VARIABLE) == "True":
            port = int(os.environ.get("MASTER_PORT", 0))
            start = commands.Start(command.pids, "", None, None, port, True, False)
            order = dataclasses.replace(self._order, holder=HolderSpec(variables=os.environ))
            self._observer.stores.note_gang(start, order)

    def _report_if_idle(self, observer: Observer) -> None:
        """As between two tests."""
        if ray_workers.is_worker() and not any(
            map(_runs_users_code, sys._current_frames().values())
        ):
            self._in_job.close()
            self._in_job.enter_context(observer.during_test(True))
            self.send(mailbox.Unreported(None))

    def _drop_connection(self) -> None:
        channels, self._channels = self._channels, ()
        for channel in channels:
            channel.close()


def _runs_users_code(innermost: FrameType) -> bool:
    owners = (owner_of(frame.f_code.co_filename) for frame in frames.outward(innermost))
    return next((each for each in owners if each in _OUTSIDE_LIBRARIES), None) is Owner.USER


def _order(folder: Path, rank: int, size: int, seed: int) -> commands.Fork:
    """What the rank would have been told, had a zygote forked it."""
    files, place = commands.RankFiles(folder), Place.of(rank, (size,))
    return commands.Fork(rank, size, files, folder, HolderSpec(), seed, False, (), None, {}, place)
