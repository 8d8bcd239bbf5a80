"""The controller's pytest hooks: which tests run on ranks, and in what order."""

from __future__ import annotations

import functools
from collections.abc import Generator
from typing import TYPE_CHECKING, TypeGuard

import pytest

from disttest._backends import DRY_RUN
from disttest._config import environment, process_context
from disttest._config.options import Options
from disttest._controller import expansion, torch_classes
from disttest._controller.other_plugins import Adapters
from disttest._controller.plans import PLAN, Planner, refusal_to_allow
from disttest._protocol.commands import NodeKey
from disttest._protocol.places import Place

if TYPE_CHECKING:
    from disttest._controller.runner import Runner

_NO_GROUP = "Default process group has not been initialized"
_NO_GROUP_ADVICE = (
    "This file uses torch.distributed when it is imported, but the process that lists the tests "
    "has no process group. Move the call into a test, a fixture or setUp. "
    'At import, os.environ["WORLD_SIZE"] gives the world size.'
)


class Scheduler:
    """The plugin that gives each test its plans, and orders them so that gangs are shared."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        if problem := refusal_to_allow(options.allow):
            raise pytest.UsageError(f"--{problem}")
        self._config = config
        self._options = options
        self._takes_all = config.pluginmanager.has_plugin(process_context.LAUNCHER_PLUGIN)
        self._planner = Planner(config, options, self._takes_all, _places_in_job(config, options))
        self._children: dict[NodeKey, frozenset[str]] = {}
        self._variables: dict[str, str] = {}
        if (self._takes_all or options.any_given) and not options.single_process:
            self._variables = environment.rank_variables(
                Place(0, 0, self._planner.first_spec.layout), 0
            )
        self._runner: Runner | None = None
        config.pluginmanager.register(Adapters(self._runs_elsewhere))
        if self._takes_all and options.single_process:
            from disttest._controller.session_hooks import SessionHooks

            config.pluginmanager.register(SessionHooks())

    def pytest_report_header(self) -> str | None:
        is_used = self._takes_all or self._options.any_given
        mode = ", sanitizing" if self._options.sanitize else ""
        return f"disttest: seed {self._options.seed}{mode}" if is_used else None

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with environment.variables_set(self._variables):
            return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Expands before pytest matches node ids and last failures, which have the combination."""
        report = yield
        if report.failed and _NO_GROUP in report.longreprtext and self._variables:
            report.longrepr = f"{_NO_GROUP_ADVICE}\n\n{report.longreprtext}"
        key = NodeKey(collector.path, collector.nodeid)
        self._children[key] = frozenset(node.nodeid for node in report.result)
        report.result = [
            each
            for node in report.result
            for each in (self._expand(node) if self._expands_early(node) else [node])
        ]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> None:
        if self._takes_all and torch_classes.runs_its_own_ranks(obj):
            self._get_runner().adopt_torch_cases()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        replanned: set[pytest.Item] = set()
        items[:] = [each for item in items for each in self._apply_late_marks(item, replanned)]
        order: dict[object, int] = {}
        items.sort(key=lambda item: order.setdefault(_neighbourhood(item), len(order)))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        option = self._config.option
        will_run = option.continue_on_collection_errors or not session.testsfailed
        has_work = self._runner or any(PLAN in item.stash for item in session.items)
        if will_run and has_work and not option.collectonly:
            self._get_runner().prepare(session.items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> bool | None:
        if PLAN not in item.stash:
            return None
        self._get_runner().run(item, nextitem)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if PLAN in item.stash:
            pytest.fail(
                "another plugin took over this test, and would run it without ranks: "
                "turn that plugin off with -p no:NAME",
                pytrace=False,
            )

    def _runs_elsewhere(self, item: pytest.Item) -> bool:
        case = getattr(item, "cls", None)
        return PLAN in item.stash or (self._takes_all and torch_classes.runs_its_own_ranks(case))

    def _expands_early(self, node: object) -> TypeGuard[pytest.Item]:
        """One that is asked for as `test[1]` keeps that name until pytest has found it."""
        return isinstance(node, pytest.Item) and node.name not in self._requested_names

    @functools.cached_property
    def _requested_names(self) -> set[str]:
        parts = (argument.partition("[") for argument in self._config.args if "::" in argument)
        return {f"{start.rpartition('::')[2]}[{rest}" for start, _, rest in parts if rest}

    def _expand(self, item: pytest.Item) -> list[pytest.Item]:
        if self._runs_elsewhere(item):
            return [item]
        plans = self._planner.plans(item, torch_classes.needs_single_process(item))
        return expansion.expand(item, plans)

    def _apply_late_marks(
        self, item: pytest.Item, replanned: set[pytest.Item]
    ) -> list[pytest.Item]:
        """A conftest may mark tests after they were expanded."""
        original = item.stash.get(expansion.ORIGINAL, None)
        if original is None:
            return self._expand(item)
        if original in replanned:
            return []
        late = item.own_markers[len(original.own_markers) :]
        if not any(mark.name in ("distributed", "single_process") for mark in late):
            if late:
                expansion.honour_late_marks(item, late)
            return [item]
        replanned.add(original)
        original.own_markers.extend(late)
        return self._expand(original)

    def _get_runner(self) -> Runner:
        if self._runner is None:
            from disttest._controller.runner import Runner

            self._runner = Runner(
                self._config,
                self._options,
                self._planner.first_spec,
                self._children,
                self._variables,
            )
        return self._runner


def _places_in_job(config: pytest.Config, options: Options) -> tuple[int, ...]:
    if not options.join_job or config.option.help:
        return ()
    from disttest._gang.pool import CLUSTER

    places = config.stash[CLUSTER].places
    if max(options.world_sizes, default=0) > sum(places) and options.backends != (DRY_RUN.name,):
        raise pytest.UsageError(
            f"--world-size {max(options.world_sizes)} exceeds the job's {sum(places)} processes"
        )
    return places


def _neighbourhood(item: pytest.Item) -> object:
    """Tests of one combination run together, so that they can share a gang."""
    plan = item.stash.get(PLAN, None)
    return plan and (plan.spec.name, plan.spec.single_process)
