"""One place in torch that disttest relies on, and what happens when it is not there."""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, ParamSpec, TypeVar

import torch

from disttest._protocol.events import BlindSpot, Observation

_P = ParamSpec("_P")
_R = TypeVar("_R")
_API_CHANGED = (AttributeError, ImportError, LookupError, RuntimeError, TypeError, ValueError)
_REMEDY = "Use a version of torch that disttest supports, or a newer disttest"


def on_problem() -> None:
    """Called when a row first fails. An observer may put its own function here."""


class Feature(enum.Enum):
    """A part of disttest, other than the checks, that needs hooks."""

    DRY_RUN = "dry_run"
    NCCL_SIM = "nccl_sim"
    TORCH_CASES = "torch's own test cases"
    MEASURE = "the peak of memory"
    COMPARISONS = "the buffers of two runs"
    HANG_REPORTS = "deadlocks"
    """Without it a hang still fails, but at the timeout."""
    COMFORT = "speed and detail"
    """No verdict depends on it."""


class NotChecked(Exception):
    """The failure of a test that cannot run without a hook which this torch lacks."""

    __module__ = "builtins"  # So that a traceback shows the kind alone.


@dataclasses.dataclass(eq=False)
class Hook:
    """One row of the table. Any failure to use it is recorded, and none is raised to a test."""

    target: str
    """`module:attribute.attribute`."""
    needed_for: Observation | Feature
    since: str | None = None
    """The first version of torch that has it, if an older one is supported."""
    until: str | None = None
    """The first version that no longer has it."""
    is_late: bool = False
    """It is tried at its first use: it is an instance's, or its module is slow to import."""
    problem: str | None = None

    @property
    def name(self) -> str:
        return self.target.replace(":", ".").rpartition(".")[2]

    @functools.cached_property
    def value(self) -> Any:
        """The target as it was when first asked for, and so not a test's mock."""
        return self.get()

    def get(self) -> Any:
        """The target as it is now."""
        return self.of(self._owner())

    def of(self, instance: object) -> Any:
        """The target's attribute, on another object."""
        return self._attempt(getattr, instance, self.name)

    def is_present(self) -> bool:
        vars(self).pop("value", None)
        return self.guard(False)(lambda: self.value is not None)()

    def set(self, value: object) -> None:
        """Replaces the target, if it is there."""
        if self.is_present():
            self.guard(None)(setattr)(self._owner(), self.name, value)

    def wrap(self, make_wrapper: Callable[[Any], Any]) -> CodeType | None:
        """Replaces the target with `make_wrapper(target)`, and returns the wrapper's code."""
        if not self.is_present():
            return None
        wrapper = make_wrapper(self.value)
        # pybind11 tells by this name that a subclass's method leads back to the C++ one.
        code: CodeType = wrapper.__code__.replace(co_name=self.name)
        wrapper.__code__, wrapper.__name__ = code, self.name
        hide_from_compiler(code)
        self.set(wrapper)
        return code

    def guard(self, default: object) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
        """A decorator for a function that uses the target. It gives `default` if torch differs."""

        def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
            def guarded(*args: _P.args, **kwargs: _P.kwargs) -> Any:
                try:
                    return self._attempt(function, *args, **kwargs)
                except _API_CHANGED:
                    return default

            return guarded

        return decorate

    def blind_spot(self) -> BlindSpot | None:
        if self.problem is None or not isinstance(self.needed_for, Observation):
            return None
        return BlindSpot(self.needed_for, self.problem, _REMEDY)

    def require(self) -> None:
        if self.problem is not None:
            what = self.needed_for.value if isinstance(self.needed_for, Feature) else "the calls"
            raise NotChecked(f"could not check {what}: {self.problem}. {_REMEDY}")

    def _owner(self) -> Any:
        module, _, path = self.target.partition(":")
        top = sys.modules.get(module) or self._attempt(importlib.import_module, module)
        return self._attempt(functools.reduce, getattr, path.split(".")[:-1], top)

    def _attempt(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except _API_CHANGED as error:
            is_early = self.since and torch.__version__ < self.since
            if not (is_early or (self.until and torch.__version__ >= self.until)):
                name, cause = self.target.replace(":", "."), str(error).partition("\n")[0]
                own = f"cannot use {name} in torch {torch.__version__} ({cause})"
                # An error that passes through several rows is the innermost one's.
                innermost = vars(error).setdefault("hook_problem", own)
                if self.problem is None:
                    self.problem = innermost
                    on_problem()
            raise


def problem_of(error: Exception) -> str:
    """The error in words. If it came of a row, they name what this torch lacks."""
    return str(vars(error).get("hook_problem") or repr(error))


# These three are here, and not with the other rows, since `wrap` needs them.
_EVAL_FRAME = "torch:_C._dynamo.eval_frame"
FRAME_ACTION = Hook(f"{_EVAL_FRAME}._FrameAction", Feature.COMFORT)
FRAME_STRATEGY = Hook(f"{_EVAL_FRAME}._FrameExecStrategy", Feature.COMFORT)
SET_STRATEGY = Hook(f"{_EVAL_FRAME}.set_code_exec_strategy", Feature.COMFORT)


@SET_STRATEGY.guard(None)
def hide_from_compiler(code: CodeType) -> None:
    """After a graph break, torch.compile would otherwise trace this code and all that it calls."""
    skip = FRAME_ACTION.value.SKIP
    SET_STRATEGY.value(code, FRAME_STRATEGY.value(skip, skip))
