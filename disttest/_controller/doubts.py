"""Gives a verdict's doubts to Python's warning filters, which pytest has set up for the test."""

from __future__ import annotations

import os
import warnings

from disttest._diagnosis.causes import Doubt
from disttest._report.descriptions import describe
from disttest.errors import CollectiveWarning


def warn(doubt: Doubt) -> None:
    path, line = (doubt.site.path, doubt.site.line) if doubt.site else ("", 0)
    module = os.path.splitext(os.path.basename(path))[0]
    warnings.warn_explicit(describe(doubt, None).summary, CollectiveWarning, path, line, module)


def is_error(doubt: Doubt) -> bool:
    try:
        with warnings.catch_warnings(record=True):
            warn(doubt)
    except CollectiveWarning:
        return True
    return False
