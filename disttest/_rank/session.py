"""A rank's pytest session, which does one step at a time on the controller's command."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import NoReturn, Protocol

import pytest
import torch
import torch.distributed as dist

from disttest import _backends
from disttest._config import environment, process_context
from disttest._nccl_sim.simulation import Simulation
from disttest._observer.handles import Handles
from disttest._observer.observer import Observer
from disttest._platform import processes, pytest_private, rank_coverage
from disttest._protocol import commands, events
from disttest._protocol.events import Health
from disttest._rank import other_plugins
from disttest._rank.cancellation import Cancellation
from disttest._rank.collection import LazyCollection
from disttest._rank.debugger import Debugger
from disttest._rank.ending import Ending
from disttest._rank.injection import Injector
from disttest._rank.leftovers import Leftovers
from disttest._rank.link import Link
from disttest._rank.monitor import Monitor
from disttest._rank.new_modules import NewModules
from disttest._rank.options import RankOptions
from disttest._rank.outcomes import Outcomes
from disttest._rank.process import RankEnvironment
from disttest._rank.seeds import Seeds
from disttest._rank.startup import RankStartup
from disttest._rank.torch_cases import TorchCaseWorker
from disttest._rank.world import RankWorld
from disttest._torch import groups, hooks
from disttest._torch.new_groups import NewGroups
from disttest._trace.journal import Journal


class StandInPeers(Protocol):
    """What takes the place of a rank's peers, in a dry run."""

    def observer(self) -> Observer: ...

    def start(self, start: commands.Start, observer: Observer) -> dist.ProcessGroup | None:
        """Returns the default group, if the harness is to make one."""

    def watch(self, world: process_context.World) -> process_context.World: ...

    def refuse_fault(self, fault: events.Fault) -> NoReturn: ...

    def end(self) -> None: ...


def become_rank(startup: RankStartup, config: pytest.Config) -> Callable[[int], NoReturn]:
    """Returns the function to call with pytest's exit code."""
    if startup.order.role is not None:
        return startup.order.role(startup, config)
    return RankSession(startup, config).leave


