"""Everything that the supervisor knows about files: what to watch, and what has changed."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from disttest._launcher.watch import messages
from disttest._launcher.watch.file_events import FileEvents
from disttest._launcher.watch.files import (
    Change,
    DataFiles,
    HeldFiles,
    ProjectFiles,
    is_skipped_name,
)
from disttest._launcher.watch.sources import FileUses, Use, remove_doubtful_bytecode
from disttest._launcher.watch.triggers import Triggers


class Changes:
    """The project's files and the held ones, with the events on both."""

    def __init__(self, wake: int, arguments: Sequence[str], workspace: Path | None) -> None:
        self._shown_from = os.path.join(os.path.realpath(workspace or os.getcwd()), "")
        self._project, self._held, self._triggers = ProjectFiles(), HeldFiles(), Triggers()
        self._project_events, self._held_events = FileEvents(wake), FileEvents(wake)
        self._data = DataFiles()
        self._held_data: set[str] = set()
        self._libraries_own: set[str] = set()
        """Files that a library writes at import. Each restart would call for another."""
        self._removed_imports: set[str] = set()
        self._roots = {self._shown_from}
        self._uses: FileUses | None = None
        self._server_began_ns = self._run_began_ns = 0
        # pytest will say where the tests are, unless a broken setting keeps it from starting.
        self._project.add_folder(os.getcwd())
        for path in (Path(each.partition("::")[0]).absolute() for each in arguments):
            if os.path.exists(path):
                self._add_with_parents(path, Path.cwd())

    def server_starting(self, scratch: Path) -> None:
        self._held, self._held_data, self._uses = HeldFiles(), set(), FileUses(scratch)
        self._server_began_ns = self._run_began_ns = time.time_ns()

    def server_started(self, started: messages.Started) -> None:
        self._held.add(started.held, self._server_began_ns)
        self._roots.add(os.path.join(os.path.realpath(started.root), ""))
        self._project.add_folder(str(started.root))
        for path in started.test_paths:
            self._add_with_parents(path, started.root)
            if path.is_dir():
                self._project.add_folder(str(path), with_subfolders=True)

    def server_lost(self) -> None:
        self._read_uses()  # The remedy may be in one of the files that it has read.
        self._uses = None

    def run_starting(self) -> None:
        self._triggers.begin_run()
        self._project.forget_lost_folders()
        self._run_began_ns = self._uses.begin_run() if self._uses else time.time_ns()

    def run_ended(self) -> tuple[list[str], list[str]]:
        """What the run wrote last must not be taken for a change that came after it."""
        changed, held = self._take(True, None, ())
        new = filter(os.path.exists, self._triggers.after_run())
        return [*changed, *map(self._shown, new)], held

    def take(self, is_running: bool, everywhere: bool = False) -> tuple[list[str], list[str]]:
        """The names of the files that call for a run, and of those that call for a new server."""
        project, held = self._project_events.take(), self._held_events.take()
        return self._take(is_running, *((None, None) if everywhere else (project, held)))

    def take_removed_imports(self) -> set[str]:
        """The modules that a changed file no longer names in an import statement."""
        removed, self._removed_imports = self._removed_imports, set()
        return removed

    def take_outputs(self) -> list[str]:
        outputs, self._triggers.new_outputs = self._triggers.new_outputs, []
        return list(map(self._shown, outputs))

    def close(self) -> None:
        self._project_events.close()
        self._held_events.close()

    def _take(
        self, is_running: bool, project: Collection[str] | None, held: Collection[str] | None
    ) -> tuple[list[str], list[str]]:
        """Looks in those folders. None stands for all."""
        changes = self._project.changes(list(self._project.folders) if project is None else project)
        changes += self._data.changes(self._data.folders if project is None else project)
        changes += self._read_uses()  # Afterwards, since a write is noted before it is made.
        changes = [each for each in changes if each.path not in self._libraries_own]
        self._removed_imports.update(*(each.removed_imports for each in changes))
        spoiled = self._held.changed(self._held.folders if held is None else held)
        for path in (*spoiled, *(each.path for each in changes if not each.is_new)):
            remove_doubtful_bytecode(path)  # Also for the programs that tests start.
        triggers = self._triggers
        changed = triggers.during_run(changes) if is_running else triggers.while_idle(changes)
        changed = list(dict.fromkeys(changed))
        steering = self._held_data.union(each.path for each in changes if each.may_steer_imports)
        spoiled += filter(steering.__contains__, changed)
        self._project_events.watch({*self._project.folders, *self._data.folders})
        self._held_events.watch(self._held.folders)
        return list(map(self._shown, changed)), list(map(self._shown, spoiled))

    def _read_uses(self) -> list[Change]:
        """Returns those of the files that may have changed since they were read."""
        changes = []
        own_folder = self._uses and os.path.realpath(self._uses.folder)
        for use, file in self._uses.take() if self._uses else ():
            path = os.path.realpath(file)
            is_python = file.endswith(".py")  # Some are read, and run, as settings.
            if path in self._libraries_own or (own_folder and path.startswith(own_folder)):
                continue
            if use is Use.WRITTEN_AT_IMPORT:
                self._libraries_own.add(path)
            elif use is Use.HOLDS_MODULE or (use is Use.HOLDS_DATA and is_python):
                self._held.add([file], self._server_began_ns)
            elif use is Use.WRITTEN:
                self._triggers.note_output(path)
            elif use is Use.IMPORTED or (is_python and self._is_projects(path)):
                changes += self._project.add_source(path, self._run_began_ns)
            elif use is Use.HOLDS_DATA or self._is_projects(path):
                changes += self._data.add(path, self._run_began_ns)
                self._held_data.update([path] if use is Use.HOLDS_DATA else [])
        return changes

    def _is_projects(self, path: str) -> bool:
        inside = (path.removeprefix(root) for root in self._roots if path.startswith(root))
        return any(not any(map(is_skipped_name, each.split(os.sep)[:-1])) for each in inside)

    def _add_with_parents(self, path: Path, root: Path) -> None:
        """A conftest.py may appear in any of them. Under Bazel, a file is a link to its source."""
        for folder in (path, *path.parents):
            if folder.is_dir() and (folder.is_relative_to(root) or folder in (path, path.parent)):
                self._project.add_folder(str(folder))
        if path.is_file():
            self._project.add_folder(os.path.dirname(os.path.realpath(path)))

    def _shown(self, path: str) -> str:
        return os.path.realpath(path).removeprefix(self._shown_from)
