"""Carries the controller's coverage measurement over to the ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coverage import Coverage

_RUN_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")


def _running() -> Coverage | None:
    module = sys.modules.get("coverage")
    return module.Coverage.current() if module else None


def current_options() -> dict[str, Any] | None:
    """Arguments for a Coverage that measures what this process's does, if it has one."""
    if (running := _running()) is None:
        return None
    options = {name: running.get_option(f"run:{name}") or None for name in _RUN_OPTIONS}
    return options | {
        "data_file": os.path.abspath(str(running.get_option("run:data_file"))),
        "config_file": running.config.config_file or False,
    }


def start(options: Mapping[str, Any]) -> Coverage:
    """Writes to a data file of its own, which the controller's tool combines with the rest."""
    import coverage

    if inherited := _running():
        inherited.stop()
    measurement = coverage.Coverage(data_suffix=True, **options)
    quiet = ["no-data-collected", "module-not-imported", "module-not-measured"]
    measurement.set_option("run:disable_warnings", quiet)
    measurement.start()
    return measurement