class RankSession:
    """The plugin that replaces pytest's loop over tests with one over the controller's commands."""

    def __init__(
        self,
        startup: RankStartup,
        config: pytest.Config,
        collection: LazyCollection | None = None,
        make_peers: Callable[[commands.Fork, Callable[[object], None]], StandInPeers] | None = None,
    ) -> None:
        """`collection` is given if pytest had started already when this rank was forked."""
        self._order = order = startup.order
        rank = order.rank or 0
        self._process = RankEnvironment(order)
        self._link = link = Link(startup.channel, self._process)
        self._coverage = rank_coverage.start(order.coverage) if order.coverage else None
        self._peers = make_peers(order, link.send) if make_peers else None
        if self._peers is None:
            handles = Handles(Journal(startup.journal_fd))
            self.observer = Observer(order, handles, link.send, link.send)
        else:
            os.close(startup.journal_fd)
            self.observer = self._peers.observer()
        debugger = Debugger(link, order.rank)
        self._injector = Injector(rank, link.send, self._save_coverage)
        self._seeds = Seeds(order.seed, rank, link.send)
        self._seeds.apply(order.seed_per_rank)
        self._files_that_drew: set[Path] = set()
        cancellation = Cancellation(link.send)
        self._monitor = Monitor(self.observer, self._send_after_draws, cancellation.obey)
        self._outcomes = Outcomes(config, link, self.observer.journal, debugger, self._seeds.report)
        self._ending = Ending(self._outcomes.raised_at_the_end)
        self._leftovers = Leftovers(self._monitor.other_stacks)
        self._collection = collection or LazyCollection(
            order.absl_flags, order.files.folder / "absl"
        )
        self._torch_cases = TorchCaseWorker(self._collection, self._outcomes, order)
        self._group: dist.ProcessGroup | None = None
        self._last_item: pytest.Item | None = None
        self._new_modules = NewModules(order)
        self._quit: commands.Quit | None = None
        self._has_started = self._has_failed_to_start = False
        self._gpu_has_failed = False
        self._simulation: Simulation | None = None
        self._monitor.start(startup.probe)
        process_context.current.rank = order.rank
        process_context.current.seed = order.seed
        process_context.current.on_retry = self._outcomes.note_retry
        config.pluginmanager.register(self, process_context.RANK_PLUGIN)
        plugins: tuple[object, ...] = (debugger, self._outcomes)
        if collection is None:
            plugins = (RankOptions(config, order), *plugins, self._collection)
        for plugin in (*plugins, self._leftovers, self._new_modules):
            config.pluginmanager.register(plugin)

    def leave(self, code: int) -> NoReturn:
        """pytest has ended, and now the rest of the process does."""
        self._process.end_if_child()
        code = 0 if self._has_failed_to_start else code  # That has been reported.
        try:
            self._shut_down()
        except BaseException as error:
            self._outcomes.raised_at_the_end(error)
        finally:
            self._save_coverage()
            self._process.leave(code if self._quit else code or 1)

    def failed_to_start(self, error: BaseException) -> None:
        """Answers Start with the error of a conftest or plugin, in place of pytest's exit code."""
        self._link.expect(commands.Start)
        self._outcomes.raised(error, "call")
        self._finish(events.Finished(), is_testing=False)
        if isinstance(command := self._link.receive(), commands.Quit):
            self._quit, self._has_failed_to_start = command, True

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:  # pytest does not count it as an internal error.
            if not self._has_started:
                self.failed_to_start(error)
            raise

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        # Not pytest.xfail() and its like, with which tests that never ran would be excused.
        if not self._has_started and isinstance(excinfo.value, Exception):
            self.failed_to_start(excinfo.value)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._has_started = True
        self._process.record_last_stack()  # pytest has pointed faulthandler at stderr.
        for adapter in other_plugins.adapters(session.config, self._order, self._outcomes):
            session.config.pluginmanager.register(adapter)
        while not isinstance(command := self._link.receive(), commands.Quit):
            if isinstance(command, commands.Proceed):
                self._outcomes.may_proceed = True
            else:
                self._do_step(command, session)
        self._quit, self._monitor.in_step = command, True
        self._ending.watch_threads()
        # Tests have been judged. Only a hook that runs from now on should set the exit code.
        session.testsfailed, session.testscollected = 0, 1
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Shuts out plugins that rerun a test: one rank doing so would be out of step."""
        pytest_private.run_phases(item, nextitem)
        return True

    def _shut_down(self) -> None:
        """Threads and exit handlers come first, since they may still use the group."""
        if self._quit is not None:
            self._ending.join_threads()
            self._link.send(events.Finished(other_threads=bool(self._monitor.threads_in_play())))
        self._ending.run_exit_handlers()
        if self._simulation is not None:
            self._simulation.raise_unseen_error()
        if self._peers is not None:
            self._peers.end()
        if self._quit is not None and self._quit.destroys_group and dist.is_initialized():
            self._group = None
            dist.destroy_process_group()

    def _do_step(self, command: object, session: pytest.Session) -> None:
        self._outcomes.begin()
        self._monitor.in_step = True
        result = events.Finished()
        is_testing = not isinstance(command, commands.Start | commands.Collect)
        try:
            result = self._obey(command, session) or result
            result = self._drain_gpu(command, result)
            if self._simulation is not None:
                self._simulation.raise_unseen_error()
        except BaseException as error:
            self._outcomes.raised(error, "call")
        if self._torch_cases.is_spent:  # It exits at once, as the process that torch spawns would.
            self._ending.join_threads()
            self._finish(result, is_testing)
            self._ending.run_exit_handlers()
            self._process.leave(0)
        self._finish(result, is_testing)

    def _obey(self, command: object, session: pytest.Session) -> events.Finished | None:
        match command:
            case commands.Start():
                self._start(command, session.config)
            case commands.Collect():
                return self._collect(command, session)
            case commands.RunTest():
                self._collection.complete(session)
                self._run_test(command)
                return self._look_for_leftovers()
            case commands.RunTorchCase():
                with self.observer.during_test(command.check_collectives):
                    return events.Finished(exit_code=self._torch_cases.run(command))
            case commands.TearDown() if self._last_item is not None:
                pytest_private.tear_down(self._last_item, None)
            case commands.TearDown():
                pass
            case _:
                raise RuntimeError(f"the rank cannot do {command}")
        return None

    def _start(self, start: commands.Start, config: pytest.Config) -> None:
        hooks.try_all()
        self._leftovers.install()
        if start.prepare is not None:
            start.prepare(config)
        if self._order.rank is None:
            return
        if self._peers is not None:  # It stands for them all, to whatever counts the ranks.
            start = dataclasses.replace(start, pids=(os.getpid(),) * self._order.size)
        self._world = RankWorld(self._order, start)
        if self._peers is not None:
            self._group = self._peers.start(start, self.observer)
            return
        if start.held_port is not None:
            groups.join_held_store(start.held_port)
        self.observer.stores.note_gang(start, self._order)
        if is_simulated := _backends.uses(start.backend, _backends.NCCL_SIM):
            self._simulation = simulation = Simulation(self.observer.handles)
            simulation.install()
            self.observer.append(simulation.intercept)
            config.pluginmanager.register(simulation)
        if start.observes or is_simulated:
            self.observer.install(start.observes and start.sanitizes)
        else:
            self.observer.stay_out()
        if start.replaces_backend:
            NewGroups(start.backend).install()
            hooks.MAKE_GROUP.require()
        self._group = self._world.make_group()

    def _collect(self, command: commands.Collect, session: pytest.Session) -> events.Finished:
        self._seeds.apply(self._order.seed_per_rank)
        with environment.variables_set(command.variables):
            collected = self._collection.collect(session, command.path, command.only)
        if self._seeds.report():
            self._files_that_drew.add(command.path)
        for report, error in self._collection.problems:
            if report.skipped and isinstance(report.longrepr, tuple):
                self._outcomes.skipped(report.longrepr[2])
            elif error is not None:
                self._outcomes.raised(error.__cause__ or error, "collect", report)
        self._leftovers.accept_all()
        return events.Finished(collected=collected)

    def _run_test(self, command: commands.RunTest) -> None:
        self._last_item = item = self._collection.items[command.test]
        vars(item).setdefault("location", command.location)
        successor = self._collection.items[command.successor] if command.successor else None
        if command.xfail is not None:
            item.add_marker(pytest.mark.xfail(**command.xfail))
        context = process_context.current
        self._outcomes.begin(item)
        self._leftovers.begin_test()
        if self._order.rank is not None:
            self._world.prepare(item)
            context.world = functools.cache(lambda: self._world.for_test(command))
            context.inject = self._injector.plan
            context.gang_retries = process_context.retry_policies(item)
        self._seeds.apply(command.seed_per_rank is not False, item.path in self._files_that_drew)
        # TestCase.setUp seeds all ranks alike, as torch's does, unless it is told otherwise.
        context.seed = self._seeds.own if command.seed_per_rank else self._seeds.common
        if peers := self._peers:
            context.world = functools.cache(lambda: peers.watch(self._world.for_test(command)))
            context.inject = peers.refuse_fault
        try:
            with contextlib.ExitStack() as stack:
                for each in command.contexts:
                    stack.enter_context(each(self._order.rank or 0))
                with self.observer.during_test(command.check_collectives, self._injector.intercept):
                    item.ihook.pytest_runtest_protocol(item=item, nextitem=successor)
        finally:
            self._injector.end_test()
            context.world = context.inject = None
            context.gang_retries = ()

    def _look_for_leftovers(self) -> events.Finished | None:
        if not self._leftovers.harm_next_test():
            return None
        self._ending.watch_threads()
        return events.Finished(health=Health.DIRTY)

    def _drain_gpu(self, command: object, result: events.Finished) -> events.Finished:
        """So that a fault in work that is still queued is charged to the test that queued it."""
        if self._gpu_has_failed or self._outcomes.may_proceed or not torch.cuda.is_initialized():
            return result
        try:
            with self._monitor.draining_gpu():
                torch.cuda.synchronize()
        except RuntimeError:
            # Some of torch's cases cause a fault on purpose, and CUDA repeats it ever after.
            if not isinstance(command, commands.RunTorchCase):
                raise
            self._gpu_has_failed = True
            return dataclasses.replace(result, health=Health.BROKEN)
        return result

    def _finish(self, result: events.Finished, is_testing: bool) -> None:
        self._save_coverage()  # The rank may be killed in a later test.
        processes.flush_output()
        outcomes = self._outcomes
        expected = self._torch_cases.lasting_group or self._group
        has_other_group = dist.group.WORLD is not expected
        is_broken = has_other_group and dist.group.WORLD is None
        health = Health.BROKEN if is_broken else Health.DIRTY if has_other_group else result.health
        has_ended_own_group = dist.group.WORLD is None and self.observer.has_ended_a_group
        self._monitor.in_step = False
        result = self.observer.added_to(result, reports_blind_spots=is_testing)
        self._send_after_draws(
            dataclasses.replace(
                self._new_modules.added_to(result) if self._order.reports_imports else result,
                reports=tuple(outcomes.reports),
                warnings=tuple(outcomes.warnings),
                retries=tuple(outcomes.retries),
                health=health,
                left_group=has_other_group if expected is not None else has_ended_own_group,
                groups_made=dist.get_pg_count(),
                other_threads=self._monitor.has_other_threads(),
            )
        )

    def _send_after_draws(self, event: object) -> None:
        self._seeds.report()
        self._link.send(event)

    def _save_coverage(self) -> None:
        if self._coverage is not None:
            with contextlib.suppress(OSError):
                self._coverage.save()
