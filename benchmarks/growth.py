"""Measures how the controller's costs grow with the calls of a test and the tests of a file."""

import statistics
from collections.abc import Callable

from costs import gaps, probe, report

ROUNDS = 9
FAILURES = 8


def long_test() -> str:
    figures = []
    for calls in (100_000, 1_000_000):
        _, (failed, _, started, memory) = probe("fails_after_calls", 2, 1, CALLS=calls)
        figures.append(f"{calls:,} calls: {memory:.0f} MiB, {started - failed:.2f} s")
    return "; ".join(figures)


def unwaited_calls() -> str:
    def seconds(calls: int) -> float:
        before, after = probe("unwaited_calls", 2, 1, CALLS=calls)[1]
        return after - before

    small, large = (statistics.median(map(seconds, [calls] * 3)) for calls in (48_000, 192_000))
    return f"{small:.2f} s for 48,000, and {large / small:.1f} times that for four times as many"


def large_file() -> str:
    def seconds(count: int) -> tuple[float, float]:
        options = (f"--maxfail={FAILURES}", "-p", "benchmarks.programs.collection_clock")
        total, (began, ended, *failures) = probe("fails", count, 2, *options)
        return total - (ended - began), statistics.median(gaps(failures))

    rounds = [(*seconds(60), *seconds(6000)) for _ in range(ROUNDS)]
    run, each, large_run, large_each = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"among 6,000 tests, {large_run / run:.2f} times the {run:.2f} s that they take among 60; "
        f"from one to the next, {large_each / each:.2f} times {each:.2f} s"
    )


MEASURES: dict[str, tuple[str, Callable[[], str]]] = {
    "long": ("The controller's peak memory, and a failure to the next test", long_test),
    "unwaited": ("The controller's CPU time for calls that nothing waits for", unwaited_calls),
    "file": (f"A run of {FAILURES} failures, less the controller's collection", large_file),
}

if __name__ == "__main__":
    report(MEASURES, __doc__)
