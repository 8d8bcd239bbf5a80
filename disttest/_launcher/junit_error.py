"""Writes an error into the JUnit XML that was asked for, when pytest has not got to do so."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from disttest._platform import pytest_private


def write(for_pytest: Sequence[str], message: str, keep_results: bool) -> None:
    """With `keep_results` the file is this run's, and gets the error only if it shows none."""
    if not (given := pytest_private.junit_option(for_pytest)):
        return
    path = Path(os.path.expanduser(os.path.expandvars(given)))
    suites = ElementTree.Element("testsuites")
    if keep_results:
        with contextlib.suppress(OSError, ElementTree.ParseError):
            suites = ElementTree.parse(path).getroot()
    if any(element.tag in ("error", "failure") for element in suites.iter()):
        return
    suite = ElementTree.SubElement(suites, "testsuite", name="disttest", tests="1", errors="1")
    case = ElementTree.SubElement(suite, "testcase", classname="disttest", name="session")
    ElementTree.SubElement(case, "error", message=message).text = message
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(suites).write(path, encoding="utf-8")
