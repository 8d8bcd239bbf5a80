"""Test infrastructure for torch.distributed.

Importing this package loads neither torch nor pytest: each name is loaded when it is first used.
"""

import importlib
from typing import TYPE_CHECKING

from disttest import errors as errors
from disttest._context import World as World

if TYPE_CHECKING:
    from disttest._testing.case import TestCase as TestCase
    from disttest._testing.dist_case import DistTestCase as DistTestCase

_NAMES_BY_MODULE = {
    "_testing.case": ("TestCase",),
    "_testing.dist_case": ("DistTestCase",),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = ["World", "errors", *_MODULE_BY_NAME]


def _load(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = f"{__name__}.{_MODULE_BY_NAME[name]}"
    try:
        value = getattr(importlib.import_module(module), name)
    except ModuleNotFoundError as error:
        if error.name not in (module, f"{__name__}._testing"):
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
