"""Lays a failed verdict out as one of pytest's own failure representations."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import pytest

from disttest import _checks
from disttest._diagnosis import failures
from disttest._diagnosis.verdict import Verdict
from disttest._evidence import tables
from disttest._evidence.finding import NOT_CHECKED, Finding
from disttest._platform import pytest_private

_MOST_TRACEBACKS = 3
_MOST_CONSEQUENCES = 8
# A plugin's verdict and a missed exit code go by these names, though nothing was raised.
_LIKE_EXCEPTIONS = ("AssertionError", "Failed")


class Explanation:
    """The text of one failure, from its first line to its entry in the manual."""

    def __init__(self, config: pytest.Config, verdict: Verdict) -> None:
        self._config = config
        self._verdict = verdict
        self._parts: list[object] = []
        first, *others = verdict.causes
        self.add([verdict.headline])
        rows = first.rows or verdict.rows
        if len(rows) > 1 or (rows and rows[0].call):
            self.add(["", *tables.render(rows, verdict.rules.nodes)])
        self._add_evidence(first)
        independent = [cause for cause in others if not cause.is_consequence]
        for index, cause in enumerate(independent, 1):
            self.add(["", f"Also: {cause.headline(verdict.rules)}"])
            if index < _MOST_TRACEBACKS:
                self._add_evidence(cause)
        following = [cause for cause in others if cause.is_consequence][:_MOST_CONSEQUENCES]
        self._add_list("Consequences:", [cause.headline(verdict.rules) for cause in following])
        self._add_list("Not checked:", [each.summary for each in verdict.not_checked])
        suggestions = first.error.recovery_suggestions() if first.error else ()
        self._add_list("What to try:", first.advice or suggestions)
        self.add(["", _manual_line(first)])

    def add(self, lines: Sequence[str]) -> None:
        self._parts.append("\n".join(lines))

    def representation(self) -> Any:
        site = self._verdict.causes[0].site
        path, line = (site.path, site.line) if site else ("", 0)
        return pytest_private.failure_representation(self._parts, path, line, str(self._parts[0]))

    def _add_list(self, title: str, entries: Sequence[str]) -> None:
        if entries:
            self.add(["", title, *(f"  - {entry}" for entry in entries)])

    def _add_evidence(self, cause: Finding) -> None:
        if cause.details and cause.has_details_first:
            self.add(["", *cause.details])
        if cause.traceback is not None:
            report = self._config.hook.pytest_report_from_serializable(
                config=self._config, data=copy.deepcopy(cause.traceback)
            )
            is_traceback = hasattr(report.longrepr, "chain")
            self._parts.append(report.longrepr if is_traceback else f"\n{report.longrepr}")
        if cause.details and not cause.has_details_first:
            self.add(["", *cause.details])


def _manual_line(cause: Finding) -> str:
    """Names the entry for the cause, and the one thing in it that the report has not said."""
    is_raised = isinstance(cause, failures.Exceptions) or cause.kind in _LIKE_EXCEPTIONS
    entry = "exceptions" if is_raised else cause.kind.lower()
    line = f"Manual: docs/findings.md#{entry} in disttest's repository"
    if is_raised or isinstance(cause, failures.Died) or _checks.refusal_to_allow([cause.kind]):
        return line
    is_advised = cause.kind == NOT_CHECKED
    return line if is_advised else f"{line}; if this is intended, use --allow {cause.kind}"
