"""Decides whether a failed job is worth starting again."""

from disttest.errors import DistributedError


def should_restart(error: BaseException) -> bool:
    return DistributedError.from_exception(error).is_retryable()
