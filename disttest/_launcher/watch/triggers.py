"""Decides which changes start a run, so that what the tests write does not start one for ever."""

from __future__ import annotations

from collections.abc import Iterable

from disttest._launcher.watch.files import Change


class Triggers:
    """The memory of what has changed during the last runs."""

    def __init__(self) -> None:
        self.new_outputs: list[str] = []
        """Files that have just been taken for the tests' own. The user should be told."""
        self._outputs: set[str] = set()
        self._written: set[str] = set()
        self._changed_in_run: set[str] = set()
        self._changed_in_last_run: set[str] = set()
        self._last_saw_new_file = False
        self._new_files: list[str] = []

    def begin_run(self) -> None:
        self._changed_in_last_run, self._changed_in_run = self._changed_in_run, set()
        self._last_saw_new_file, self._new_files = bool(self._new_files), []

    def note_output(self, path: str) -> None:
        """For a file that a process of the tests has opened for writing."""
        self._written.add(path)

    def while_idle(self, changes: Iterable[Change]) -> list[str]:
        paths = [change.path for change in changes]
        if paths:
            self._changed_in_run, self._new_files = set(), []
            self._outputs.difference_update(paths)
        return paths

    def during_run(self, changes: Iterable[Change]) -> list[str]:
        """Those for which the run starts over at once."""
        paths = []
        for change in changes:
            path = change.path
            is_written = change.is_data and path in self._written
            if change.has_same_content or is_written or path in self._outputs:
                continue
            if change.is_new and change.is_data:
                self._changed_in_run.add(path)
                self._outputs.add(path)
            elif change.is_new:
                self._new_files.append(path)
            elif change.is_data and path in self._changed_in_last_run:
                self._outputs.add(path)
                self.new_outputs.append(path)
            elif path not in self._new_files:
                self._changed_in_run.add(path)
                paths.append(path)
        return paths

    def after_run(self) -> list[str]:
        """Python files that appeared during the run. Twice in a row, they are the tests' work."""
        return [] if self._last_saw_new_file else list(self._new_files)
