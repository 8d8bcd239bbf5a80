"""Turns a rank's reports into plain data of a size that a terminal can take."""

from __future__ import annotations

from typing import Any

import pytest

from disttest._protocol.events import SerializedReport

LONGEST_LINE = 2000
MOST_LINES = 200
_PYTESTS_OWN = frozenset({"location", "keywords", "sections"})
_PLAIN_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


def serialize(config: pytest.Config, report: pytest.TestReport | pytest.CollectReport) -> Any:
    data: SerializedReport = config.hook.pytest_report_to_serializable(config=config, report=report)
    # The controller may not be able to import the classes of what tests and plugins attach.
    plain = {name: value if name in _PYTESTS_OWN else _plain(value) for name, value in data.items()}
    if plain.get("longrepr") is not None:
        plain["longrepr"] = _shortened(plain["longrepr"])
    return plain


def is_huge(message: str) -> bool:
    """Whether a report may have cut it. pytest puts the class and a margin before each line."""
    lines = message.splitlines()
    return len(lines) > MOST_LINES // 2 or any(len(line) > LONGEST_LINE // 2 for line in lines)


def _plain(value: object) -> object:
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, dict):
        return {_plain(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return str(value)


def _shortened(value: object) -> object:
    if isinstance(value, str):
        return "\n".join(_shortened_lines(value.split("\n")))
    if isinstance(value, dict):
        return {
            key: _shortened_entry(each) if key == "lines" else _shortened(each)
            for key, each in value.items()
        }
    if isinstance(value, list | tuple):
        return type(value)(map(_shortened, value))
    return value


def _shortened_entry(lines: list[str]) -> list[str]:
    """The lines of one frame: its source, which stays, and after that the message."""
    start = next((at for at, line in enumerate(lines) if line.startswith("E ")), 0)
    message = _shortened_lines(lines[start:], cuts_lines=False)
    return [str(_shortened(line)) for line in (*lines[:start], *message)]


def _shortened_lines(lines: list[str], cuts_lines: bool = True) -> list[str]:
    if (left_out := len(lines) - MOST_LINES) > 1:
        half = MOST_LINES // 2
        lines = [*lines[:half], f"[{left_out} lines left out; the log has them]", *lines[-half:]]
    return list(map(_shortened_line, lines)) if cuts_lines else lines


def _shortened_line(line: str) -> str:
    if (left_out := len(line) - LONGEST_LINE) <= 0:
        return line
    half = LONGEST_LINE // 2
    return f"{line[:half]} [{left_out} characters left out; the log has them] {line[-half:]}"
