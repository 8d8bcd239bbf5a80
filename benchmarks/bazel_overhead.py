"""Measures what Bazel adds to one uncached target, beyond the same run from the command.

    python benchmarks/bazel_overhead.py [--rounds N]

Both sides are whole processes on the same interpreter and packages, run in turns, with Bazel's
server already started. The command's side has its bytecode cached, as an installed package has.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).absolute().parent.parent
BAZEL = str(ROOT / "tools" / "bazel")
TARGET = "//suites/point_to_point:point_to_point_gloo_w2"
SOURCE = "suites/point_to_point/point_to_point_test.py"
PACKAGES = ("absl", "coverage", "expecttest", "numpy", "psutil", "pytest", "runfiles", "torch")


def seconds(command: list[str], variables: dict[str, str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr).decode()}")
    return time.perf_counter() - start


def measure(rounds: int, scratch: str) -> dict[str, list[float]]:
    output_base = subprocess.check_output([BAZEL, "info", "output_base"], cwd=ROOT, text=True)
    external = Path(output_base.strip(), "external")
    path = os.pathsep.join(f"{external}/locked_{name}/site-packages" for name in PACKAGES)
    python = str(external / "locked_python" / "env" / "bin" / "python3")
    sides = {
        "bazel test": ([BAZEL, "test", "--nocache_test_results", TARGET], {}),
        "command": (
            [python, "-m", "disttest", SOURCE, f"--junitxml={scratch}/junit.xml"],
            {"PYTHONPATH": path},
        ),
    }
    times = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, (command, variables) in sides.items():
            times[name].append(seconds(command, variables))
    # The first round fetches, analyses and fills the caches.
    return {name: values[1:] for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        times = measure(rounds, scratch)
    times["difference"] = [under - bare for under, bare in zip(*times.values(), strict=True)]
    print(f"{TARGET}, {rounds} rounds on {os.cpu_count()} cores")
    for name, values in times.items():
        median, low, high = statistics.median(values), min(values), max(values)
        print(f"{name:<11} median {median:5.2f} s   range {low:.2f} to {high:.2f} s")


if __name__ == "__main__":
    main()
