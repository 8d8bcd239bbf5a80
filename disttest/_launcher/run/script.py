"""The pytest plugin that makes a script the one test, in the controller and in each rank.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import io
import os
import runpy
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from types import FunctionType
from typing import Any

import pytest

from disttest._config import environment, process_context
from disttest._config.program import OPTION, Program
from disttest._platform.ownership import Owner, owner_of

pytest_plugins = ["disttest._launcher.run.terminal"]

_TMP_PATH = "{tmp_path}"
_NO_GROUP = (
    "the script never joined a process group",
    "Have it call init_process_group; accelerate does so on a CPU if ACCELERATE_USE_CPU=1. "
    "If the script starts ranks itself, write: disttest run -- python SCRIPT",
)


class ScriptFile(pytest.File):
    """The script, which unlike a test file is not imported when it is listed."""

    def collect(self) -> list[pytest.Item]:
        return [ScriptItem.from_parent(self, name="__main__")]


class ScriptItem(pytest.Item):
    """One run of the script as `__main__`."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.add_marker(pytest.mark.distributed(init=False))
        self._program: Program = self.config.getoption(OPTION)
        self._globals: object = None
        """What keeps the script's variables until the rank ends, as Python would."""

    @functools.cached_property
    def obj(self) -> FunctionType | None:
        """The script as a function, from whose names the controller foresees slow imports."""
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return FunctionType(compile(self.path.read_bytes(), self.path, "exec"), {})
        return None

    def runtest(self) -> None:
        import torch.distributed as dist

        program, get_world = self._program, process_context.current.world
        assert program.script is not None
        os.environ.pop("PYTEST_CURRENT_TEST", None)
        if get_world is not None:
            os.environ[environment.RUN_ID_VARIABLE] = environment.RUN_ID
        sys.argv = [program.script, *map(self._expanded, _own_arguments(program))]
        sys.path.insert(0, os.getcwd() if program.module else str(self.path.resolve().parent))
        atexit.register(self._finalize)
        try:
            if program.module:
                self._globals = runpy.run_module(program.module, None, "__main__", alter_sys=True)
            else:
                self._globals = runpy.run_path(str(self.path), None, "__main__")
        except SystemExit as leaving:
            self._globals = leaving
            if leaving.code not in (None, 0):
                raise
        finally:
            os.environ["PYTEST_CURRENT_TEST"] = self.nodeid  # pytest is about to remove it.
        observer = self.config.pluginmanager.getplugin(process_context.RANK_PLUGIN).observer
        is_one_of_several = get_world is not None and get_world().size > 1
        if is_one_of_several and not (dist.is_initialized() or observer.has_ended_a_group):
            observer.note_blind_spot(*_NO_GROUP)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        def is_the_scripts(entry: Any) -> bool:
            return "runpy" not in str(entry.path) and owner_of(str(entry.path)) is not Owner.HARNESS

        excinfo.traceback = excinfo.traceback.filter(is_the_scripts) or excinfo.traceback[-1:]
        style = self.config.getoption("tbstyle")
        # The long style would show all of the script above the line.
        return excinfo.getrepr(style="short" if style == "auto" else style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self._program.module or self.path.name

    def _finalize(self) -> None:
        """A rank skips Python's shutdown, on which a script may count to close its files."""
        for each in gc.get_objects():
            if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    each.flush()
        self._globals = None
        gc.collect()

    def _expanded(self, argument: str) -> str:
        if _TMP_PATH not in argument:
            return argument
        if (get_world := process_context.current.world) is None:
            return argument.replace(_TMP_PATH, os.environ["TMPDIR"])
        return argument.replace(_TMP_PATH, str(get_world().tmp_path))


def _own_arguments(program: Program) -> list[str]:
    return program.arguments[program.arguments[:1] == ["--"] :]


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(process_context.RANK_PLUGIN):
        config.pluginmanager.unregister(name="warnings")  # The script shows its own.


@pytest.hookimpl(tryfirst=True)
def pytest_collect_directory(path: Path, parent: pytest.Collector) -> pytest.Collector:
    """As a package, pytest would import its `__init__.py`."""
    return pytest.Dir.from_parent(parent, path=path)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collect_file(
    file_path: Path, parent: pytest.Collector
) -> Generator[None, object, list[pytest.Collector]]:
    yield
    if not parent.session.isinitpath(file_path):
        return []
    program: Program = parent.config.getoption(OPTION)
    name = program.module or os.path.normpath(program.script or "")
    return [ScriptFile.from_parent(parent, path=file_path, nodeid=name)]
