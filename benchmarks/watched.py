"""Measures what `disttest run -- COMMAND` costs a command."""

import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from costs import report
from processes import DISTTEST, PROGRAMS, run

import disttest

TRAINER = PROGRAMS.parent.parent / "examples" / "scripts" / "train.py"
WATCH = (*DISTTEST, "run", "--")
WATCH_ANYTHING = (*DISTTEST, "run", "--allow=NotChecked", "--")


def unwatched(command: list[object]) -> float:
    """Tries again if gloo's thread aborts a rank as Python shuts down, which ends it early."""
    while True:
        try:
            return run(command, {})
        except SystemExit as failure:
            if "terminate called without an active exception" not in str(failure):
                raise


def paired(command: list[object], watch: Sequence[str], count: int) -> tuple[float, float]:
    """The medians of the time unwatched, and of the ratio."""
    pairs = [(unwatched(command), run([*watch, *command], {})) for _ in range(count)]
    return statistics.median(a for a, _ in pairs), statistics.median(b / a for a, b in pairs)


def ddp_job() -> str:
    place = ("--master-addr=127.0.0.1", f"--master-port={disttest.free_port()}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place]
    seconds, ratio = paired([*torchrun, TRAINER, "--epochs=25"], WATCH, 25)
    return f"{ratio:.2f} times {seconds:.1f} s"


def without_torch() -> str:
    """The difference between two counts leaves out what disttest's own start costs."""
    loops = {n: f"for i in $(seq {n}); do {sys.executable} -c pass; done" for n in (1, 201)}
    (few, few_ratio), (many, ratio) = (
        paired(["sh", "-c", each], WATCH_ANYTHING, 9) for each in loops.values()
    )
    added = (many * (ratio - 1) - few * (few_ratio - 1)) / 200
    return f"{added * 1000:.1f} ms on top of {(many - few) / 200 * 1000:.1f} ms"


def memory() -> str:
    figures = []
    for calls in (100_000, 1_000_000):
        with tempfile.NamedTemporaryFile() as result:
            variables = {"CALLS": calls, "RESULT": result.name}
            run([*WATCH_ANYTHING, sys.executable, PROGRAMS / "many_calls.py"], variables)
            rank, controller = Path(result.name).read_text().split()
        figures.append(f"{calls:,} calls: {rank} and {controller} MiB")
    return "; ".join(figures)


MEASURES = {
    "ddp": ("200 steps of DDP under torchrun, watched against unwatched", ddp_job),
    "python": ("The start of a Python that never imports torch", without_torch),
    "memory": ("The peak memory of a rank and of the controller", memory),
}

if __name__ == "__main__":
    report(MEASURES, __doc__)
