"""Measures a dry run of one FSDP2 and tensor-parallel step: its time, CPU time and peak memory."""

import argparse
import contextlib
import resource
import shutil
import tempfile
import threading
from pathlib import Path

import psutil
from processes import DISTTEST, PROGRAMS, run

# Each sample takes a core for some hundredths of a second.
SAMPLE_INTERVAL = 2.0


def weigh_until(done: threading.Event, samples: list[float]) -> None:
    """The PSS of all descendants, in MiB. It stops none of them, so that the time stays true."""
    while not done.wait(SAMPLE_INTERVAL):
        total = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        samples.append(total / 2**20)


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(size: int, has_conftest: bool, has_bug: bool) -> str:
    done, samples, before = threading.Event(), [0.0], cpu_seconds()
    scale = threading.Thread(target=weigh_until, args=(done, samples))
    with tempfile.TemporaryDirectory() as folder:
        test = shutil.copy(PROGRAMS / "sharded_step.py", folder)
        if has_conftest:
            Path(folder, "conftest.py").touch()
        command = (*DISTTEST, test, "--backend=dry_run", f"--world-size={size}")
        variables = {"RANK_WITHOUT_BACKWARD": size - 3} if has_bug else {}
        scale.start()
        try:
            seconds = run(command, variables, exit_codes=(int(has_bug),))
        finally:
            done.set()
            scale.join()
    cpu = cpu_seconds() - before
    return (
        f"{size} ranks: {seconds:.1f} s, {cpu:.1f} s of CPU ({cpu / size:.3f} s a rank), "
        f"{max(samples):.0f} MiB at the peak"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1024], help="multiples of 8")
    parser.add_argument("--conftest", action="store_true", help="put one beside the test")
    parser.add_argument("--bug", action="store_true", help="have one rank skip its backward pass")
    given = parser.parse_args()
    for each in given.sizes:
        print(measure(each, given.conftest, given.bug), flush=True)
