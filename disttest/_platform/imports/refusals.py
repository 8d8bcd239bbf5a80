"""The packages that each process must import for itself, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path

VARIABLE = "DISTTEST_IMPORT_IN_RANKS"


@dataclasses.dataclass(frozen=True)
class Refusals:
    """A folder with a file for each such package, so that a rank can add one and then crash."""

    folder: Path

    @classmethod
    def in_scratch(cls, root: Path) -> Refusals:
        return cls(root / "refused-imports")

    def add(self, package: str, reason: str) -> None:
        """The reason goes on from the package's name, such as "starts a thread"."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(exist_ok=True)
            with (self.folder / package).open("x", encoding="utf-8", errors="replace") as file:
                file.write(reason)

    def read(self) -> dict[str, str]:
        named = filter(None, map(str.strip, os.environ.get(VARIABLE, "").split(",")))
        reasons = dict.fromkeys(named, f"is named in {VARIABLE}")
        with contextlib.suppress(OSError):
            reasons |= {file.name: file.read_text("utf-8") for file in self.folder.iterdir()}
        return reasons
