"""What a failed run leaves on disk: each rank's log, and one HTML page."""

from __future__ import annotations

import collections
import itertools
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from disttest._diagnosis.verdict import Verdict
from disttest._evidence import wording
from disttest._evidence.records import RankRecord
from disttest._report import page

DEFAULT_FOLDER = "disttest-report"
_RUN_NAME = re.compile(r"\d{8}-\d{6}-\w{8}")
_RUNS_KEPT = 5
_MOST_FOLDED_LOGS = 64


class Artifacts:
    """The files that a run leaves for its failed tests."""

    def __init__(self, root: Path, is_private: bool) -> None:
        """Unless `root` belongs to this run alone, the run gets a folder of its own in it."""
        self._root = root
        self._folder = root if is_private else None
        self._sections: list[object] = []

    @property
    def page_path(self) -> Path | None:
        return self._folder / "report.html" if self._folder and self._sections else None

    def save(self, nodeid: str, verdict: Verdict, report: str) -> Path:
        """Returns the folder of the test's logs."""
        self._folder = self._folder or self._new_run_folder()
        name = re.sub(r"[^\w.-]+", "_", nodeid.rpartition("::")[2], flags=re.A).strip("_")[:80]
        folder = self._folder / f"{len(self._sections) + 1}-{name}"
        folder.mkdir(parents=True, exist_ok=True)
        self._sections.append(page.section(nodeid, verdict, report))
        logs = _folded_logs(verdict) if verdict.rules.is_dry_run else _logs(verdict)
        for file_name, log in logs:
            (folder / file_name).write_bytes(log)
        for kept in filter(None, (cause.folder for cause in verdict.causes)):
            shutil.move(kept, folder / kept.name)
        return folder

    def write_page(self) -> None:
        if self.page_path is not None:
            self.page_path.write_text(page.page(self._sections), "utf-8", "backslashreplace")

    def _new_run_folder(self) -> Path:
        if not self._root.exists():
            self._root.mkdir(parents=True, exist_ok=True)
            (self._root / ".gitignore").write_text("*\n", "utf-8")
        runs = sorted(path for path in self._root.iterdir() if _RUN_NAME.fullmatch(path.name))
        # A run without a page may still be going.
        for old in [run for run in runs if (run / "report.html").exists()][: 1 - _RUNS_KEPT]:
            shutil.rmtree(old, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=self._root))
        folder.chmod(self._root.stat().st_mode)
        return folder


def _logs(verdict: Verdict) -> Iterator[tuple[str, bytes]]:
    if verdict.starter is not None and (log := _log(verdict.starter)):
        yield "test.log", log
    yield from ((f"rank-{record.rank}.log", _log(record)) for record in verdict.records)


def _folded_logs(verdict: Verdict) -> Iterator[tuple[str, bytes]]:
    """One for all the ranks that have the same, and none that is empty."""
    alike = collections.defaultdict(list)
    for record in verdict.records:
        has_more = record.stack or any(raised.is_cut for raised in record.raised)
        alike[_log(record) if has_more or not record.log else record.log].append(record.rank)
    for log, (first, *others) in itertools.islice(alike.items(), _MOST_FOLDED_LOGS):
        if log and others:
            title = f"The output of {wording.ranks([first, *others])}:\n"
            yield f"rank-{first}-and-{len(others)}-more.log", title.encode() + log
        elif log:
            yield f"rank-{first}.log", log


def _log(record: RankRecord) -> bytes:
    texts = [
        f"{raised.class_name}: {raised.message}\n"
        for raised in (*record.raised, *record.raised_later)
        if raised.is_cut
    ]
    ending = "".join(f"\n{text}" for text in (*texts, record.stack) if text)
    output = record.output.encode(errors="backslashreplace") if record.log is None else record.log
    return output + ending.encode(errors="backslashreplace")
