"""Replaces functions of the standard library, such as `open`, by ones that behave alike."""

from __future__ import annotations

import builtins
import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from disttest._platform.when_imported import when_imported

_ABILITIES = (
    *(os.supports_dir_fd, os.supports_fd),
    *(os.supports_follow_symlinks, os.supports_effective_ids),
)


class StandIn(functools.partial[Any]):
    """A wrapper that is like a built-in function: no class binds it, and it pickles by name.

    A thread that holds one cannot get to torch through it.
    """

    __name__: str

    def __get__(self, instance: object, owner: object = None) -> StandIn:
        return self

    def __reduce__(self) -> Any:
        return self.__name__


def replace(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> StandIn:
    """The wrapper is given the original, and then the arguments."""
    original = getattr(module, name)
    functools.update_wrapper(stand_in := StandIn(wrapper, original), original)
    stand_in.__module__ = module.__name__
    setattr(module, name, stand_in)
    for able in _ABILITIES:
        if original in able:
            able.add(stand_in)
    return stand_in


def share_open() -> None:
    """Gives `io.open` to the modules that keep it under a name of their own when imported."""

    def give(module: str, name: str) -> None:
        setattr(sys.modules[module], name, io.open)

    def give_numpy() -> None:
        """For savetxt and loadtxt. A NumPy without these private names must not end the rank."""
        with contextlib.suppress(AttributeError):
            sys.modules["numpy.lib._datasource"]._file_openers._file_openers[None] = io.open

    builtins.open = io.open
    when_imported("tarfile", functools.partial(give, "tarfile", "bltn_open"))
    when_imported("bz2", functools.partial(give, "bz2", "_builtin_open"))
    when_imported("numpy.lib._datasource", give_numpy)
