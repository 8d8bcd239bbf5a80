"""Forks from inside pytest's start-up, so that every rank inherits the part that is done."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Generator

import pytest

from disttest._config import process_context
from disttest._platform import ownership, processes, pytest_private
from disttest._rank.startup import RankStartup


class ForkPoint:
    """The plugin that forks once the plugins are loaded, but before any conftest or capture."""

    def __init__(
        self,
        split: Callable[[pytest.Config], RankStartup | None],
        on_end: Callable[[int], None] | None = None,
    ) -> None:
        """`split` returns a RankStartup in each rank, and None in a process that is the controller.

        `on_end` is given pytest's exit code in a controller that is itself a fork.
        """
        self._split = split
        self._leave = on_end

    def run_pytest(self, args: list[str]) -> int:
        """Does not return in a rank."""
        process = os.getpid()
        code = int(pytest.ExitCode.INTERNAL_ERROR)
        try:
            code = int(pytest.main(args, plugins=[self]))
        except BaseException as error:
            if os.getpid() == process:
                raise
            traceback.print_exception(error)
        if os.getpid() != process:
            if self._leave is not None:
                self._leave(code)
            processes.flush_output()
            os._exit(code)
        return code

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        _note_test_paths(early_config)
        if not (startup := self._split(early_config)):
            return (yield)
        from disttest._rank.session import RankSession, become_rank

        self._leave = become_rank(startup, early_config)
        try:
            return (yield)
        except Exception as error:  # pytest has no hook for a conftest that cannot be imported.
            rank = early_config.pluginmanager.get_plugin(process_context.RANK_PLUGIN)
            if isinstance(rank, RankSession):
                rank.failed_to_start(pytest_private.conftest_error(error))
            raise


def _note_test_paths(early_config: pytest.Config) -> None:
    """So that a project which tox has installed is the user's already when a conftest is run."""
    given = getattr(early_config.known_args_namespace, "file_or_dir", None) or ["."]
    for argument in given:
        path = early_config.invocation_params.dir / argument.partition("::")[0]
        if path.exists():
            ownership.note_test_file(
                os.path.abspath(path / "conftest.py" if path.is_dir() else path)
            )
