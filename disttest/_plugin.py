"""The pytest plugin. Every project that has the package installed loads it, so it stays light."""

from __future__ import annotations

import os

import pytest

from disttest._platform import pytest_private

pytest_private.stop_rewriting("disttest")

from disttest._config import process_context
from disttest._config.options import MARKER_ARGUMENTS, OPTIONS, PLUGIN_PREFIX, Options


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("disttest", "tests on the ranks of a torch.distributed group")
    for option in OPTIONS:
        group.addoption(PLUGIN_PREFIX + option.name, **option.argparse_keywords)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    given = vars(early_config.known_args_namespace)
    is_rank = early_config.pluginmanager.has_plugin(process_context.RANK_PLUGIN)
    if given.get("disttest_join_job") and not (is_rank or given.get("help")):
        from disttest._hosts import roles

        roles.take_part(early_config)


def pytest_configure(config: pytest.Config) -> None:
    try:
        options = Options.read(config.option)
    except ValueError as error:
        raise pytest.UsageError(error) from None
    if options.watch:  # The command acts on its own --watch, and never passes it on.
        raise pytest.UsageError(
            "--disttest-watch cannot work once pytest has imported your code. Run `disttest "
            "--watch` with the same paths, and keep the option out of pytest's configuration"
        )
    process_context.current.seed = options.seed
    if options.accept:
        os.environ["EXPECTTEST_ACCEPT"] = "1"
    for line in (
        f"distributed({', '.join(MARKER_ARGUMENTS)}): "
        "disttest runs this test on every rank of a process group",
        "single_process: disttest runs this test once, with no process group",
    ):
        config.addinivalue_line("markers", line)
    if not config.pluginmanager.has_plugin(process_context.RANK_PLUGIN):
        from disttest._controller.scheduler import Scheduler
        from disttest._dry_run import summary as dry_run_summary
        from disttest._report.summary import Summary

        config.pluginmanager.register(Scheduler(config, options), "disttest-scheduler")
        config.pluginmanager.register(Summary(options.program is None), "disttest-summary")
        lines = dry_run_summary.ResultLines(may_judge_nothing="NotChecked" in options.allow)
        config.pluginmanager.register(lines, dry_run_summary.PLUGIN)


@pytest.fixture
def world() -> process_context.World:
    """This rank's rank, size, backend, device and phase, and a tmp_path that all ranks share."""
    if process_context.current.world is None:
        pytest.fail(
            "`world` exists only in a test that runs on ranks. Name the fixture in the test's "
            "arguments or mark the test `distributed`, and do not mark it `single_process`",
            pytrace=False,
        )
    return process_context.current.world()
