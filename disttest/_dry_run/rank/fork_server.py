"""The process that forks the ranks of a dry run, one at a time. There is one for each core."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import signal
import sys
import threading
from typing import NoReturn

import pytest

from disttest._config import process_context
from disttest._dry_run.messages import ForkServerReady, ForkServerSettings
from disttest._dry_run.rank import shapes
from disttest._dry_run.rank.fake_peers import FakePeers
from disttest._dry_run.rank.warm_up import warm_up
from disttest._platform import ownership, processes
from disttest._platform.imports import variables
from disttest._protocol import commands, events
from disttest._protocol.channel import Channel
from disttest._rank.collection import LazyCollection
from disttest._rank.options import RankOptions
from disttest._rank.process import RankEnvironment
from disttest._rank.session import RankSession
from disttest._rank.startup import RankStartup

# A short test then ends before the first collection of garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class ForkServer:
    """The plugin that forks ranks: after pytest's start-up if they can share that, else before."""

    def __init__(
        self, startup: RankStartup, settings: ForkServerSettings, config: pytest.Config
    ) -> None:
        self._startup = startup
        self._settings = settings
        self._rank: RankSession | None = None
        self._process = RankEnvironment(order := startup.order)
        if not settings.shares_start_up:
            self._rank = RankSession(self._serve(), config, None, FakePeers)
            return
        self._start_up = _StartUp()
        self._collection = LazyCollection(order.absl_flags, order.files.folder / "absl")
        for plugin in (self, RankOptions(config, order), self._collection):
            config.pluginmanager.register(plugin)
        # A conftest or a plugin tells a rank from the controller by this name.
        config.pluginmanager.register(_Placeholder(), process_context.RANK_PLUGIN)

    def leave(self, code: int) -> NoReturn:
        if self._rank is not None:
            self._rank.leave(code)
        self._process.leave(code or 1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not self._start_up.was_the_same_for_all():
            self._process.leave(0)
        startup = self._serve()
        session.config.pluginmanager.unregister(name=process_context.RANK_PLUGIN)
        self._rank = RankSession(startup, session.config, self._collection, FakePeers)
        return self._rank.pytest_runtestloop(session)

    def _serve(self) -> RankStartup:
        """Returns only in a rank."""
        channel, server = self._startup.channel, os.getpid()
        # A terminal signals the whole group, and the controller says what follows.
        signal.pthread_sigmask(signal.SIG_BLOCK, processes.STOP_SIGNALS)
        processes.adopt_orphans()
        if self._settings.warms_up:
            warm_up()
        if self._settings.shapes is not None:
            shapes.inherit(self._settings.shapes)
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        processes.flush_output()
        channel.send(ForkServerReady())
        pid = 0
        while isinstance(order := channel.receive(), commands.Fork):
            if pid:  # Only now, so that its id stays its own while the controller may signal it.
                os.waitpid(pid, 0)
                processes.end_descendants()
            fds = channel.take_fds(2)
            if (pid := os.fork()) == 0:
                processes.die_with(server)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)
                channel.close()
                self._startup.probe.close()
                own, probe = map(Channel, fds)
                return dataclasses.replace(self._startup, order=order, channel=own, probe=probe)
            for fd in fds:
                os.close(fd)
            channel.send(events.Forked(pid))
            channel.send(events.Exited(pid, _await_exit(pid)))
        processes.end_descendants()
        return self._process.leave(0)


class _Placeholder:
    """A plugin with no hooks."""


class _StartUp:
    """The watch over pytest's start-up, for anything that might go another way in another rank."""

    def __init__(self) -> None:
        self._modules = set(sys.modules)
        self._has_read_own_variable = False
        self._watch = contextlib.ExitStack()
        self._watch.enter_context(variables.reads_reported(self._read))

    def _read(self, name: str) -> None:
        self._has_read_own_variable |= name in variables.OF_ONE_RANK

    def was_the_same_for_all(self) -> bool:
        self._watch.close()
        new = (module for name, module in list(sys.modules.items()) if name not in self._modules)
        paths = (vars(module).get("__file__") for module in new if hasattr(module, "__dict__"))
        has_users_code = any(path and ownership.is_user(path) for path in paths)
        return not (has_users_code or self._has_read_own_variable or threading.active_count() > 1)


def _await_exit(pid: int) -> int:
    """The code is negative for a signal. The process is left to be reaped."""
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ended is not None
    return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
