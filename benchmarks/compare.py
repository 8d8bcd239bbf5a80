"""Runs the same 60 small tests under each harness, in turns, and prints medians and ratios."""

import argparse
import dataclasses
import html
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import processes
from processes import DISTTEST, PROGRAMS

TESTS = 60
SAMPLE = 2


@dataclasses.dataclass(frozen=True)
class Harness:
    name: str
    command: Callable[[int], Sequence[object]]
    is_sampled: bool = False
    """It starts new processes for each test, so a sample is run, and scaled up."""


def _script(name: str) -> Callable[[int], Sequence[object]]:
    return lambda _: (sys.executable, PROGRAMS / name)


def torchrun(size: int, program: Path = PROGRAMS / "with_pytest.py") -> Sequence[object]:
    launch = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    tests = ("-m", "pytest", program)
    return (sys.executable, *launch, f"--nproc-per-node={size}", *tests)


HARNESSES = (
    Harness("floor", _script("floor.py")),
    Harness(
        "disttest", lambda size: (*DISTTEST, f"--world-size={size}", PROGRAMS / "with_pytest.py")
    ),
    Harness("torchrun -m pytest", torchrun),
    Harness("MultiProcContinuousTest", _script("with_continuous_case.py")),
    Harness("MultiProcessTestCase", _script("with_per_test_case.py"), is_sampled=True),
    Harness("mp.spawn", _script("with_spawn.py"), is_sampled=True),
)
# The least that a second hash seed can cost. It is near the floor only if both cores are free.
_BESIDE = '"$0" -c "import os, torch; os._exit(0)" & "$0" "$1" && wait $!'
TWO_IMPORTS = Harness(
    "floor beside an import", lambda _: ("sh", "-c", _BESIDE, sys.executable, PROGRAMS / "floor.py")
)


def seconds(harness: Harness, size: int) -> float:
    command = harness.command(size)
    if not harness.is_sampled:
        return processes.run(command, {"RANKS": size})
    # unittest exits with 5 when there is no test, since Python 3.12.
    start_up = processes.run(command, {"RANKS": size, "SAMPLE": 0}, exit_codes=(0, 5))
    sample = processes.run(command, {"RANKS": size, "SAMPLE": SAMPLE})
    return start_up + (sample - start_up) / SAMPLE * TESTS


def compare(harnesses: Sequence[Harness], size: int, rounds: int) -> dict[str, float]:
    """Prints one table, and returns the medians."""
    times: dict[str, list[float]] = {harness.name: [] for harness in harnesses}
    for number in range(rounds):
        for harness in harnesses:
            if not (harness.is_sampled and number):
                times[harness.name].append(seconds(harness, size))
    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"\nWorld size {size}{'median':>19}{'range':>15}{'x floor':>9}{'PSS, MiB':>10}")
    for harness in harnesses:
        values, median = times[harness.name], medians[harness.name]
        variables = {"RANKS": size, "SAMPLE": 1 if harness.is_sampled else TESTS}
        memory = processes.run(harness.command(size), variables, weigh=True)
        spread = "scaled" if harness.is_sampled else f"{min(values):.2f}-{max(values):.2f}"
        ratio = median / medians["floor"]
        print(f"{harness.name:<23}{median:>6.2f} s{spread:>15}{ratio:>9.2f}{memory:>10.0f}")
    return medians


def chart(medians: dict[int, dict[str, float]]) -> str:
    """An SVG of the harnesses that ran all the tests."""
    names = [h.name for h in HARNESSES if not h.is_sampled and h.name in medians[min(medians)]]
    scale = 440 / max(row[name] for row in medians.values() for name in names)
    shapes, y = [], 26
    for size, row in medians.items():
        title = f"{TESTS} tests, world size {size}"
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for name in names:
            y += 22
            width, colour = row[name] * scale, "#0969da" if name == "disttest" else "#afb8c1"
            shapes += [
                f'<text x="190" y="{y}" text-anchor="end">{html.escape(name)}</text>',
                f'<rect x="200" y="{y - 13}" width="{width:.0f}" height="17" fill="{colour}"/>',
                f'<text x="{206 + width:.0f}" y="{y}">{row[name]:.1f} s</text>',
            ]
        y += 36
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y - 16}" fill="#1f2328" '
        'font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="#fff"/>\n'
        + "\n".join([*shapes, "</svg>\n"])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world-sizes", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument("--quick", action="store_true", help="only the floors and disttest")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    options = parser.parse_args()
    harnesses = (*HARNESSES[:2], TWO_IMPORTS) if options.quick else HARNESSES
    for harness in HARNESSES[:2]:  # Fills the caches of files and bytecode.
        seconds(harness, 2)
    medians = {size: compare(harnesses, size, options.rounds) for size in options.world_sizes}
    if options.chart:
        options.chart.write_text(chart(medians), encoding="utf-8")


if __name__ == "__main__":
    main()
