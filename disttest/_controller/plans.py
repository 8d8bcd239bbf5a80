"""From a test's markers and the options to the ways in which the test runs."""

from __future__ import annotations

import dataclasses
import itertools
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import pytest

from disttest import _backends
from disttest._config import process_context
from disttest._config.options import (
    MARKER_ARGUMENTS,
    Options,
    listed,
    too_large,
    uneven_split,
)
from disttest._frozen import frozen
from disttest._gang.spec import GangSpec
from disttest._platform import pytest_private

DEFAULT_BACKEND = "gloo"
DEFAULT_WORLD_SIZE = 2


@frozen
class Plan:
    """One way in which a test runs, or the reason why it does not."""

    nodeid: str
    """As the ranks know the test: without the combination."""
    spec: GangSpec
    options: Options
    """Those of the run, with the test's marker applied."""
    fresh: bool = False
    phases: tuple[int, ...] = ()
    check_collectives: bool = True
    skip_reason: str | None = None
    error: str | None = None
    xfail: Mapping[str, Any] | None = None
    """Of a mark that the ranks' own items may lack."""
    must_compare: bool = False
    """It was singled out for `same_as_one_rank`, so it cannot pass without that comparison."""
    resume: bool | int | Sequence[int] = False
    """The marker's argument, or else whether the options ask for it."""

    @property
    def resume_sizes(self) -> tuple[int, ...]:
        if not self.resume:
            return ()
        marked = [self.spec.size] if self.resume is True else listed(self.resume)
        return self.options.resume_world_sizes or tuple(dict.fromkeys(marked))

    @property
    def needs_ranks(self) -> bool:
        return self.skip_reason is None and self.error is None

    @property
    def specs(self) -> list[GangSpec]:
        """One for each phase."""
        sizes = enumerate(self.phases)
        return [self.spec._replace(size=size, phase=at) for at, size in sizes] or [self.spec]

    @property
    def has_gang_to_itself(self) -> bool:
        runs_again = self.must_compare or bool(self.resume)
        return self.fresh or bool(self.phases) or not self.spec.init or runs_again

    @property
    def why_not_compared(self) -> str | None:
        """Why there can be no comparison with one rank, if there cannot. Said of several tests."""
        if self.spec.single_process or self.phases:
            return "they have phases" if self.phases else "they are single_process tests"
        if self.spec.backend == _backends.DRY_RUN.name:
            return "a dry run has no values"
        return "they have only one rank" if self.spec.size == 1 else None


PLAN = pytest.StashKey[Plan]()


