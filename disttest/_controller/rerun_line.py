"""The command that runs one failed test again."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Iterator, Sequence

import pytest

from disttest import _backends
from disttest._config import process_context
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import OPTIONS, PLUGIN_PREFIX, Options
from disttest._controller.plans import PLAN

# Everything else is carried, so that an option added later is too.
_OWN_LEFT_OUT = ("watch", "report-dir")
# pytest's options that cannot change the result of a test that has run.
_PYTEST_SWITCHES_LEFT_OUT = """
    -x --exitfirst --lf --last-failed --ff --failed-first --nf --new-first --sw --stepwise
    -q --quiet -v --verbose -s -l --showlocals --no-header --cache-clear --pdb --trace
    --strict-markers --strict-config
"""
_PYTEST_VALUES_LEFT_OUT = """
    -k -m --deselect --ignore --ignore-glob --maxfail -n --numprocesses --dist
    -r --tb --color --durations --junitxml --junit-xml
"""
_PLUGINS_LEFT_OUT = (process_context.LAUNCHER_PLUGIN, "no:cacheprovider")
# An option that lists several values is narrowed to this field of the test's GangSpec.
_FIELD_BY_OPTION = {"backend": "backend", "world-size": "size", "simulate-nodes": "nodes"}

NARROWED = pytest.StashKey[dict[str, str]]()
"""On an item: the options that lead straight to its failure, in place of those that were given."""


def rerun_command(item: pytest.Item, options: Options, bazel: BazelEnvironment) -> str:
    if bazel.target is not None:
        return shlex.join(_under_bazel(item, options, bazel.target, bazel.test_args))
    config = item.config
    is_launcher = config.pluginmanager.has_plugin(process_context.LAUNCHER_PLUGIN)
    program, prefix = ("disttest", "--") if is_launcher else ("pytest", PLUGIN_PREFIX)
    if options.program is not None:
        own = [f"--{setting}" for setting in _own_settings(item, options)]
        return shlex.join(["disttest", "run", *own, *options.program.as_typed])
    own = [prefix + setting for setting in _own_settings(item, options)]
    path = os.path.relpath(item.path, config.invocation_params.dir)
    test = f"{path}::{item.nodeid.partition('::')[2]}"
    return shlex.join([program, *own, *_other_arguments(config), test])


def _under_bazel(
    item: pytest.Item, options: Options, target: str, test_args: Sequence[str]
) -> list[str]:
    """The target brings its own arguments along."""
    needs_terminal = ("--watch", f"{PLUGIN_PREFIX}watch", "--pdb", "--trace")
    arguments = [argument for argument in test_args if argument not in needs_terminal]
    given = {argument.partition("=")[0] for argument in arguments}
    arguments += [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in options.from_variables
        if f"--{name}" not in given
    ]
    arguments += [f"--{name}={value}" for name, value in item.stash.get(NARROWED, {}).items()]
    plan = item.stash.get(PLAN, None)
    gpu = ["--config=gpu"] if plan and _backends.uses_gpus(plan.spec.backend) else []
    extra = [f"--test_arg={argument}" for argument in arguments]
    only = [] if options.program else [f"--test_filter={item.nodeid}"]
    return ["bazel", "test", *gpu, target, *only, *extra]


def _own_settings(item: pytest.Item, options: Options) -> Iterator[str]:
    """Each option of disttest that was given, as `name` or `name=value`."""
    plan, implied = item.stash.get(PLAN, None), dict(options.from_variables)
    implied |= item.stash.get(NARROWED, {})
    for option in OPTIONS:
        value = implied.get(option.name, item.config.getoption(PLUGIN_PREFIX + option.name))
        if value is None or option.name in _OWN_LEFT_OUT:
            continue
        if option.metavar is None:
            if value != option.is_negated:
                yield option.name
            continue
        values = list(dict.fromkeys(value)) if isinstance(value, list) else [value]
        in_plan = getattr(plan and plan.spec, _FIELD_BY_OPTION.get(option.name, ""), None)
        for each in [in_plan] if in_plan in values else values:
            text = str(each).removesuffix(".0") if isinstance(each, float) else each
            yield f"{option.name}={text}"


def _other_arguments(config: pytest.Config) -> list[str]:
    """Those for pytest, its plugins, the conftests and absl that may bear on a test's result."""
    arguments = list(map(str, config.invocation_params.args))
    # From the end, since an option before a path may have that path as its value.
    arguments.reverse()
    for path in config.getoption("file_or_dir", None) or ():
        if path in arguments:
            arguments.remove(path)
    arguments.reverse()

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(*_PYTEST_SWITCHES_LEFT_OUT.split(), action="count")
    parser.add_argument(*_PYTEST_VALUES_LEFT_OUT.split())
    parser.add_argument("-p", action="append", default=[])
    for option in OPTIONS:
        action = "store" if option.metavar else "store_true"
        parser.add_argument(PLUGIN_PREFIX + option.name, action=action)
    try:
        known, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError:
        return arguments  # Such as a plugin's short option, run together with one of pytest's.
    return [*(f"-p{name}" for name in known.p if name not in _PLUGINS_LEFT_OUT), *rest]
