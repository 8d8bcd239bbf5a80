"""The start-up hook of each Python process below a watched command. It waits for imports.

This folder is on PYTHONPATH. The process may have another Python, and no disttest of its own.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_FOLDER))


class _Finder:
    """The import hook that leaves all finding to the others, and adds a step to some imports."""

    def __init__(self, steps: dict[str, Callable[[], None]]) -> None:
        self._steps = steps
        self._is_busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._steps or self._is_busy:
            return None
        import importlib.util

        self._is_busy = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_busy = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_add(module: Any) -> None:
            execute(module)
            if module.__name__ == name and (step := self._steps.pop(name, None)):
                if not self._steps and self in sys.meta_path:
                    sys.meta_path.remove(self)
                step()

        spec.loader.exec_module = execute_and_add
        return spec


def _import(name: str) -> Any:
    import importlib.util

    if sys.version_info < (3, 11):  # noqa: UP036
        raise RuntimeError("disttest needs Python 3.11 or later")
    if "disttest" not in sys.modules:
        location = os.path.join(_PACKAGE, "__init__.py")
        spec: Any = importlib.util.spec_from_file_location("disttest", location)
        sys.modules["disttest"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["disttest"])
    return importlib.import_module(f"disttest._attach.rank.{name}")


def _install(name: str) -> None:
    import contextlib

    with contextlib.suppress(Exception):  # A rank meets the same fault in `_arm`.
        _import(name).install()


def _arm() -> None:
    try:
        _import("arming").arm()
    except Exception as error:
        if hasattr(dist := sys.modules.get("torch.distributed"), "init_process_group"):
            _report_on_joining(dist, f"{sys.executable}: {error!r}")


def _report_on_joining(dist: Any, problem: str) -> None:
    """A process that only imports torch is no gap in the checks."""
    import contextlib

    join = dist.init_process_group

    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(OSError, KeyError):
            path = os.path.join(os.environ["DISTTEST_ATTACH"], "problems")
            with open(path, "a", encoding="utf-8") as problems:
                print(problem, file=problems)
        return join(*args, **kwargs)

    dist.init_process_group = init_process_group


_STEPS = {
    "torch": _arm,
    "multiprocessing": lambda: _install("children"),
    "multiprocessing.pool": lambda: _install("pools"),
}
sys.meta_path.insert(0, _Finder(_STEPS))
if __name__ == "sitecustomize":
    # The program's own comes next. If it has none, `site` passes over the ImportError.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    del sys.modules[__name__]
    __import__(__name__)
