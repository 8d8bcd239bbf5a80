"""The script or command of `disttest run`."""

from __future__ import annotations

import json
from typing import NamedTuple

OPTION = "--disttest-program"
"""The hidden option that carries it to each process of the run."""


class Program(NamedTuple):
    """What `disttest run` runs as its one test."""

    arguments: list[str]
    """A script's own, or the whole of a command."""
    script: str | None = None
    """The file. None for a command, which starts its own ranks."""
    module: str | None = None
    """The script's name, if it was given with -m."""

    @classmethod
    def parse(cls, text: str) -> Program:
        return cls(*json.loads(text))

    @property
    def as_option(self) -> str:
        return f"{OPTION}={json.dumps(self)}"

    @property
    def as_typed(self) -> list[str]:
        """The end of the command line."""
        start = ["-m", self.module] if self.module else [self.script or "--"]
        return [*start, *self.arguments]
