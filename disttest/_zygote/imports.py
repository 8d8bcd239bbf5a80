"""Imports that are paid once, in a process that must stay fit to fork."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping

from disttest._config import environment

_NEEDED_BY_EVERY_RANK = (
    "torch.distributed",
    "numpy.random",
    "pytest",
    "pdb",  # pytest imports these two on first use.
    "encodings.unicode_escape",
    "disttest._rank.session",
    "disttest.errors._classify",
)


class PreloadError(Exception):
    """The reason why a module cannot be preloaded, with the remedy."""


class _StartsCuda(BaseException):
    """The way out of an import that starts CUDA. The module's `except Exception` lets it by."""


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Collecting garbage slows an import, and makes each fork copy the pages that it visits."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_harness() -> None:
    environment.prepare_for_torch()
    with _without_collections():
        for name in _NEEDED_BY_EVERY_RANK:
            importlib.import_module(name)
        importlib.import_module("disttest._rank.watch.operators").readers()  # torch caches these.


def preload(modules: Iterable[str]) -> None:
    from disttest._platform.torch_private import cuda_forbidden

    for name in modules:
        try:
            with _without_collections(), cuda_forbidden(_StartsCuda):
                importlib.import_module(name)
        except _StartsCuda:
            raise PreloadError(
                f"cannot preload {name}: it starts CUDA when it is imported, and a process that "
                "has done so cannot fork ranks. Take it out of `preload`, or move its CUDA calls "
                "into a function"
            ) from None
        except (Exception, SystemExit) as error:
            cause = "".join(traceback.format_exception_only(error)).strip()
            raise PreloadError(
                f"cannot preload {name}: {cause}. Give the name of a module that is installed, "
                "on PYTHONPATH or in the target's deps"
            ) from None


def import_if_possible(modules: Iterable[str], variables: Mapping[str, str]) -> None:
    """Imports with the controller's variables, since some modules read them."""
    from disttest._platform.torch_private import cuda_forbidden

    own_variables = dict(os.environ)
    environment.replace_variables(variables)
    with _without_collections(), cuda_forbidden(_StartsCuda), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in modules:
            with contextlib.suppress(BaseException):
                importlib.import_module(name)
    environment.replace_variables(own_variables)
