"""Applies a test's rerun decorators to the verdict of its whole gang."""

from __future__ import annotations

from collections.abc import Sequence

from disttest._config.process_context import RetryPolicy
from disttest._diagnosis import divergence, failures, hangs
from disttest._diagnosis.verdict import Verdict
from disttest._evidence.finding import Finding


class Tries:
    """The count of tries under each of a test's policies, innermost first."""

    def __init__(self, policies: Sequence[RetryPolicy]) -> None:
        self._policies = policies
        self._counts = [1] * len(policies)

    @property
    def any_left(self) -> bool:
        return any(map(self._has_tries_left, range(len(self._policies))))

    def might_retry(self, verdict: Verdict) -> bool:
        """Whether the first cause is one to try again after."""
        return self._policy_for(verdict) is not None

    def obstacles(self, verdict: Verdict) -> list[Finding]:
        """The causes that no policy accepts, and that a retry would therefore hide."""
        return [each for each in verdict.independent_causes if not self._accepting(each, verdict)]

    def use_one(self, verdict: Verdict) -> None:
        index = self._policy_for(verdict)
        assert index is not None
        # As with nested calls, the inner decorators count afresh.
        self._counts[: index + 1] = [*[1] * index, self._counts[index] + 1]

    def _policy_for(self, verdict: Verdict) -> int | None:
        if not verdict.failed or verdict.stopper or verdict.xfail_reason is not None:
            return None
        first = _raised_as(verdict.causes[0])
        if isinstance(first, failures.Exceptions) and first.first.when != "call":
            return None
        return next(filter(self._has_tries_left, self._accepting(first, verdict)), None)

    def _accepting(self, cause: Finding, verdict: Verdict) -> Sequence[int]:
        cause = _raised_as(cause)
        if isinstance(cause, failures.Exceptions):
            return cause.first.retry_policies
        if isinstance(cause, divergence.LoneSkip) or not self._policies:
            return ()
        error = cause.error or RuntimeError(cause.headline(verdict.rules))
        return [index for index, policy in enumerate(self._policies) if policy.accepts(error)]

    def _has_tries_left(self, index: int) -> bool:
        most = self._policies[index].max_try
        return most is None or self._counts[index] < most


def _raised_as(cause: Finding) -> Finding:
    return cause.timed_out if isinstance(cause, hangs.LateArrival) else cause
