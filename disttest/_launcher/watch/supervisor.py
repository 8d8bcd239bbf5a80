"""The process in the foreground. It runs none of the user's code, so none can end it."""

from __future__ import annotations

import contextlib
import enum
import gc
import importlib.util
import itertools
import os
import signal
import subprocess
import sys
import time

from disttest._config.bazel import BazelEnvironment
from disttest._config.exit_codes import INTERRUPTED
from disttest._config.options import PLUGIN_PREFIX, BadArgument
from disttest._hosts import membership
from disttest._launcher.arguments import Arguments
from disttest._launcher.watch import messages, server_start
from disttest._launcher.watch.changes import Changes
from disttest._platform import descriptors, process_table, processes
from disttest._platform.imports import lookup
from disttest._platform.scratch import Scratch
from disttest._protocol.channel import Channel
from disttest._protocol.imports import ImportPlan

# How long a run that has been told to stop may take to tear its fixtures down.
_GRACE_SECONDS = 4.0
_TICK = 0.1


class Phase(enum.Enum):
    """What the supervisor is waiting for."""

    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    IDLE = enum.auto()


def check(arguments: Arguments, bazel: BazelEnvironment) -> None:
    if f"{PLUGIN_PREFIX}join-job" in arguments.for_pytest:
        raise BadArgument("--watch works on one host only: leave out either it or --join-job")
    if membership.stray_torchrun():
        raise BadArgument("--watch starts its own ranks: run it without torchrun")
    if bazel.target is not None and bazel.workspace_dir is None:
        raise BadArgument(f"--watch never ends: use `bazel run {bazel.target} -- --watch`")
    if importlib.util.find_spec("watchfiles") is None:
        remedy = (
            "add it to the packages that disttest gets from Bazel"
            if bazel.runfiles_dir
            else "pip install watchfiles"
        )
        raise BadArgument(f"--watch needs the package watchfiles: {remedy}")


