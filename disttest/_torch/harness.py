"""The module of torch's own multi-process test cases."""

from __future__ import annotations

import sys
from typing import Any

from disttest._torch import hooks


def module() -> Any:
    """None unless a test file has imported it."""
    return sys.modules.get(hooks.START_PROCESSES.target.partition(":")[0])


def skip_reason(exit_code: object) -> str | None:
    """What that exit code of a rank means to torch's test cases, if it means a skip."""
    skips = module().TEST_SKIPS.values()
    return next((skip.message for skip in skips if skip.exit_code == exit_code), None)
