"""Turns off the parts of a rank's pytest that are the controller's job."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from disttest._platform import pytest_private
from disttest._protocol import commands

_NEUTRAL_OPTIONS: dict[str, object] = {
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "maxfail": 0,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "stepwise_skip": False,
    "stepwise_reset": False,
    "cacheclear": False,
    "xmlpath": None,
    "debug": None,
    "log_file": "/dev/null",
    "capture": "no",
    "numprocesses": None,
    "dist": "no",
    "distload": False,
    "tx": [],
    "cov_source": [],
}
_CONTROLLER_PLUGINS = ("lfplugin", "nfplugin", "pdbinvoke", "terminalprogress")


class _WithoutHooks:
    """The terminal reporter for those who ask for it, but not called for each report."""

    def __init__(self, reporter: object) -> None:
        self._reporter = reporter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reporter, name)


class RankOptions:
    """The plugin that sets a rank's pytest options."""

    def __init__(self, early_config: pytest.Config, order: commands.Fork) -> None:
        self._folder = order.files.folder
        self._chosen = order.pytest_options
        _neutralise(early_config.known_args_namespace)
        pytest_private.take_early_shortcuts()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        _neutralise(config.option)
        vars(config.option).update(self._chosen)
        if given := getattr(config.option, "basetemp", None):
            Path(given).mkdir(parents=True, exist_ok=True)
            config.option.basetemp = Path(given, f"{self._folder.parent.name}-{self._folder.name}")
        else:
            config.option.basetemp = self._folder / "pytest"
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        plugins = config.pluginmanager
        pytest_private.take_shortcuts(config)
        for name in _CONTROLLER_PLUGINS:
            if plugins.has_plugin(name):
                plugins.unregister(name=name)
        if reporter := plugins.get_plugin("terminalreporter"):
            plugins.unregister(reporter)
            plugins.register(_WithoutHooks(reporter), "terminalreporter")


def _neutralise(options: object) -> None:
    for name, value in _NEUTRAL_OPTIONS.items():
        if hasattr(options, name):
            setattr(options, name, value)
