"""Has the zygote's side import each library, and each part of torch, while the controller does."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Generator

import pytest

from disttest._gang.import_times import ImportTimes
from disttest._platform import ownership
from disttest._platform.imports import garbage
from disttest._platform.imports.inherited import INHERITED
from disttest._platform.imports.observer import ImportObserver
from disttest._protocol.imports import LibraryImport
from disttest._zygote.client import Zygote


class ImportRelay:
    """The plugin that passes imports on, from before the first conftest until all is collected."""

    def __init__(self, early_config: pytest.Config, zygote: Zygote) -> None:
        self._zygote = zygote
        self._times = ImportTimes.of(early_config)
        self._observer = ImportObserver(self._pass_on)
        self._observer.install()
        self._while_conftests_load = contextlib.ExitStack()
        self._while_conftests_load.enter_context(garbage.left_for_later())

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, object, object]:
        self._while_conftests_load.close()
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            ownership.note_test_file(collector.path)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            with garbage.left_for_later(), INHERITED.collecting():
                return (yield)
        finally:
            gc.freeze()  # Or pytest would go through all the libraries several times at its end.
            self._observer.remove()
            self._times.note_shared(self._observer.seconds)

    def _pass_on(self, order: LibraryImport) -> None:
        self._times.libraries.setdefault(order.module, order)
        if order.package == "torch":
            self._zygote.import_modules([order.module])
        else:
            self._zygote.import_libraries([order])


def note_test_paths(early_config: pytest.Config) -> None:
    """So that a project which tox has installed is the user's already when a conftest is run."""
    given = getattr(early_config.known_args_namespace, "file_or_dir", None) or ["."]
    for argument in given:
        path = early_config.invocation_params.dir / argument.partition("::")[0]
        if path.exists():
            ownership.note_test_file(
                os.path.abspath(path / "conftest.py" if path.is_dir() else path)
            )
