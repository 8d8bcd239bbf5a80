"""The server: a process that has imported torch and started pytest, and forks each run."""

from __future__ import annotations

import atexit
import glob
import importlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import pytest

from disttest._config.bazel import BazelEnvironment
from disttest._config.exit_codes import refuse
from disttest._gang import held_store
from disttest._gang.zygotes import Zygotes
from disttest._launcher import split
from disttest._launcher.watch import messages
from disttest._launcher.watch.files import PYTEST_FILES
from disttest._launcher.watch.run import WatchedRun
from disttest._launcher.watch.sources import FileRecorder
from disttest._platform import ownership, processes
from disttest._platform.imports import lookup
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._platform.scratch import Scratch
from disttest._protocol.channel import Channel
from disttest._protocol.imports import HolderSpec, ImportPlan, TorchImport
from disttest._rank.startup import RankStartup
from disttest._zygote.client import Zygote
from disttest._zygote.fork_point import ForkPoint
from disttest._zygote.holder import ChildStarted
from disttest._zygote.holders import Holders
from disttest._zygote.subreaper import Subreaper, restore_signals

# Or each controller would import them.
_NEEDED_BY_EVERY_RUN = ("disttest._controller.scheduler", "disttest._controller.runner")


class Server:
    """The state of the server. A controller inherits it."""

    def __init__(
        self,
        channel: Channel,
        scratch: Scratch,
        recorder: FileRecorder,
        zygotes: dict[int | None, Zygote],
    ) -> None:
        self._channel = channel
        self._scratch = scratch
        self._run_scratch = messages.run_scratch(scratch)
        self._recorder = recorder
        self._zygotes = zygotes
        """They outlive each run, with their holders, and are lent to its controller."""
        self._controller: int | None = None
        self._run: WatchedRun | None = None

    def run_pytest(self, args: Sequence[str]) -> None:
        """Returns only if pytest does not start."""
        for name in _NEEDED_BY_EVERY_RUN:
            importlib.import_module(name)
        ForkPoint(self._serve, on_end=self._end_run).run_pytest(list(args))

    def _serve(self, config: pytest.Config) -> RankStartup | None:
        """Returns None in each controller, and a RankStartup in each rank."""
        self._recorder.put_first()
        zygotes = split.start_zygotes(config, self._run_scratch, self._zygotes)
        if isinstance(zygotes, RankStartup):
            self._recorder.begin_run()
            return zygotes
        self._zygotes = zygotes
        self._subreaper = Subreaper()
        self._holders = Holders(None, self._leave)
        held_store.reserved_port()  # So that it is the same in every run.
        server = os.getpid()
        try:
            self._channel.send(
                messages.Started(_files_read(config), _test_paths(config), config.rootpath)
            )
            self._loop()
        except ChildStarted as born:
            assert isinstance(born.message, messages.Run)
            self._become_controller(config, born.message, *map(Channel, born.fds))
            return None
        except InfrastructureFailure as failure:
            refuse(failure)
        finally:
            if os.getpid() == server:
                Zygote.close_all(zygotes.values())
                processes.end_descendants()
                self._run_scratch.remove()
                self._scratch.remove()
        os._exit(0)

    def _loop(self) -> None:
        while not self._channel.at_end:
            for pid, code in self._subreaper.wait([self._channel, *self._holders.channels]):
                if pid == self._controller:
                    self._controller = None
                    self._clean_up()
                    self._channel.send(messages.Ended(code))
            self._holders.advance()
            for order in self._channel.drain():
                if not self._channel.at_end:
                    self._obey(order)

    def _clean_up(self) -> None:
        self._holders.end_other_descendants([each.pid for each in self._zygotes.values()])
        for zygote in self._zygotes.values():
            zygote.sweep()
        self._run_scratch.remove()

    def _obey(self, order: object) -> None:
        match order:
            case messages.Run():
                (self._run_scratch.root / "tmp").mkdir(parents=True, exist_ok=True)
                self._run_scratch.make_temporary_folder()
                spec = self._hold(order.plan)
                fds = [
                    *self._channel.take_fds(1),
                    *(each.lend() for each in self._zygotes.values()),
                ]
                self._controller = self._holders.fork(order, fds, spec, self._channel)
                for fd in fds:
                    os.close(fd)
            case messages.SendSignal(number) if self._controller is not None:
                os.kill(self._controller, number)
            case ImportPlan():
                self._hold(order)

    def _hold(self, plan: ImportPlan) -> HolderSpec:
        """Gets the controller's own holder ready."""
        parts = tuple(name for name, each in plan.listed.items() if each.package == "torch")
        self._holders.add_torch_parts(TorchImport(parts, dict(os.environ)))
        self._holders.hold(spec := plan.add_to(HolderSpec(), with_late=False))
        return spec

    def _leave(self) -> None:
        self._subreaper.leave()
        self._channel.close()
        for zygote in self._zygotes.values():
            zygote.leave()

    def _become_controller(
        self, config: pytest.Config, order: messages.Run, channel: Channel, *lent: Channel
    ) -> None:
        restore_signals()
        importlib.invalidate_caches()
        INHERITED.seconds.clear()  # An earlier run has paid for them.
        self._recorder.begin_run()
        started = {
            seed: Zygote(zygote.pid, own, wait=lambda: None)
            for (seed, zygote), own in zip(self._zygotes.items(), lent, strict=True)
        }
        zygotes = Zygotes(config, self._run_scratch, started, order.plan, self._recorder)
        relay = split.become_controller(config, zygotes, BazelEnvironment.read(), time.monotonic())
        self._run = WatchedRun(config, order, channel, relay)
        self._run_process = os.getpid()
        config.pluginmanager.register(self._run)

    def _end_run(self, code: int) -> None:
        if self._run is not None and os.getpid() == self._run_process:
            atexit._run_exitfuncs()
            processes.flush_output()
            self._run.report(code)


def _files_read(config: pytest.Config) -> tuple[str, ...]:
    """Also the settings that pytest has looked for, and the folders into which pip installs."""
    modules = [file for each in list(sys.modules.values()) if (file := lookup.file_of(each))]
    own = [file for file in modules if ownership.owner_of(file) is not ownership.Owner.PYTHON]
    folders = {config.rootpath, config.invocation_params.dir}
    for path in _test_paths(config):
        folders.update(
            each for each in (path, *path.parents) if each.is_relative_to(config.rootpath)
        )
    settings = [folder / name for folder in folders if folder.is_dir() for name in PYTEST_FILES]
    installed = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return (*own, *map(str, filter(None, [config.inipath, *settings])), *installed)


def _test_paths(config: pytest.Config) -> tuple[Path, ...]:
    here = config.invocation_params.dir
    given = (each.partition("::")[0] for each in config.known_args_namespace.file_or_dir)
    paths = [here / each for each in given if (here / each).exists()]
    if not paths and here == config.rootpath:
        patterns = config.getini("testpaths")
        paths = [here / each for pattern in patterns for each in glob.glob(pattern, recursive=True)]
    return tuple(Path(os.path.abspath(each)) for each in paths or [here])
