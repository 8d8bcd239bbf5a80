"""Measures what one more test, a failure, a deadlock and the checks on collectives cost."""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import processes
from processes import DISTTEST, PROGRAMS

ROUNDS = 5


def probe(
    test: str, count: int, size: int, *options: str, **more: int
) -> tuple[float, list[float]]:
    """Runs that many copies of one test, and returns the seconds and the tests' readings."""
    with tempfile.NamedTemporaryFile() as readings:
        command = (*DISTTEST, f"--world-size={size}", PROGRAMS / "probes.py", *options)
        variables = {"COUNT": count, "READINGS": readings.name, "PROBE": test, **more}
        fails = test.startswith(("fails", "deadlocks"))
        seconds = processes.run(command, variables, exit_codes=(int(fails),))
        return seconds, list(map(float, Path(readings.name).read_text("utf-8").split()))


def gaps(moments: list[float]) -> list[float]:
    return [later - earlier for earlier, later in itertools.pairwise(moments)]


def one_more_test() -> str:
    counts = (1, 600, 6000)
    runs = [[probe("empty", count, 2)[0] for count in counts] for _ in range(ROUNDS)]
    one, *others = map(statistics.median, zip(*runs, strict=True))
    return ", ".join(
        f"{(seconds - one) / (count - 1) * 1000:.2f} ms at {count} tests"
        for count, seconds in zip(counts[1:], others, strict=True)
    )


def _start_to_start(test: str, count: int) -> str:
    seconds = gaps(probe(test, count, 4)[1])
    return f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"


def checks_on_collectives() -> str:
    ratios = []
    for _ in range(3 * ROUNDS):
        watched, unwatched = (
            statistics.median(gaps(probe("many_collectives", 6, 2, *options)[1]))
            for options in ((), ("--no-diagnosis",))
        )
        ratios.append(watched / unwatched)
    return _quartiles(ratios)


def checks_on_steps(test: str) -> str:
    ratios = []
    for _ in range(ROUNDS + 2):
        watched, unwatched = (
            statistics.median(gaps(probe(test, 5, 2, *options)[1])[::2])
            for options in ((), ("--no-diagnosis",))
        )
        ratios.append(watched / unwatched)
    return _quartiles(ratios)


def checks_on_training() -> str:
    ratios = []
    for _ in range(ROUNDS):
        watched, unwatched = (
            statistics.median(gaps(probe("large_model_steps", 1, 2, *options)[1]))
            for options in ((), ("--no-diagnosis",))
        )
        ratios.append(watched / unwatched)
    return _quartiles(ratios)


def memory_of_training() -> str:
    readings = probe("many_steps", 1, 2, "--case-timeout=900", STEPS=50_000)[1]
    return "rank {0:.0f} and {2:.0f} MiB, controller {1:.0f} and {3:.0f} MiB".format(*readings)


def sanitizer() -> str:
    command = (*DISTTEST, PROGRAMS.parent.parent / "examples" / "training")
    runs = [
        [processes.run((*command, *each), {}) for each in (["--sanitize"], [])]
        for _ in range(ROUNDS)
    ]
    return _quartiles([sanitized / plain for sanitized, plain in runs])


def _quartiles(ratios: list[float]) -> str:
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.2f} times the time without (quartiles {low:.2f} and {high:.2f})"


def thirty_two_ranks() -> str:
    command = (*DISTTEST, "--world-size=32", PROGRAMS / "with_pytest.py")
    seconds, memory = (processes.run(command, {"RANKS": 32}, weigh=on) for on in (False, True))
    return f"{seconds:.1f} s, {memory:.0f} MiB"


def lazy_imports() -> str:
    return "; ".join(
        f"{test}: {', '.join(f'{count:.0f}' for count in probe(test, 3, 2)[1])}"
        for test in ("ddp", "fsdp2")
    )


MEASURES: dict[str, tuple[str, Callable[[], str]]] = {
    "test": ("One more test, world size 2", one_more_test),
    "failure": ("A failure to the next test, 4 ranks", lambda: _start_to_start("fails", 21)),
    "deadlock": ("A deadlock to the next test", lambda: _start_to_start("deadlocks", 11)),
    "checks": ("1,000 all_reduces with the checks", checks_on_collectives),
    "ddp": ("DDP steps with the checks", lambda: checks_on_steps("ddp_steps")),
    "flight": (
        "Steps with a call in flight",
        lambda: checks_on_steps("steps_with_a_call_in_flight"),
    ),
    "training": ("CPU time of a step with 10 million parameters", checks_on_training),
    "memory": ("Peak memory after 10,000 and 50,000 steps", memory_of_training),
    "sanitize": ("examples/training with --sanitize", sanitizer),
    "scale": ("60 tests at world size 32", thirty_two_ranks),
    "imports": ("Modules that a rank imports itself, in 3 gangs", lazy_imports),
}


def report(measures: Mapping[str, tuple[str, Callable[[], str]]], description: str) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    for name in parser.parse_args().only:
        title, measure = measures[name]
        print(f"{title}: {measure()}", flush=True)


if __name__ == "__main__":
    report(MEASURES, __doc__)
