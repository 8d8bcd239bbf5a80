"""Imports that are paid once, in a process that must stay fit to fork."""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any

from disttest import _bytecode
from disttest._config import environment
from disttest._platform.imports import variables
from disttest._platform.imports.hazards import ProcessState
from disttest._protocol.imports import TorchImport

_NEEDED_BY_EVERY_RANK = (
    "torch.distributed",
    "numpy.random",
    "pytest",
    "pdb",  # pytest imports these two on first use.
    "encodings.unicode_escape",
)
_REMEDY = (
    "Take it out of `preload`: installed libraries are then imported as each rank needs them, and "
    "kept for that rank"
)


class PreloadError(Exception):
    """The reason why a module cannot be preloaded, with the remedy."""


class _StartsCuda(BaseException):
    """The way out of an import that starts CUDA. The module's `except Exception` lets it by."""


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Collecting garbage slows an import, and makes each fork copy the pages that it visits."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_harness() -> None:
    """What both the controller and the ranks need."""
    environment.prepare_for_torch()
    with without_collections(), _modules_of_frames_by_name(), _bytecode.cached():
        for name in _NEEDED_BY_EVERY_RANK:
            importlib.import_module(name)

        from disttest._rank import ending

        ending.drop_finalizers()  # They are torch's, and only take its operators out again.


def import_for_ranks() -> None:
    """What the ranks alone need. A zygote imports it while the controller collects the tests."""
    with without_collections(), _bytecode.cached():
        importlib.import_module("disttest._rank.session")

        from disttest._torch import dispatcher, hooks

        hooks.try_all()  # torch caches the lookups.
        dispatcher.group_operators()
    _bytecode.save()


@contextlib.contextmanager
def _modules_of_frames_by_name() -> Iterator[None]:
    """torch asks who defines each of its operators, and `inspect` resolves all modules' paths."""
    original = inspect.getmodule

    def getmodule(thing: object, *args: Any) -> ModuleType | None:
        if isinstance(thing, FrameType):
            return sys.modules.get(thing.f_globals.get("__name__", ""))
        return original(thing, *args)

    vars(inspect)["getmodule"] = getmodule
    try:
        yield
    finally:
        vars(inspect)["getmodule"] = original


def preload(modules: Iterable[str]) -> None:
    for name in modules:
        from disttest._torch import cuda  # Most runs preload nothing, and are spared it.

        state, reads = ProcessState(), _RankVariablesRead()
        try:
            with (
                without_collections(),
                cuda.forbidden(_StartsCuda),
                variables.reads_reported(reads.read),
            ):
                importlib.import_module(name)
        except _StartsCuda:
            raise PreloadError(
                f"cannot preload {name}: it starts CUDA when it is imported, and a process that "
                "has done so cannot fork ranks. Take it out of `preload`, or move its CUDA calls "
                "into a function"
            ) from None
        except (Exception, SystemExit) as error:
            if reads.first is None:
                cause = "".join(traceback.format_exception_only(error)).strip()
                raise PreloadError(
                    f"cannot preload {name}: {cause}. Give the name of a module that is installed, "
                    "on PYTHONPATH or in the target's deps"
                ) from None
        if reads.first is not None:
            raise PreloadError(
                f"cannot preload {name}: {reads.first} when it is imported, before there are "
                f"ranks, so all of them would believe the same. {_REMEDY}"
            )
        if state.has_new_thread():
            raise PreloadError(
                f"cannot preload {name}: it starts a thread when it is imported, which the ranks "
                f"would lack, since a fork copies no threads. {_REMEDY}"
            )


class _RankVariablesRead:
    """The record of the first read of a rank's variable."""

    def __init__(self) -> None:
        self.first: str | None = None

    def read(self, name: str) -> None:
        if self.first is None and variables.is_torchruns(name):
            frames = (frame for frame, _ in traceback.walk_stack(None))
            module = next(frame for frame in frames if frame.f_code.co_name == "<module>")
            self.first = f"{module.f_globals.get('__name__')} reads {name}"


def import_if_possible(order: TorchImport) -> None:
    """Imports with the controller's variables, since some modules read them."""
    from disttest._torch import cuda

    own_variables = dict(os.environ)
    environment.replace_variables(order.variables)
    with without_collections(), cuda.forbidden(_StartsCuda), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in order.modules:
            with contextlib.suppress(BaseException):
                importlib.import_module(name)
    environment.replace_variables(own_variables)
