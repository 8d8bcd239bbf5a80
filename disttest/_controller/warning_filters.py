"""Gives a verdict's warnings to Python's warning filters, which pytest has set up for the test."""

from __future__ import annotations

import os
import warnings

from disttest._evidence.finding import Finding
from disttest.errors import CollectiveWarning


def warn(finding: Finding) -> None:
    path, line = (finding.site.path, finding.site.line) if finding.site else ("", 0)
    module = os.path.splitext(os.path.basename(path))[0]
    warnings.warn_explicit(finding.summary, CollectiveWarning, path, line, module)


def is_error(finding: Finding) -> bool:
    try:
        with warnings.catch_warnings(record=True):
            warn(finding)
    except CollectiveWarning:
        return True
    return False
