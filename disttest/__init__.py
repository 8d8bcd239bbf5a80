"""Test infrastructure for torch.distributed.

Importing this package loads neither torch nor pytest: each name is loaded when it is first used.

PYTEST_DONT_REWRITE, since the launcher imports this package before it starts pytest.
"""

import importlib

TYPE_CHECKING = False  # The command imports this package twice, and typing takes a while.
if TYPE_CHECKING:
    from disttest import errors as errors
    from disttest import faults as faults
    from disttest._config.process_context import World as World
    from disttest._decorators.conditions import clear_cache_before_run as clear_cache_before_run
    from disttest._decorators.conditions import run_on_environment_flag as run_on_environment_flag
    from disttest._decorators.conditions import skip_if_backend_missing as skip_if_backend_missing
    from disttest._decorators.conditions import skip_if_not_enough_gpus as skip_if_not_enough_gpus
    from disttest._decorators.conditions import skip_if_world_too_small as skip_if_world_too_small
    from disttest._decorators.parameters import parameterize as parameterize
    from disttest._decorators.retries import (
        rerun_if_address_is_in_use as rerun_if_address_is_in_use,
    )
    from disttest._decorators.retries import rerun_if_retryable as rerun_if_retryable
    from disttest._decorators.retries import rerun_on_exception as rerun_on_exception
    from disttest._observer.budgets.measure import measure as measure
    from disttest._record.tracking import track as track
    from disttest._testing.case import TestCase as TestCase
    from disttest._testing.case import skip_cuda_leak_check as skip_cuda_leak_check
    from disttest._testing.comparisons import assert_close as assert_close
    from disttest._testing.comparisons import assert_close_loose as assert_close_loose
    from disttest._testing.comparisons import assert_equal as assert_equal
    from disttest._testing.comparisons import assert_equal_in_group as assert_equal_in_group
    from disttest._testing.comparisons import assert_hf_output_close as assert_hf_output_close
    from disttest._testing.comparisons import assert_not_equal as assert_not_equal
    from disttest._testing.comparisons import check_state_dict_equal as check_state_dict_equal
    from disttest._testing.dataloader import DummyDataloader as DummyDataloader
    from disttest._testing.dist_case import DistTestCase as DistTestCase
    from disttest._testing.ports import free_port as free_port
    from disttest._testing.replicas import assert_matches_reference as assert_matches_reference
    from disttest._testing.replicas import assert_replicas_equal as assert_replicas_equal
    from disttest._testing.spawn import spawn as spawn
    from disttest.errors import CollectiveWarning as CollectiveWarning

_NAMES_BY_MODULE = {
    "errors": ("CollectiveWarning",),
    "_config.process_context": ("World",),
    "_decorators.conditions": (
        "clear_cache_before_run",
        "run_on_environment_flag",
        "skip_if_backend_missing",
        "skip_if_not_enough_gpus",
        "skip_if_world_too_small",
    ),
    "_decorators.parameters": ("parameterize",),
    "_decorators.retries": (
        "rerun_if_address_is_in_use",
        "rerun_if_retryable",
        "rerun_on_exception",
    ),
    "_observer.budgets.measure": ("measure",),
    "_record.tracking": ("track",),
    "_testing.case": ("TestCase", "skip_cuda_leak_check"),
    "_testing.comparisons": (
        "assert_close",
        "assert_close_loose",
        "assert_equal",
        "assert_equal_in_group",
        "assert_hf_output_close",
        "assert_not_equal",
        "check_state_dict_equal",
    ),
    "_testing.dataloader": ("DummyDataloader",),
    "_testing.dist_case": ("DistTestCase",),
    "_testing.ports": ("free_port",),
    "_testing.replicas": ("assert_matches_reference", "assert_replicas_equal"),
    "_testing.spawn": ("spawn",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = ["errors", "faults", *_MODULE_BY_NAME]


def _load(name: str) -> object:
    if name in ("errors", "faults"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_MODULE_BY_NAME[name]}"
    try:
        value = getattr(importlib.import_module(module), name)
    except ModuleNotFoundError as error:
        if error.name not in (module, module.rpartition(".")[0]):
            raise
        raise ImportError(
            f"disttest.{name} is not part of //disttest: add @disttest//disttest:testing "
            "(//disttest:testing in its own workspace) to the target's deps"
        ) from None
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker that saw this would accept any name.
    __getattr__ = _load