class Planner:
    """The maker of plans, from the options and each test's markers."""

    def __init__(
        self, config: pytest.Config, options: Options, takes_all: bool, hosts: tuple[int, ...] = ()
    ) -> None:
        """`hosts` has the number of places on each host, under --join-job."""
        self._config = config
        self._options = options
        self._takes_all = takes_all
        self._hosts = hosts
        backend = (*options.backends, DEFAULT_BACKEND)[0]
        nodes = (*options.nodes, 1)[0]
        size = (*options.world_sizes, self._default_size(1, nodes))[0]
        self.first_spec = self._spec(backend, size, nodes, is_asked_for=False)

    def plans(self, item: pytest.Item, single_process: bool = False) -> list[Plan]:
        """None for a test that pytest runs as it always has."""
        marks = list(item.iter_markers("distributed"))
        is_marked = self._options.single_process or item.get_closest_marker("single_process")
        needs_ranks = not single_process and self._asks_for_ranks(item, marks)
        if not (self._takes_all or is_marked or needs_ranks):
            return []
        plan = Plan(item.nodeid, self.first_spec, self._options)
        given = marker_arguments(item)
        if problem := _problem(marks, given):
            return [dataclasses.replace(plan, error=f"@pytest.mark.distributed: {problem}")]
        plan = dataclasses.replace(
            plan,
            options=self._options.marked(given),
            fresh=given.get("fresh", False),
            phases=tuple(given.get("phases", ())),
            check_collectives=given.get("check_collectives", True),
            resume=given.get("resume", self._options.asks_to_resume),
            must_compare=given.get(
                "same_as_one_rank", self._options.same_as_one_rank and bool(self._options.program)
            ),
        )
        if plan.must_compare and (single_process or is_marked or plan.phases):
            error = (
                "same_as_one_rank sets the world size, so it rules out phases and single_process"
            )
            return [dataclasses.replace(plan, error=error)]
        if single_process or is_marked:
            spec = plan.spec._replace(single_process=True, sanitize=plan.options.sanitize)
            return [dataclasses.replace(plan, spec=spec)]
        return self._combinations(plan, given)

    def _combinations(self, plan: Plan, given: dict[str, Any]) -> list[Plan]:
        options = self._options
        backends = list(map(_backends.canonical, listed(given.get("backend", ()))))
        sizes = listed(given.get("world_size", plan.phases[:1]))
        counts = listed(given.get("nodes", ()))
        least = given.get("min_world_size", 1)
        missing = _missing_target("world size", "world_sizes", sizes, options.target_world_sizes)
        missing = missing or _missing_target("node count", "nodes", counts, options.target_nodes)
        plans = []
        # A dist_py_test target that is given no --simulate-nodes is the one for a single node.
        node_counts = options.nodes or ((1,) if options.target_nodes else ())
        for backend, nodes in itertools.product(
            options.backends or dict.fromkeys(backends) or [DEFAULT_BACKEND],
            node_counts or dict.fromkeys(counts) or [1],
        ):
            default = self._default_size(least, nodes, is_asked_for=bool(counts))
            for size in options.world_sizes or dict.fromkeys(sizes) or [default]:
                spec = self._spec(backend, size, nodes, is_asked_for=bool(counts))._replace(
                    init=given.get("init", True),
                    own_gpus=given.get("own_gpus", False),
                    sanitize=plan.options.sanitize,
                )
                reason = None
                if backends and backend not in backends:
                    reason = f"needs backend {_either(backends)}, not {backend}"
                elif sizes and size not in sizes:
                    reason = f"needs world size {_either(sizes)}, not {size}"
                elif size < least:
                    reason = f"needs world size {least} or more, not {size}"
                elif counts and nodes not in counts:
                    reason = f"needs {_either(counts)} nodes, not {nodes}"
                each = dataclasses.replace(plan, spec=spec, skip_reason=reason, error=missing)
                plans.append(each if reason or missing else self._placed(each, given))
        return plans

    def _default_size(self, least: int, nodes: int, is_asked_for: bool = False) -> int:
        if self._hosts:
            return nodes * min(self._hosts[:nodes]) if is_asked_for else sum(self._hosts)
        return nodes * math.ceil(max(least, DEFAULT_WORLD_SIZE) / nodes)

    def _spec(self, backend: str, size: int, nodes: int, is_asked_for: bool) -> GangSpec:
        takes_first_ranks = not is_asked_for and backend != _backends.DRY_RUN.name
        return GangSpec(backend, size, nodes=nodes, hosts=self._hosts if takes_first_ranks else ())

    def _placed(self, plan: Plan, given: dict[str, Any]) -> Plan:
        """Skips what the run does not suit, and refuses what the marker alone has got wrong."""
        for spec in plan.specs:
            if problem := uneven_split(spec.size, spec.nodes):
                is_own = "nodes" in given and not (self._options.world_sizes and not plan.phases)
                kind = "error" if is_own else "skip_reason"
                return dataclasses.replace(plan, **{kind: problem})  # type: ignore[arg-type]
            if self._hosts and spec.backend != _backends.DRY_RUN.name:
                if not self._fits_job(spec):
                    where = "" if spec.hosts else f" on {spec.nodes} nodes"
                    places = " + ".join(map(str, self._hosts))
                    reason = f"needs {spec.size} ranks{where}, and the job's hosts have {places}"
                    return dataclasses.replace(plan, skip_reason=reason)
            elif problem := too_large(spec.size, spec.backend):
                error = f"@pytest.mark.distributed: world_size {problem}"
                return dataclasses.replace(plan, error=error)
        return plan

    def _fits_job(self, spec: GangSpec) -> bool:
        layout = spec.layout
        has_room = all(
            wanted <= places for wanted, places in zip(layout, self._hosts, strict=False)
        )
        return has_room and len(layout) <= len(self._hosts) and sum(layout) == spec.size

    def _asks_for_ranks(self, item: pytest.Item, marks: list[pytest.Mark]) -> bool:
        if _takes_ranks_itself(item):
            return True
        if marks and self._project_owns_marker():
            return any(
                mark.kwargs and mark.kwargs.keys() <= MARKER_ARGUMENTS.keys() for mark in marks
            )
        return bool(marks)

    def _project_owns_marker(self) -> bool:
        """Many projects had a marker of this name before they had disttest."""
        return not self._options.any_given and any(
            line.partition(":")[0].partition("(")[0].strip() == "distributed"
            and "disttest" not in line
            for line in self._config.getini("markers")
        )


