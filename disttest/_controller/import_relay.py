"""Has the zygotes' side import each library, and each part of torch, while the controller does."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Generator

import pytest

from disttest import _backends
from disttest._config import environment
from disttest._config.options import Options
from disttest._controller.plans import Planner
from disttest._gang import held_store
from disttest._gang.zygotes import Zygotes
from disttest._platform import ownership
from disttest._platform.imports import garbage, variables
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.observer import ImportObserver
from disttest._protocol.imports import HolderSpec, LibraryImport
from disttest._protocol.places import Place
from disttest._zygote.client import Zygote


class ImportRelay:
    """The plugin that passes imports on, from before the first conftest until all is collected."""

    def __init__(self, early_config: pytest.Config, zygotes: Zygotes) -> None:
        self.packages: dict[str, str | None] = {}
        """The libraries that the user's code has imported, each with the held one that was due."""
        self._config = early_config
        self._zygotes = zygotes
        self._observer = ImportObserver(self._pass_on)
        self._observer.install()
        early_config.add_cleanup(self._observer.remove)  # pytest may not get as far as collection.
        self._before_collection: dict[str, str] = {}
        self._while_conftests_load = contextlib.ExitStack()
        self._while_conftests_load.enter_context(garbage.left_for_later())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        self._while_conftests_load.close()
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        self._before_collection = dict(os.environ)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            ownership.note_test_file(collector.path)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        for name, value in variables.changes(self._before_collection, os.environ).items():
            if value is not None and variables.is_torchruns(name):
                self._zygotes.pretended[name] = value, self._before_collection.get(name)
        try:
            with garbage.left_for_later(), INHERITED.collecting():
                return (yield)
        finally:
            gc.freeze()  # Or pytest would go through all the libraries several times at its end.
            self._observer.remove()
            self._zygotes.times.note_shared(self._observer.seconds)

    def _pass_on(self, order: LibraryImport) -> None:
        self._zygotes.plan.listed.setdefault(order.module, order)
        if order.package != "torch":
            due = (name for name, is_used in INHERITED.uses.items() if not is_used)
            self.packages.setdefault(order.package, next(due, None))
        given = vars(self._config.known_args_namespace)
        if given.get("collectonly") or given.get("numprocesses"):  # This process forks no rank.
            return
        if order.package == "torch":
            self._zygotes.import_torch_modules([order.module])
        for zygote, spec in () if order.package == "torch" else self._likely_holders:
            self._zygotes.hold(zygote, spec, is_complete=False)

    @functools.cached_property
    def _likely_holders(self) -> list[tuple[Zygote, HolderSpec]]:
        """Those of the first gang, if its variables can be told before it has a lease or hosts."""
        try:
            options = Options.read(self._config.known_args_namespace)
        except ValueError:  # The plugin will report that.
            return []
        spec = Planner(self._config, options, takes_all=True).first_spec
        is_plain = spec.nodes == 1 and not (options.single_process or options.join_job)
        is_on_cpus = (
            spec.backend != _backends.DRY_RUN.name and _backends.device_type(spec.backend) == "cpu"
        )
        if not (is_plain and is_on_cpus):
            return []
        zygotes, port = self._zygotes.for_ranks(options, spec.size), held_store.reserved_port()
        places = (Place.of(rank, spec.layout) for rank in range(spec.size))
        return [
            (zygotes[at % len(zygotes)], HolderSpec(at, environment.rank_variables(place, port)))
            for at, place in enumerate(places)
        ]
