"""The zygote's loop."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import tempfile
import traceback

from disttest._config.bazel import LAUNCHER_ONLY_VARIABLES
from disttest._platform import infrastructure, processes
from disttest._platform.scratch import Scratch
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._rank.birth import Birth
from disttest._zygote import imports

# Bazel and terminals signal the whole group. The zygote stays, to clean up after the others.
_OUTLIVED_SIGNALS = (*processes.STOP_SIGNALS, signal.SIGQUIT)


def serve(channel: Channel, scratch: Scratch) -> Birth:
    """Returns only in a rank. The zygote itself exits when the controller closes the channel."""
    zygote = os.getpid()
    try:
        birth = _Server(channel, scratch).run()
        if birth is not None:
            return birth
    except BaseException as error:
        if os.getpid() != zygote:
            raise
        reason = f"the zygote failed:\n{traceback.format_exc()}"
        if isinstance(error, OSError):
            reason = str(infrastructure.InfrastructureFailure.of(error, "fork a rank"))
        channel.send(events.Refused(reason))
    processes.end_descendants()
    scratch.remove()
    os._exit(0)


class _Server:
    """The zygote's state: its channel, and the ranks that it has forked."""

    def __init__(self, channel: Channel, scratch: Scratch) -> None:
        self._channel = channel
        self._ranks: set[int] = set()
        processes.adopt_orphans()
        infrastructure.allow_many_files()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        for number in (*_OUTLIVED_SIGNALS, signal.SIGCHLD):
            signal.signal(number, lambda *_: None)
        for name in LAUNCHER_ONLY_VARIABLES:
            os.environ.pop(name, None)
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch.make_temporary_folder())
        gc.freeze()

    def run(self) -> Birth | None:
        waiter = select.poll()
        waiter.register(self._channel, select.POLLIN)
        waiter.register(self._wake_read, select.POLLIN)
        while not self._channel.at_end:
            waiter.poll()
            with contextlib.suppress(BlockingIOError):
                os.read(self._wake_read, 4096)
            for pid, code in processes.reap():
                if pid in self._ranks:
                    self._ranks.remove(pid)
                    self._channel.send(events.Exited(pid, code))
            for command in self._channel.drain():
                if not self._channel.at_end and (birth := self._obey(command)):
                    return birth
        return None

    def _obey(self, command: object) -> Birth | None:
        match command:
            case commands.Fork():
                return self._fork(command)
            case commands.Import(modules, variables):
                imports.import_if_possible(modules, variables)
            case commands.Signal(pid, number) if pid in self._ranks:
                os.kill(pid, number)
            case commands.Sweep():
                processes.end_descendants()
                self._ranks.clear()
                self._channel.send(events.Swept())
        return None

    def _fork(self, order: commands.Fork) -> Birth | None:
        fds = self._channel.take_fds(3)
        zygote = os.getpid()
        processes.flush_output()
        pid = os.fork()
        if pid:
            for fd in fds:
                os.close(fd)
            self._ranks.add(pid)
            self._channel.send(events.Forked(pid))
            return None
        processes.die_with(zygote)
        signal.set_wakeup_fd(-1)
        for number in (*_OUTLIVED_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Descriptors that came early for the next ranks are not this one's to hold.
        for fd in (self._wake_read, self._wake_write, *self._channel.take_fds(1 << 16)):
            os.close(fd)
        self._channel.close()
        return Birth(order, Channel(fds[0]), Channel(fds[1]), fds[2])
