"""The pytest plugin that names and imports test files alike in the controller and in the ranks.

PYTEST_DONT_REWRITE
"""

from __future__ import annotations

import sys
from collections.abc import Generator

import pytest

from disttest._config.bazel import BazelEnvironment
from disttest._launcher.sibling_imports import SiblingImports
from disttest._platform import pytest_private


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    if any(argument.partition("=")[0] == "--import-mode" for argument in args):
        return
    imports = SiblingImports(goes_last=BazelEnvironment.read().workspace_name is not None)
    sys.meta_path.insert(0, imports)
    early_config.pluginmanager.register(imports)
    pytest_private.wrap_file_import(early_config, imports.import_file)


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(
    parent: pytest.Collector,
) -> Generator[None, list[pytest.Item], list[pytest.Item]]:
    """Names a file of another Bazel module as Bazel does. pytest gives it no name at all."""
    files = yield
    for file in files:
        if not file.path.is_relative_to(parent.config.rootpath):
            runfiles = parent.config.rootpath.parent
            if BazelEnvironment.read().runfiles_dir and file.path.is_relative_to(runfiles):
                pytest_private.set_nodeid(file, f"external/{file.path.relative_to(runfiles)}")
    return files
