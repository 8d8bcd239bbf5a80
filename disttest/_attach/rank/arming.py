"""Makes a process attach to the controller if it joins a group. Until then it changes nothing."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from collections.abc import Callable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from disttest._attach import mailbox
from disttest._attach.rank import children, pools, ray_workers
from disttest._config import process_context
from disttest._platform.when_imported import when_imported
from disttest._torch import groups, hooks
from disttest._torch.new_groups import NewGroups

if TYPE_CHECKING:
    import pytest

    from disttest._attach.rank.membership import Membership


class _Process:
    """The hooks of one process, which its forks inherit."""

    def __init__(self) -> None:
        self.test_pid: int | None = None
        """The process that runs single_process tests, whose end and stacks its gang sees to."""
        self.membership: Membership | None = None
        self._groups = NewGroups()
        self._groups.before_default, self._groups.after_default = self._join, self._note_connected
        if problem := self._groups.install():
            dist.init_process_group = functools.partial(_unseen, problem, dist.init_process_group)
        atexit.register(self._at_exit)  # Now, so that the program's own handlers run before it.
        ray_workers.install()
        when_imported(hooks.ELASTIC_WORKERS, self._watch_elastic_workers)
        children.install()
        children.on_error.append(self._note_error)
        children.on_end.append(self.leave)
        pools.install()

    def leave(self, lives_on: bool = False) -> None:
        if self.membership is not None:
            self.membership.leave(lives_on)

    def _at_exit(self) -> None:
        if self.membership is not None:
            self.membership.at_exit()

    def _join(self, store: dist.Store, rank: int, size: int) -> None:
        self.leave(lives_on=True)
        self._groups.replacement = None
        is_test = os.getpid() == self.test_pid
        # The ranks of a disttest that runs below this one are its own to watch.
        if not (box := mailbox.find()) or process_context.current.rank is not None:
            return
        try:
            settings = box.read_settings()
            is_alone = size == 1 or isinstance(groups.innermost_store(store), dist.HashStore)
            if not settings.observes or (is_test and is_alone):
                return
            from disttest._attach.rank.membership import Membership

            self.membership = self.membership or Membership()
            self.membership.join(box, settings, store, rank, size, is_test)
            self._groups.replacement = settings.backend
        except Exception as error:
            box.add_problem(f"{sys.executable}: {error!r}")

    def _note_connected(self) -> None:
        if self.membership is not None:
            self.membership.send(mailbox.Connected())

    def _watch_elastic_workers(self) -> None:
        """A worker of elastic_launch whose function has returned waits for all the others."""

        def run(function: Callable[..., Any], *args: Any) -> Any:
            result = function(*args)
            if self.membership is not None and not self.membership.has_threads_in_play:
                self.leave(lives_on=True)
            return result

        hooks.RECORD_ERRORS.wrap(
            lambda record: lambda *args, **more: functools.partial(run, record(*args, **more))
        )

    def _note_error(self, error: BaseException) -> None:
        if self.membership is not None:
            self.membership.endings.left_target(error)


@functools.cache
def arm() -> _Process:
    return _Process()


def arm_for_tests(folder: Path, config: pytest.Config) -> None:
    """For the process that runs single_process tests."""
    import pytest

    os.environ.update(mailbox.Mailbox(folder).variables(os.environ))
    process = arm()
    process.test_pid = os.getpid()

    class LeaveAfterTest:
        @pytest.hookimpl(wrapper=True, tryfirst=True)
        def pytest_runtest_teardown(self) -> Generator[None]:
            try:
                return (yield)
            finally:
                if not dist.is_initialized():
                    process.leave(lives_on=True)

    config.pluginmanager.register(LeaveAfterTest())


def _unseen(problem: str, join: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if box := mailbox.find():
        box.add_problem(problem)
    join(*args, **kwargs)
