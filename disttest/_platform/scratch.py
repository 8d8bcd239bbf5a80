"""The one folder that holds all of a run's temporary files."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import stat
import tempfile
from pathlib import Path

from disttest._config.bazel import BazelEnvironment
from disttest._platform import infrastructure

# A Unix socket's path holds 107 bytes, and multiprocessing adds 32 to the temporary folder's.
_LONGEST_TEMPORARY_PATH = 64


@dataclasses.dataclass(frozen=True)
class Scratch:
    """A run's temporary folder."""

    root: Path

    @classmethod
    def create(cls) -> Scratch:
        parent = BazelEnvironment.read().tmp_dir
        # Python would pass over a full TMPDIR in silence, and fill another disk.
        infrastructure.require_room(parent or Path(os.environ.get("TMPDIR") or "/tmp"))
        try:
            scratch = cls(Path(tempfile.mkdtemp(prefix="disttest-", dir=parent)).absolute())
            (scratch.root / "tmp").mkdir()
        except OSError as error:
            raise infrastructure.InfrastructureFailure.of(
                error, "make a temporary folder"
            ) from None
        return scratch

    def make_temporary_folder(self) -> Path:
        """The TMPDIR of the ranks: a short link to it, if its path is too long for sockets."""
        folder = self.root / "tmp"
        if len(os.fsencode(folder)) > _LONGEST_TEMPORARY_PATH:
            for link in self._links():
                with contextlib.suppress(OSError):
                    if not link.is_symlink():  # Another zygote of the run may have made it.
                        link.symlink_to(folder)
                    if link.readlink() == folder:
                        return link
        return folder

    def remove(self) -> None:
        for link in self._links():
            with contextlib.suppress(OSError):
                if link.readlink() == self.root / "tmp":
                    link.unlink()
        remove_tree(self.root)

    def _links(self) -> list[Path]:
        return [Path(parent, self.root.name) for parent in ("/tmp", "/dev/shm")]


def remove_tree(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if root.exists():  # A test has made some of its folders read-only.
        for parent, folders, _ in os.walk(root):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    with contextlib.suppress(OSError):
                        folder.chmod(stat.S_IRWXU)
        shutil.rmtree(root, ignore_errors=True)
