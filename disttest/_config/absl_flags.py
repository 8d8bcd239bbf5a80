"""Gives absl the flags that are neither the launcher's nor pytest's."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pytest

GIVEN = pytest.StashKey[tuple[str, ...]]()
"""Those on the command line."""


def parse(arguments: Sequence[str], temporary_folder: Path | None = None) -> list[str]:
    """Returns the arguments that no imported module defines."""
    from absl import flags

    unknown: list[str] = flags.FLAGS(["disttest", *arguments], known_only=True)[1:]
    if temporary_folder and "test_tmpdir" in flags.FLAGS:
        # absl names a test's folder after the test alone, and empties it first.
        flags.FLAGS.set_default("test_tmpdir", str(temporary_folder))
    return unknown
