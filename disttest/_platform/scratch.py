"""The one folder that holds all of a run's temporary files."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from disttest._config.bazel import BazelEnvironment
from disttest._frozen import frozen
from disttest._platform import infrastructure, run_marks

# A Unix socket's path holds 107 bytes, and multiprocessing adds 32 to the temporary folder's.
_LONGEST_TEMPORARY_PATH = 64
_LINK_FOLDERS = ("/tmp", "/dev/shm")
_PREFIX = "disttest-"


@frozen
class Scratch:
    """A run's temporary folder."""

    root: Path

    @classmethod
    def create(cls) -> Scratch:
        """The folder is in use for as long as the calling process lives."""
        remove_abandoned()
        parent = BazelEnvironment.read().tmp_dir
        # Python would pass over a full TMPDIR in silence, and fill another disk.
        infrastructure.require_room(_wanted_parent())
        try:
            scratch = cls(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).absolute())
            run_marks.mark(scratch.root)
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
        run_marks.release(self.root)

    def _links(self) -> list[Path]:
        return [Path(parent, self.root.name) for parent in _LINK_FOLDERS]


def remove_abandoned() -> None:
    """Removes what runs left whose processes were all killed at once, so that none cleaned up."""
    _remove_abandoned_in(wanted := _wanted_parent())
    with contextlib.suppress(OSError):
        if not BazelEnvironment.read().tmp_dir and Path(tempfile.gettempdir()) != wanted:
            _remove_abandoned_in(Path(tempfile.gettempdir()))


def _wanted_parent() -> Path:
    return BazelEnvironment.read().tmp_dir or Path(os.environ.get("TMPDIR") or "/tmp")


def _remove_abandoned_in(parent: Path) -> None:
    for root in _entries(parent, _PREFIX):
        if run_marks.end_if_dead(root):
            _remove_links_into(root.resolve())
            remove_tree(root)


def _remove_links_into(root: Path) -> None:
    """Also those of the runs inside it, such as each run of --watch."""
    for link in (link for parent in _LINK_FOLDERS for link in _entries(Path(parent))):
        with contextlib.suppress(OSError):
            is_short_link = link.readlink().parts[-2:] == (link.name, "tmp")
            if is_short_link and Path(os.path.realpath(link)).is_relative_to(root):
                link.unlink()


def _entries(folder: Path, prefix: str = "") -> list[Path]:
    try:
        return [folder / name for name in os.listdir(folder) if name.startswith(prefix)]
    except OSError:
        return []


def remove_tree(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    if root.exists():  # A test has made some of its folders read-only.
        for parent, folders, _ in os.walk(root):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    with contextlib.suppress(OSError):
                        folder.chmod(stat.S_IRWXU)
        shutil.rmtree(root, ignore_errors=True)
