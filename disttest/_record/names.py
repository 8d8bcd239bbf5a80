"""Names for the modules that a program calls, and for their parameters."""

from __future__ import annotations

import weakref

import torch
from torch.nn import Module

from disttest._platform.modules import unwrapped_modules


class Names:
    """The paths of modules within their models. Those of a second model start with its class."""

    def __init__(self) -> None:
        self._parents: dict[int, list[weakref.ref[Module]]] = {}
        self._paths: dict[int, tuple[weakref.ref[Module], str]] = {}
        self._models = 0
        self._shapes: dict[str, list[torch.Size]] = {}

    def note_child(self, parent: Module, child: Module | None) -> None:
        """A model itself may never be called, as under Lightning."""
        self._parents.setdefault(id(child), []).append(weakref.ref(parent))

    def path(self, module: Module) -> str:
        """Empty for the first model, and else with a dot at its end."""
        if self._known(module) is None:
            top = self._top(module)
            if (prefix := self._known(top)) is None:
                self._models += (is_model := next(top.parameters(), None) is not None)
                number = f"#{self._models}" if is_model else ""
                inner = [each for path, each in unwrapped_modules(top, "") if not path][-1]
                prefix = "" if number == "#1" else f"{type(inner).__name__}{number}."
                if (known := self._known(inner)) is not None:  # A model that has been wrapped.
                    prefix, self._models = known, self._models - is_model
            for path, each in unwrapped_modules(top, prefix):
                if self._known(each) is None:
                    self._paths[id(each)] = weakref.ref(each), path
        return self._known(module) or ""

    def parameters(self) -> dict[int, str]:
        """By id. A tied one has its first name."""
        names: dict[int, str] = {}
        taken: set[str] = set()
        for reference, path in self._paths.values():
            module = reference()
            for name, each in module.named_parameters(recurse=False) if module is not None else ():
                if id(each) not in names:
                    name = path + name
                    while name in taken:
                        name += "'"
                    names[id(each)] = name
                    taken.add(name)
        return names

    def for_shape(self, name: str, shape: torch.Size) -> str:
        """A parameter that has been replaced by one of another shape is a new one."""
        if shape not in (shapes := self._shapes.setdefault(name, [])):
            shapes.append(shape)
        return f"{name}#{at + 1}" if (at := shapes.index(shape)) else name

    def _known(self, module: Module) -> str | None:
        reference, path = self._paths.get(id(module), (None, None))
        return path if reference is not None and reference() is module else None

    def _top(self, module: Module) -> Module:
        for reference in self._parents.get(id(module), ()):
            parent = reference()
            if parent is not None and any(each is module for each in parent.children()):
                return self._top(parent)
        return module