def asks_for_ranks(item: pytest.Item) -> bool:
    """Whether the test was written with disttest in mind."""
    return _takes_ranks_itself(item) or item.get_closest_marker("distributed") is not None


def _takes_ranks_itself(item: pytest.Item) -> bool:
    if getattr(getattr(item, "cls", None), process_context.RUNS_ON_RANKS_ATTRIBUTE, False):
        return True
    return "world" in getattr(item, "fixturenames", ()) and _uses_our_world(item)


def marker_arguments(item: pytest.Item) -> dict[str, Any]:
    """The closest marker wins, one argument at a time."""
    marks = reversed(list(item.iter_markers("distributed")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


def _uses_our_world(item: pytest.Item) -> bool:
    """A project's own fixture of that name hides ours, unless it asks for it."""
    for definition in reversed(pytest_private.fixture_definitions(item).get("world", ())):
        if definition.func.__module__ == "disttest._plugin":
            return True
        if "world" not in definition.argnames:
            break
    return False


def _problem(marks: list[pytest.Mark], given: dict[str, Any]) -> str | None:
    if any(mark.args for mark in marks):
        return "takes keyword arguments only; write, say, distributed(world_size=4)"
    for name, value in given.items():
        if name not in MARKER_ARGUMENTS:
            return f"has no argument {name!r}; it takes {', '.join(MARKER_ARGUMENTS)}"
        is_valid, expected = MARKER_ARGUMENTS[name]
        if not is_valid(value):
            return f"{name} must be {expected}, not {reprlib.repr(value)}"
    if "phases" in given and "world_size" in given:
        return "give `phases` or `world_size`, not both: the first phase sets the world size"
    return refusal_to_allow(listed(given.get("allow", ())))


def refusal_to_allow(kinds: Sequence[str]) -> str | None:
    if not kinds:  # Spares a project that has no tests on ranks the import.
        return None
    from disttest import _checks

    problem = _checks.refusal_to_allow(kinds)
    return problem and f"allow: {problem}"


def options_for(item: pytest.Item, options: Options) -> Options:
    """Those for a test that has no plan, since it is one of torch's own cases."""
    given = marker_arguments(item)
    if problem := _problem(list(item.iter_markers("distributed")), given):
        pytest.fail(f"@pytest.mark.distributed: {problem}", pytrace=False)
    return options.marked(given)


def _missing_target(
    what: str, attribute: str, wanted: list[int], made: Sequence[int]
) -> str | None:
    if not wanted or not made or not {*wanted}.isdisjoint(made):
        return None
    return (
        f"this test needs {what} {_either(wanted)}, and its dist_py_test has no such target, so it "
        f"would never run. Add {wanted[0]} to `{attribute}`"
    )


def _either(values: list[Any]) -> str:
    return " or ".join(map(str, values))
