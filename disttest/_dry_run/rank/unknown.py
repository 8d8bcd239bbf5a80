"""The stand-in for a number that a rank would have received."""

from __future__ import annotations

import dis
import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from disttest._dry_run.messages import UNKNOWN_VALUE

__tracebackhide__ = True

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_UNARY = ("neg", "pos", "abs", "invert", "round", "floor", "ceil", "trunc", "copy", "deepcopy")
_DECISIONS = ("bool", "complex", "hash", "array", "reduce_ex", "divmod")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PERCENT = next(
    bytes([each.opcode, each.arg or 0]) for each in dis.Bytecode("a % b") if each.argrepr == "%"
)


class UnknownValue:
    """A number that can be printed, kept and computed with, but that can decide nothing.

    It is no subclass of float, whose value C code would read without asking.
    """

    __slots__ = ("_give_up", "_kind")

    def __init__(self, kind: type, give_up: Callable[[], NoReturn]) -> None:
        self._kind = kind
        self._give_up = give_up

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return _named_subclass(int if self._kind is bool else self._kind)

    def __repr__(self) -> str:
        return f"<{UNKNOWN_VALUE}>"

    def __format__(self, specification: str) -> str:
        return repr(self)


@functools.cache
def _named_subclass(kind: type) -> type:
    """An error that names the class must still show that the value was unknown."""
    return type(UNKNOWN_VALUE, (kind,), {})


def _decide(value: UnknownValue, *_: Any, **__: Any) -> NoReturn:
    value._give_up()


def _convert(shown: float, value: UnknownValue) -> float:
    """A format with `%`, as in a call of logging, asks for a plain number too."""
    caller = sys._getframe(2)
    if caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2] != _PERCENT:
        value._give_up()
    return shown


def _stay_unknown(value: UnknownValue, *_: Any) -> UnknownValue:
    return value


def _compute(value: UnknownValue, other: object) -> UnknownValue:
    if not isinstance(other, numbers.Number):
        value._give_up()
    return UnknownValue(float, value._give_up) if isinstance(other, float) else value


for _names, _method in (
    ((*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)), _compute),
    (_UNARY, _stay_unknown),
    (("float",), lambda value: _convert(math.nan, value)),
    (("int", "index"), lambda value: _convert(0, value)),
    ((*_DECISIONS, *_COMPARISONS), _decide),
):
    for _name in _names:
        setattr(UnknownValue, f"__{_name}__", _method)
