"""What the controller, the zygotes and the ranks say to each other about imports."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from disttest._frozen import frozen

IN_RANKS_VARIABLE = "DISTTEST_IMPORT_IN_RANKS"


@frozen
class TorchImport:
    """The zygote's order to load parts of torch for later ranks. They meet any failure."""

    modules: tuple[str, ...]
    variables: Mapping[str, str]


@frozen
class LibraryImport:
    """An import of an installed module by the user's code, and the order to repeat it."""

    module: str
    changes: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """The variables that had been set, or removed, since the importing process began."""
    search_path: tuple[str, ...] = ()
    stand_ins: frozenset[str] = frozenset()
    """The names in sys.modules that stood for a mock, or for a module of the user's."""
    is_late: bool = False
    """A rank has made it, most likely inside a test, and not the process that lists the tests."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def is_part_of(self, module: str) -> bool:
        return f"{self.module}.".startswith(f"{module}.")


@frozen
class HolderSpec:
    """All that a holder is made from: whose it is, and what it imports."""

    rank: int | None = None
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    inherits_variables: bool = True
    """Whether `variables` adds to the zygote's environment rather than replaces it."""
    phase: int = 0
    """A job that starts again imports again, so each of a test's phases has its own holders."""
    is_shared: bool = False
    """It serves many ranks of a dry run, and so must know none of them."""
    libraries: tuple[LibraryImport, ...] = ()
    refused: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The modules that it must not load, with reasons that go on from their names."""


@frozen
class Hold:
    """The zygote's order to get a holder ready."""

    spec: HolderSpec
    is_complete: bool
    """If not, more libraries may follow, so a holder that has more already is kept."""


@frozen
class Imports:
    """What a rank has imported in one step."""

    torch_modules: tuple[str, ...] = ()
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    """By package."""
    seconds_before_fork: Mapping[str, float] = dataclasses.field(default_factory=dict)
    uses: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    """For each package that its holder had imported, whether it has come to import that."""
    unsuited: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Why a module of its holder's is not what the rank's own import would have given."""


@dataclasses.dataclass
class ImportPlan:
    """What a run has learned about the libraries that its ranks import, each in their order."""

    listed: dict[str, LibraryImport] = dataclasses.field(default_factory=dict)
    """Those that the controller imported while it listed the tests, with the parts of torch."""
    late: dict[int | None, dict[str, LibraryImport]] = dataclasses.field(default_factory=dict)
    """By rank, since not all of them may come to an import."""
    unsuited: dict[str, str] = dataclasses.field(default_factory=dict)

    def add_to(self, spec: HolderSpec, with_late: bool = True) -> HolderSpec:
        named = filter(None, map(str.strip, os.environ.get(IN_RANKS_VARIABLE, "").split(",")))
        refused = dict.fromkeys(named, f"is named in {IN_RANKS_VARIABLE}") | self.unsuited
        late = self.late.get(spec.rank, {}) if with_late else {}
        orders = (*self.listed.values(), *(late[name] for name in late if name not in self.listed))
        libraries = tuple(
            each for each in orders if not any(map(each.is_part_of, ("torch", *refused)))
        )
        return dataclasses.replace(spec, libraries=libraries, refused=refused)
