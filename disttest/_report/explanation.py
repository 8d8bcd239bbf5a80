"""Lays a failed verdict out as one of pytest's own failure representations."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import pytest
from _pytest._code.code import ExceptionChainRepr, ReprFileLocation, ReprTracebackNative

from disttest._diagnosis import states
from disttest._diagnosis.causes import Cause
from disttest._diagnosis.verdict import Verdict

_MOST_TRACEBACKS = 3
_MOST_CONSEQUENCES = 8


class Explanation:
    def __init__(self, config: pytest.Config, verdict: Verdict) -> None:
        self._config = config
        self._chain: list[Any] = []
        first, *others = verdict.causes
        single_process = verdict.rules.single_process
        self.headline = first.headline(single_process)
        self._site = first.site
        self.add([self.headline])
        rows = first.rows or verdict.rows
        if len(rows) > 1 or (rows and rows[0].call):
            self.add(["", *states.render(rows)])
        self._add_evidence(first)
        independent = [cause for cause in others if not cause.is_consequence]
        for index, cause in enumerate(independent, 1):
            self.add(["", f"Also: {cause.headline(single_process)}"])
            if index < _MOST_TRACEBACKS:
                self._add_evidence(cause)
        following = [cause.headline(single_process) for cause in others if cause.is_consequence]
        self._add_list("Consequences:", following[:_MOST_CONSEQUENCES])
        self._add_list("What to try:", first.suggestions)

    def add(self, lines: Sequence[str]) -> None:
        if lines:
            self._chain.append((ReprTracebackNative([f"{line}\n" for line in lines]), None, None))

    def representation(self) -> ExceptionChainRepr:
        """Its last link gives the line of the short summary, and JUnit's message."""
        crash = ReprFileLocation(*(self._site or ("", 0)), self.headline)
        return ExceptionChainRepr([*self._chain[:-1], (self._chain[-1][0], crash, None)])

    def _add_list(self, title: str, entries: Sequence[str]) -> None:
        if entries:
            self.add(["", title, *(f"  - {entry}" for entry in entries)])

    def _add_evidence(self, cause: Cause) -> None:
        if cause.raised is not None and cause.raised.report is not None:
            longrepr = self._config.hook.pytest_report_from_serializable(
                config=self._config, data=copy.deepcopy(cause.raised.report)
            ).longrepr
            if isinstance(longrepr, ExceptionChainRepr):
                self._chain.extend(longrepr.chain)
            else:
                self.add(["", *str(longrepr).splitlines()])
        if cause.details:
            self.add(["", *cause.details])
