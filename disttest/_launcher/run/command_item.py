"""The pytest session whose one test is a command."""

from __future__ import annotations

import gc
import os
import shlex
from pathlib import Path
from typing import Any

import pytest

from disttest import _backends, _plugin, errors
from disttest._attach.jobs import Jobs
from disttest._config.options import BadArgument, Options
from disttest._controller import warning_filters
from disttest._controller.attempts import Result
from disttest._controller.reporting import Reporter
from disttest._diagnosis.verdict import Outcome, Verdict
from disttest._evidence.finding import Finding, not_checked
from disttest._evidence.records import Interrupted, RankRecord, Rules, TimedOut
from disttest._launcher.run import terminal
from disttest._launcher.run.command_process import CommandProcess
from disttest._launcher.run.command_start import CommandStarter, StartedCommand
from disttest._platform import processes
from disttest._platform.infrastructure import InfrastructureFailure
from disttest._trace.matching import Matching


def run_pytest(args: list[str], starter: CommandStarter) -> int:
    """Returns the command's exit code if that is not 0, and else pytest's."""
    session = CommandSession(starter)
    for name in ("PYTEST_ADDOPTS", "PYTEST_PLUGINS"):
        os.environ.pop(name, None)
    pytest_code = pytest.main(["-p", _plugin.__name__, *args], plugins=[terminal, session])
    return session.exit_code or int(pytest_code)


class CommandItem(pytest.Item):
    """The test that stands for the command in pytest's reports."""

    def runtest(self) -> None:
        raise NotImplementedError("the session runs the command, and makes its reports")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class CommandSession:
    """The plugin that lists the command, runs it and reports on it."""

    def __init__(self, starter: CommandStarter) -> None:
        self.exit_code: int | None = None
        self._starter = starter
        self._watched: list[str] = []
        self._reporter: Reporter | None = None

    def pytest_collection(self, session: pytest.Session) -> bool:
        self._options = options = Options.read(session.config.option)
        if len(options.backends) > 1:
            raise pytest.UsageError("a command runs once: give --backend one name")
        assert options.program is not None
        self._words = options.program.arguments
        name = Path(self._words[0]).name
        item = CommandItem.from_parent(session, name=name, nodeid=f"command::{name}")
        session.items, session.testscollected = [item], 1
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reporter = Reporter(item.config, self._options)
        try:
            started = self._starter.start(self._options)
            result = Result(self._run(item, started, reporter))
        except BadArgument as error:
            raise pytest.UsageError(error) from None
        except InfrastructureFailure as failure:
            reporter.stop(failure)
        for report in reporter.reports(item, result, started.time):
            item.ihook.pytest_runtest_logreport(report=report)
        reporter.write_page()
        self._reporter = reporter
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._watched:
            terminalreporter.write_line(f"disttest: watched {', '.join(self._watched)}")
        if self._reporter is not None:
            self._reporter.name_page(terminalreporter)

    def _run(self, item: pytest.Item, started: StartedCommand, reporter: Reporter) -> Verdict:
        gc.freeze()  # Only now, so that no collection holds up the command's start.
        gc.enable()
        options = self._options
        rules = Rules(
            "the command",
            options.case_timeout,
            "--case-timeout",
            sanitize=options.sanitize,
            allowed=frozenset(options.allow),
            is_error=warning_filters.is_error,
            single_process=True,
        )
        jobs = Jobs(
            started.listener,
            lambda *where: reporter.notify_stuck(shlex.join(self._words), *where),
        )
        item.config.add_cleanup(jobs.close)
        jobs.begin(rules)
        process = CommandProcess(started.pid, jobs, self._starter.caller)
        process.wait(options.case_timeout)
        self.exit_code = process.exit_code
        jobs.results.unchecked += _unchecked(process, options)
        verdict = jobs.conclude(_verdict_on(process, rules), is_command=True)
        self._watched = [
            f"{count} job{'s' * (count > 1)} of {size} rank{'s' * (size > 1)}"
            for size, count in jobs.results.sizes.items()
        ]
        return verdict


def _verdict_on(process: CommandProcess, rules: Rules) -> Verdict:
    records, error = [RankRecord(0)], None
    if isinstance(halt := process.halt, TimedOut):
        kind, summary = "OperationTimeout", f"passed its timeout of {halt.seconds:g} s"
        error = errors.OperationTimeout(rules.activity, halt.seconds)
    elif isinstance(halt, Interrupted):
        kind, summary = "Interrupted", f"was ended, since {halt.reason}"
    elif process.exit_code:
        how = processes.describe_exit(process.exit_code)
        kind, summary = "ProcessFailure", how if process.exit_code > 0 else f"was {how}"
    else:
        return Verdict(Outcome.PASSED, records, Matching(1, []), rules)
    return Verdict.of(Finding(kind, (), None, f"the command {summary}", error=error), rules)


def _unchecked(process: CommandProcess, options: Options) -> list[Finding]:
    found = []
    if _backends.DRY_RUN.name in options.backends:
        reason = "it needs ranks that disttest starts, so these ran on their own backend"
        remedy = "Write: disttest run --backend dry_run SCRIPT"
        found.append(not_checked("a dry run", (), None, reason, remedy))
    if process.ranks_left:
        reason = f"the command left {process.ranks_left} of them idle, and disttest ended those"
        remedy = "Have the command wait for all its ranks; in a shell script, end with `wait`"
        found.append(not_checked("the end of the ranks", (), None, reason, remedy))
    return found
