"""The command that runs one failed test again."""

from __future__ import annotations

import os
import shlex

import pytest

from disttest._config import backend_names, process_context
from disttest._config.bazel import BazelEnvironment
from disttest._config.options import DEFAULT_TIMEOUT, PLUGIN_PREFIX, Options
from disttest._controller.plans import PLAN
from disttest._controller.pool import ABSL_FLAGS


def rerun_command(item: pytest.Item, options: Options, bazel: BazelEnvironment) -> str:
    config, plan = item.config, item.stash.get(PLAN, None)
    settings: dict[str, object] = {}
    if options.seed != process_context.DEFAULT_SEED:
        settings["seed"] = options.seed
    switches = {"sanitize": options.sanitize, "seed-per-rank": options.seed_per_rank}
    if bazel.target is not None:
        extra = [f"--test_arg=--{name}={value}" for name, value in settings.items()]
        extra += [f"--test_arg=--{name}" for name, is_on in switches.items() if is_on]
        gpu = ["--config=gpu"] if plan and backend_names.uses_gpus(plan.spec.backend) else []
        return shlex.join(
            ["bazel", "test", *gpu, bazel.target, f"--test_filter={item.nodeid}", *extra]
        )
    if options.backends:
        settings["backend"] = plan.spec.backend if plan else options.backends[0]
    if options.world_sizes:
        settings["world-size"] = plan.spec.size if plan else options.world_sizes[0]
    if options.case_timeout != DEFAULT_TIMEOUT:
        settings["case-timeout"] = f"{options.case_timeout:g}"
    is_launcher = config.pluginmanager.has_plugin(process_context.LAUNCHER_PLUGIN)
    program, prefix = ("disttest", "--") if is_launcher else ("pytest", PLUGIN_PREFIX)
    flags = [f"{prefix}{name}={value}" for name, value in settings.items()]
    switches |= {"single-process": options.single_process, "share-gpu": bool(options.share_gpu)}
    flags += [f"{prefix}{name}" for name, is_on in switches.items() if is_on]
    absl_flags = config.stash.get(ABSL_FLAGS, ())
    test = f"{os.path.relpath(item.path, config.invocation_params.dir)}::"
    return shlex.join([program, *flags, *absl_flags, test + item.nodeid.partition("::")[2]])
