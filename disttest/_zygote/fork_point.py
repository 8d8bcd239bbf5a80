"""Forks from inside pytest's start-up, so that every rank inherits the part that is done."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Generator

import pytest

from disttest._platform import processes
from disttest._rank.session import become_rank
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
        if startup := self._split(early_config):
            self._leave = become_rank(startup, early_config)
        return (yield)
