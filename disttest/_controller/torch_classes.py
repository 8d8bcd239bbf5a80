"""Tells torch's own test cases, and the plain ones beside them, without importing torch."""

from __future__ import annotations

import functools
import unittest
from types import ModuleType

import pytest

from disttest._controller.plans import asks_for_ranks
from disttest._platform import reachable_names

_HARNESS = "torch.testing._internal.common_distributed"
_UTILITIES = "torch.testing._internal.common_utils"
_MAKES_GROUP = "init_process_group"
_MINDS_GROUP = frozenset({_MAKES_GROUP, "destroy_process_group", "is_initialized"})


def runs_its_own_ranks(case: object) -> bool:
    return not _bases(case, _HARNESS).isdisjoint(
        {"MultiProcessTestCase", "MultiProcContinuousTest"}
    )


def needs_single_process(item: pytest.Item) -> bool:
    """Its ranks are threads, or it is a plain test of torch's kind that makes its own group."""
    if "MultiThreadedTestCase" in _bases(getattr(item, "cls", None), _HARNESS):
        return True
    if not is_plain_neighbour(item):
        return False
    names = (name for name in reachable_names.of_test(item, set()) if name in _MINDS_GROUP)
    return next(names, None) == _MAKES_GROUP


def is_torchs_test_case(item: pytest.Item) -> bool:
    return "TestCase" in _bases(getattr(item, "cls", None), _UTILITIES)


def is_plain_neighbour(item: pytest.Item) -> bool:
    """Whether it lies beside torch's multi-process classes, and shows no wish for our ranks."""
    module = getattr(item, "module", None)
    return module is not None and _has_torch_classes(module) and not asks_for_ranks(item)


@functools.cache
def _has_torch_classes(module: ModuleType) -> bool:
    members = list(vars(module).values())
    return any(runs_its_own_ranks(each) and issubclass(each, unittest.TestCase) for each in members)


def _bases(case: object, module: str) -> set[str]:
    bases = case.__mro__ if isinstance(case, type) else ()
    return {base.__name__ for base in bases if base.__module__ == module}
