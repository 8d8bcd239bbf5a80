"""What the controller, the zygote and the ranks say to each other about imports."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping


@dataclasses.dataclass(frozen=True)
class Import:
    """The zygote's order to load parts of torch for later ranks. They meet any failure."""

    modules: tuple[str, ...]
    variables: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class LibraryImport:
    """An import of an installed module by the user's code, and the order to repeat it."""

    module: str
    changes: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The variables that had been set, or removed, since the importing process began."""
    search_path: tuple[str, ...] = ()

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


@dataclasses.dataclass(frozen=True)
class Imports:
    """What a rank has imported in one step."""

    torch_modules: tuple[str, ...] = ()
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By package, like the rest."""
    seconds_before_fork: Mapping[str, float] = dataclasses.field(default_factory=dict)
    taken: tuple[str, ...] = ()
    """The packages that it found already imported."""
    unsuited: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Why one of those is not what the rank's own import would have given."""
