"""Tells torch's own test cases from other classes, without importing torch."""

from __future__ import annotations

_HARNESS = "torch.testing._internal.common_distributed"


def _harness_bases(case: object) -> set[str]:
    bases = case.__mro__ if isinstance(case, type) else ()
    return {base.__name__ for base in bases if base.__module__ == _HARNESS}


def runs_its_own_ranks(case: object) -> bool:
    return not _harness_bases(case).isdisjoint({"MultiProcessTestCase", "MultiProcContinuousTest"})


def needs_single_process(case: object) -> bool:
    """Its ranks are threads."""
    return "MultiThreadedTestCase" in _harness_bases(case)
