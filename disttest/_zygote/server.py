"""The zygote's loop."""

from __future__ import annotations

import gc
import os
import tempfile
import traceback

from disttest._config.bazel import LAUNCHER_ONLY_VARIABLES
from disttest._platform import infrastructure, processes, signalling
from disttest._platform.imports.log import ImportLog
from disttest._platform.scratch import Scratch
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._protocol.imports import Hold, TorchImport
from disttest._rank.startup import RankStartup
from disttest._zygote import imports
from disttest._zygote.holder import ChildStarted
from disttest._zygote.holders import Holders
from disttest._zygote.subreaper import Subreaper, restore_signals


def serve(channel: Channel, scratch: Scratch) -> RankStartup:
    """Returns only in a rank. The zygote itself exits when the controller closes the channel."""
    zygote = os.getpid()
    try:
        _Server(channel, scratch).run()
    except ChildStarted as born:
        restore_signals()
        assert isinstance(born.message, commands.Fork)
        return RankStartup(born.message, Channel(born.fds[0]), Channel(born.fds[1]), born.fds[2])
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
        self._master = self._channel = channel
        self._ranks: set[int] = set()
        self._subreaper = Subreaper()
        imports.import_for_ranks()
        self._holders = Holders(ImportLog(scratch.root), self._leave)
        infrastructure.allow_many_files()
        for name in LAUNCHER_ONLY_VARIABLES:
            os.environ.pop(name, None)
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch.make_temporary_folder())
        gc.freeze()

    def run(self) -> None:
        while not self._master.at_end:
            for pid, code in self._subreaper.wait([self._channel, *self._holders.channels]):
                if pid in self._ranks:
                    self._ranks.remove(pid)
                    self._channel.send(events.Exited(pid, code))
            self._holders.advance()
            self._read()

    def _read(self) -> None:
        channel = self._channel
        for command in channel.drain():
            if not channel.at_end:
                self._obey(command)
        if channel.at_end and channel is not self._master:
            channel.close()
            self._channel = self._master
            self._ranks.clear()  # The sweep that follows ends them.

    def _obey(self, command: object) -> None:
        match command:
            case commands.Fork():
                fds = self._channel.take_fds(3)
                pid = self._holders.fork(command, fds, command.holder, self._channel)
                for fd in fds:
                    os.close(fd)
                self._ranks.add(pid)
                self._channel.send(events.Forked(pid))
            case TorchImport():
                self._holders.add_torch_parts(command)
            case Hold(spec, is_complete):
                self._holders.hold(spec, is_complete)
            case commands.Lend():
                self._channel = Channel(*self._master.take_fds(1))
            case commands.Signal(pid, number) if pid in self._ranks:
                signalling.send(pid, number)
            case commands.Sweep():
                self._holders.end_other_descendants()
                self._ranks.clear()
                self._channel.send(events.Swept())

    def _leave(self) -> None:
        self._subreaper.leave()
        # Descriptors that came early for the next ranks are not this process's to hold.
        for fd in self._channel.take_fds(1 << 16):
            os.close(fd)
        self._channel.close()
        self._master.close()
