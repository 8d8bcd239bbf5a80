"""A frozen dataclass that is quick to define.

`dataclass(frozen=True)` compiles six methods for each class. For the classes that a run imports,
that takes a tenth as long as importing torch.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, TypeVar, dataclass_transform

from disttest import _bytecode

_Class = TypeVar("_Class")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: type[_Class]) -> type[_Class]:
    """Like `dataclass(frozen=True)`, except that only the type checker refuses an assignment."""
    with _bytecode.cached():
        made: Any = dataclasses.dataclass(cls, repr=False, eq=False)
    fields = dataclasses.fields(made)
    key = operator.attrgetter("__class__", *(each.name for each in fields if each.compare))

    def equals(self: object, other: object) -> Any:
        return key(self) == key(other) if type(other) is type(self) else NotImplemented

    def show(self: object) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    made.__eq__, made.__hash__, made.__repr__ = equals, lambda self: hash(key(self)), show
    return cls
