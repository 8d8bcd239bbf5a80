"""Measures a rerun under --watch, and failures in a file that imports transformers."""

import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import costs
import processes
from compare import torchrun
from processes import DISTTEST, PROGRAMS

WITH_TRANSFORMERS = PROGRAMS / "with_transformers.py"


@contextlib.contextmanager
def watching(program: Path) -> Iterator[Callable[[], float]]:
    """Gives a function that edits the file, and returns the seconds until the verdict."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(PROGRAMS / "bodies.py", folder)
        path = Path(shutil.copy(program, folder))
        watch = subprocess.Popen(
            [*DISTTEST, "--watch", path.name],
            cwd=folder,
            env=processes.environment({"RANKS": 2}),
            stdout=subprocess.PIPE,
            text=True,
        )

        def await_verdict() -> None:
            assert watch.stdout is not None
            verdict = next(line for line in watch.stdout if "Waiting for changes" in line)
            if "the run passed" not in verdict:
                raise SystemExit(verdict)

        def rerun() -> float:
            start = time.perf_counter()
            with path.open("a", encoding="utf-8") as file:
                file.write("# An edit.\n")
            await_verdict()
            return time.perf_counter() - start

        try:
            await_verdict()
            rerun()  # This one waits for the imports that follow the first run.
            yield rerun
        finally:
            watch.terminate()
            watch.wait()


def in_turns(first: Callable[[], float], second: Callable[[], float], rounds: int) -> str:
    pairs = [(first(), second()) for _ in range(rounds)]
    one, other = map(statistics.median, zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles(a / b for a, b in pairs)
    return f"{one:.2f} s against {other:.2f} s; ratio {ratio:.2f} (quartiles {low:.2f}, {high:.2f})"


def small_tests() -> str:
    # Python's own shutdown is left out, since it takes long once torch is loaded.
    bare = (sys.executable, "-c", "import os, torch; os._exit(0)")
    with watching(PROGRAMS / "with_pytest.py") as rerun:
        return in_turns(rerun, lambda: processes.run(bare, {}), 15)


def one_test() -> str:
    with watching(WITH_TRANSFORMERS) as rerun:
        return in_turns(lambda: processes.run(torchrun(2, WITH_TRANSFORMERS), {}), rerun, 5)


def six_failures() -> str:
    def run(code: int) -> float:
        variables = {"COUNT": 6, "FAILS": code}
        return processes.run((*DISTTEST, WITH_TRANSFORMERS), variables, exit_codes=(code,))

    return in_turns(lambda: run(1), lambda: run(0), 5)


MEASURES: dict[str, tuple[str, Callable[[], str]]] = {
    "small": ("A rerun of 60 tests, against import torch", small_tests),
    "one": ("torchrun on one test with transformers, against a rerun", one_test),
    "failures": ("Six failures with transformers, against the same six passing", six_failures),
}

if __name__ == "__main__":
    costs.report(MEASURES, __doc__)
