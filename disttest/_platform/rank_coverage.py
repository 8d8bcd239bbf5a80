"""Carries the controller's coverage measurement over to the ranks."""

from __future__ import annotations

import os
import re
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


def measures(package: str, file: str | None) -> bool:
    """Whether an installed package is measured, as it is only if the options name it."""
    options = current_options()
    if options is None:
        return False
    folder = os.path.dirname(os.path.realpath(file)) if file else "\0"
    for source in (*(options["source"] or ()), *(options["source_pkgs"] or ())):
        place = os.path.realpath(source)
        if source.partition(".")[0] == package or place == os.path.dirname(folder):
            return True
        if os.path.join(place, "").startswith(os.path.join(folder, "")):
            return True
    return any(package in re.split(r"[/.*]", pattern) for pattern in options["include"] or ())
