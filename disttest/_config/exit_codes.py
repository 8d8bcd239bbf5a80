"""pytest's exit codes, for the processes that end without having imported it."""

import sys

INTERRUPTED = 2
INTERNAL_ERROR = 3
USAGE_ERROR = 4


def refuse(reason: object) -> int:
    print(f"disttest: error: {reason}", file=sys.stderr, flush=True)
    return USAGE_ERROR