class Supervisor:
    """The loop that turns changes of files into runs."""

    def __init__(self, arguments: Arguments, bazel: BazelEnvironment) -> None:
        self._arguments = arguments
        self._wake_read, self._wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._changes = Changes(self._wake_write, arguments.for_pytest, bazel.workspace_dir)
        self._stage = Phase.IDLE
        self._server: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._scratch: Scratch | None = None
        self._run: Channel | None = None
        self._result: messages.RunResult | None = None
        self._deadline = 0.0
        self._must_run = self._must_restart = True
        self._stop_signal: int | None = None
        self._failed: set[str] = set()
        self._plan = ImportPlan()
        self._others = process_table.children_of([os.getpid()])
        """A shell may have left this process a child that is not the run's, as for `> >(tee)`."""

    def run(self) -> int:
        gc.enable()
        processes.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        for number in processes.STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda number, _: setattr(self, "_stop_signal", number))
        try:
            while self._stop_signal is None or self._stage in (Phase.RUNNING, Phase.STOPPING):
                self._advance()
                self._wait()
        finally:
            self._end_server()
            self._changes.close()
        return INTERRUPTED

    def _advance(self) -> None:
        if self._stage is Phase.RUNNING and (self._must_run or self._stop_signal):
            self._stage, self._deadline = Phase.STOPPING, time.monotonic() + _GRACE_SECONDS
            self._send(messages.SendSignal(self._stop_signal or messages.START_OVER_SIGNAL))
        elif self._stage is Phase.STOPPING and time.monotonic() > self._deadline:
            self._send(messages.SendSignal(signal.SIGKILL))
        elif self._stage is Phase.IDLE and self._must_run:
            # An event may be late, but a run must never begin with stale imports.
            self._note(*self._changes.take(is_running=False, everywhere=True))
            if self._must_restart or self._server is None:
                self._start_server()
            else:
                self._start_run()
        elif self._stage is Phase.STARTING and self._must_restart:
            self._start_server()

    def _wait(self) -> None:
        channels = (self._run, self._server and self._server[1])
        fds = [self._wake_read, *(each.fileno() for each in channels if each and not each.at_end)]
        is_idle = self._stage is Phase.IDLE and not self._must_run
        descriptors.readable(fds, None if is_idle else _TICK)
        with contextlib.suppress(BlockingIOError):
            os.read(self._wake_read, 4096)
        self._read_run()
        self._read_server()
        is_running = self._stage in (Phase.RUNNING, Phase.STOPPING)
        self._note(*self._changes.take(is_running))

    def _note(self, changed: list[str], held: list[str]) -> None:
        for path in self._changes.take_outputs():
            self._say(f"the tests seem to write {path}; only a change between runs will count")
        if held and not self._must_restart:
            self._say(f"{_listed(held)} changed, and bears on what is kept imported: restarting")
        elif changed and not self._must_run:
            again = "running again" if self._stage is Phase.IDLE else "starting over"
            self._say(f"{_listed(changed)} changed: {again}")
        self._must_run |= bool(changed or held)
        self._must_restart |= bool(held or (changed and self._stage is Phase.STARTING))

    def _read_run(self) -> None:
        for message in self._run.drain() if self._run else ():
            if isinstance(message, messages.RunResult):
                self._result = message
            elif isinstance(message, messages.CaseOutcome):
                (self._failed.add if message.has_failed else self._failed.discard)(message.nodeid)

    def _read_server(self) -> None:
        if self._server is None:
            return
        channel = self._server[1]
        for message in channel.drain():
            match message:
                case messages.Started():
                    self._stage = Phase.IDLE
                    self._changes.server_started(message)
                case messages.Ended(code):
                    self._conclude(code)
        if channel.at_end:
            was_starting = self._stage is Phase.STARTING
            self._changes.server_lost()
            self._end_server()
            if self._stop_signal is None:
                self._must_run &= not was_starting
                what = "the tests could not be started" if was_starting else "its server was killed"
                self._say(f"{what}. Waiting for changes; Ctrl-C ends")

    def _start_server(self) -> None:
        self._end_server()
        self._scratch = Scratch.create()
        self._changes.server_starting(self._scratch.root)
        self._server = server_start.start(self._arguments, self._scratch)
        self._stage, self._must_restart, self._plan = Phase.STARTING, False, ImportPlan()

    def _start_run(self) -> None:
        plan, removed = self._plan, self._changes.take_removed_imports()
        for name in sorted(removed.intersection(itertools.chain(plan.listed, *plan.late.values()))):
            if lookup.package_of(name) != "torch" and self._plan is plan:
                self._say(f"a file no longer imports {name}: running with new imports")
                self._plan = ImportPlan(unsuited=plan.unsuited)
        self._run, far = Channel.pair()
        self._changes.run_starting()
        self._send(messages.Run(frozenset(self._failed), self._plan), far)
        os.close(far)
        self._stage, self._must_run, self._result = Phase.RUNNING, False, None

    def _conclude(self, exit_code: int) -> None:
        self._read_run()
        self._close_run()
        self._note(*self._changes.run_ended())
        self._stage, result = Phase.IDLE, self._result
        if self._stop_signal is not None:
            return
        if result is not None:
            self._update_imports(result)
        elif not self._must_run:
            self._say(
                f"the run's pytest session {processes.describe_exit(exit_code)} without a result. "
                "A test file or a conftest.py may crash, or call os._exit, when it is imported"
            )
        if not self._must_run:
            verdict = "passed" if result and result.exit_code == 0 else "did not pass"
            self._say(f"the run {verdict}. Waiting for changes; Ctrl-C ends")

    def _update_imports(self, result: messages.RunResult) -> None:
        if result.outdated and not self._must_run:
            self._say(f"{result.outdated}: running again with new imports")
            self._must_run = True
        self._plan = result.plan
        self._send(result.plan)

    def _send(self, message: object, *fds: int) -> None:
        assert self._server is not None
        self._server[1].send(message, fds)

    def _close_run(self) -> None:
        if self._run is not None:
            self._run.close()
            self._run = None

    def _end_server(self) -> None:
        self._close_run()
        if self._server is not None:
            process, channel = self._server
            process.kill()
            process.wait()
            channel.close()
        processes.end_descendants(self._others)
        if self._scratch is not None:
            messages.run_scratch(self._scratch).remove()
            self._scratch.remove()
        self._server, self._scratch, self._stage = None, None, Phase.IDLE

    def _say(self, text: str) -> None:
        gap = "\n" if self._stage is Phase.RUNNING else ""
        try:
            os.write(1, f"{gap}disttest: {text}\n".encode(sys.stdout.encoding, "backslashreplace"))
        except OSError:  # Nothing reads the output any more.
            self._stop_signal = signal.SIGTERM


def _listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
