"""Everything that the supervisor knows about files: what to watch, and what has changed."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from disttest._launcher.watch import messages
from disttest._launcher.watch.file_events import FileEvents
from disttest._launcher.watch.files import Change, HeldFiles, ProjectFiles
from disttest._launcher.watch.sources import remove_doubtful_bytecode
from disttest._launcher.watch.triggers import Triggers


class Changes:
    """The project's files and the held ones, with the events on both."""

    def __init__(self, wake: int, arguments: Sequence[str], workspace: Path | None) -> None:
        self._shown_from = os.path.join(os.path.realpath(workspace or os.getcwd()), "")
        self._project, self._held, self._triggers = ProjectFiles(), HeldFiles(), Triggers()
        self._project_events, self._held_events = FileEvents(wake), FileEvents(wake)
        self._scratch: Path | None = None
        self._sources: set[bytes] = set()
        self._sources_read = 0
        self._server_began_ns = self._run_began_ns = 0
        # pytest will say where the tests are, unless a broken setting keeps it from starting.
        self._project.add_folder(os.getcwd())
        for path in (Path(each.partition("::")[0]).absolute() for each in arguments):
            if os.path.exists(path):
                self._add_with_parents(path, Path.cwd())

    def server_starting(self) -> None:
        self._held, self._scratch, self._server_began_ns = HeldFiles(), None, time.time_ns()

    def server_started(self, started: messages.Started) -> None:
        self._scratch = started.scratch
        self._project.add_folder(str(started.root))
        for path in started.test_paths:
            self._add_with_parents(path, started.root)
            if path.is_dir():
                self._project.add_folder(str(path), with_subfolders=True)

    def server_lost(self) -> None:
        self._scratch = None

    def hold(self, files: Iterable[str]) -> None:
        self._held.add(files, self._server_began_ns)

    def run_starting(self) -> int:
        """Returns the time, for comparison with those of files."""
        self._triggers.begin_run()
        self._project.forget_lost_folders()
        self._sources, self._sources_read, self._run_began_ns = set(), 0, time.time_ns()
        if self._scratch is not None:
            messages.source_list(self._scratch).unlink(missing_ok=True)
        return self._run_began_ns

    def run_ended(self) -> tuple[list[str], list[str]]:
        """What the run wrote last must not be taken for a change that came after it."""
        changed, held = self._take(True, list(self._project.folders), ())
        new = filter(os.path.exists, self._triggers.after_run())
        return [*changed, *map(self._shown, new)], held

    def take(self, is_running: bool, everywhere: bool = False) -> tuple[list[str], list[str]]:
        """The names of the files that call for a run, and of those that call for a new server."""
        project, held = self._project_events.take(), self._held_events.take()
        if everywhere:
            return self._take(is_running, list(self._project.folders), list(self._held.folders))
        return self._take(is_running, project, held)

    def take_outputs(self) -> list[str]:
        outputs, self._triggers.new_outputs = self._triggers.new_outputs, []
        return list(map(self._shown, outputs))

    def close(self) -> None:
        self._project_events.close()
        self._held_events.close()

    def _take(
        self, is_running: bool, project: Iterable[str], held: Iterable[str]
    ) -> tuple[list[str], list[str]]:
        changes = (self._new_sources() if is_running else []) + self._project.changes(project)
        spoiled = self._held.changed(held)
        for path in (*spoiled, *(each.path for each in changes if not each.is_new)):
            remove_doubtful_bytecode(path)  # Also for the programs that tests start.
        triggers = self._triggers
        changed = triggers.during_run(changes) if is_running else triggers.while_idle(changes)
        self._project_events.watch(self._project.folders)
        self._held_events.watch(self._held.folders)
        return list(map(self._shown, changed)), list(map(self._shown, spoiled))

    def _new_sources(self) -> list[Change]:
        if self._scratch is None:
            return []
        with contextlib.suppress(OSError), messages.source_list(self._scratch).open("rb") as file:
            file.seek(self._sources_read)
            whole = file.read().rpartition(b"\0")[0]
            self._sources_read += len(whole) + bool(whole)
            new = set(filter(None, whole.split(b"\0"))) - self._sources
            self._sources |= new
            # Those in the run's temporary folder are the tests' work.
            temporary = os.path.join(os.path.realpath(self._scratch), "")
            paths = (os.path.realpath(os.fsdecode(each)) for each in new)
            return [
                change
                for path in paths
                if not path.startswith(temporary)
                for change in self._project.add_source(path, self._run_began_ns)
            ]
        return []

    def _add_with_parents(self, path: Path, root: Path) -> None:
        """A conftest.py may appear in any of them. Under Bazel, a file is a link to its source."""
        for folder in (path, *path.parents):
            if folder.is_dir() and (folder.is_relative_to(root) or folder in (path, path.parent)):
                self._project.add_folder(str(folder))
        if path.is_file():
            self._project.add_folder(os.path.dirname(os.path.realpath(path)))

    def _shown(self, path: str) -> str:
        return os.path.realpath(path).removeprefix(self._shown_from)
