"""Finds and writes the user's own copy of a file, where a test may see only Bazel's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from disttest._config.bazel import BazelEnvironment

_USE_BAZEL_RUN = "under Bazel, accept with `bazel run TARGET -- --accept`"


def locate(path: Path) -> Path:
    """Where `path`, which need not exist yet, is kept in the source tree."""
    path = path.absolute()
    runfiles = next((folder for folder in path.parents if folder.suffix == ".runfiles"), None)
    if runfiles is None:
        return path.resolve()
    bazel = BazelEnvironment.read()
    repository, *inside = path.relative_to(runfiles).parts
    if bazel.workspace_dir is None:
        raise RuntimeError(f"cannot accept: the source of {path} is not known; {_USE_BAZEL_RUN}")
    if bazel.workspace_name not in (None, repository) or inside[0] == "external":
        raise RuntimeError(f"cannot accept: {path} belongs to another repository; accept it there")
    return bazel.workspace_dir.joinpath(*inside).resolve()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other ranks and runs from editing the file. Its folder is locked: it is replaced."""
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def write(path: Path, content: bytes) -> None:
    """All or nothing, since a rank is killed the moment that a peer fails."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
