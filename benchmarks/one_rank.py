"""Measures --same-as-one-rank: its false alarms, the planted bugs that it finds, and its cost."""

import argparse
import concurrent.futures
import contextlib
import json
import re
import resource
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import processes
import psutil
from programs import parallel_jobs

SUITE = processes.PROGRAMS / "parallel_suite.py"
OPTION = "--same-as-one-rank"
BATCH, SIDE_BY_SIDE = 30, 2
# It has 10.3 million parameters.
LARGE = {"data": "ddp", "width": 400, "layers": 8, "steps": 10}


def run_batch(batch: list[tuple[int, dict]]) -> list[tuple[dict, str]]:
    """Each job with its failure's first line, which is empty if it was compared and passed."""
    with tempfile.TemporaryDirectory() as folder:
        listed, results = Path(folder, "jobs.json"), Path(folder, "results.xml")
        listed.write_text(json.dumps(batch), "utf-8")
        # Some of the bugs would else be found before the comparison.
        options = (OPTION, "--allow=ReplicaMismatch", f"--junitxml={results}")
        variables = {"JOBS": listed, "PYTHONHASHSEED": 0}  # All ranks then share one import.
        processes.run((*processes.DISTTEST, *options, SUITE), variables, exit_codes=(0, 1))
        cases = list(ElementTree.parse(results).iter("testcase"))
    assert len(cases) == len(batch)
    lines = []
    for case in cases:
        size, job = batch[int(re.search(r"job(\d+)", case.attrib["name"])[1])]
        messages = [each.get("message", "") for each in case if each.tag != "properties"]
        if case.find("properties/property[@name='disttest_same_as_one_rank']") is None:
            messages.append("not compared")
        lines.append((job | {"size": size}, "\n".join(messages).partition("\n")[0]))
    return lines


def first_lines(jobs: list[tuple[int, dict]]) -> Iterator[tuple[dict, str]]:
    batches = (jobs[start : start + BATCH] for start in range(0, len(jobs), BATCH))
    with concurrent.futures.ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
        for lines in threads.map(run_batch, batches):
            yield from lines


def false_alarms(count: int, seed: int) -> bool:
    """A job whose round-off hides everything is rightly NotChecked, and is counted apart."""
    alarms = unchecked = 0
    for done, (job, line) in enumerate(first_lines(parallel_jobs.correct(count, seed)), 1):
        if line:
            is_blind = "NotChecked" in line and "the round-off is so large" in line
            alarms, unchecked = alarms + (not is_blind), unchecked + is_blind
            print(f"{job}: {line}")
        if done % BATCH == 0 or done == count:
            print(f"{done} correct jobs: {alarms} false alarms, {unchecked} NotChecked", flush=True)
    return not alarms


def bugs(precision: str, seed: int) -> bool:
    caught = named = 0
    for job, line in first_lines(parallel_jobs.planted(precision, seed)):
        is_caught = "TrainingMismatch" in line
        is_named = is_caught and bool(re.search(parallel_jobs.BUGS[job["bug"]][-1], line))
        caught, named = caught + is_caught, named + is_named
        mark = "named" if is_named else "MISNAMED" if is_caught else "MISSED"
        print(f"{mark} {job['bug']}: {line or 'passed'}")
    count = len(parallel_jobs.BUGS)
    print(f"{precision}: {caught} of {count} bugs caught, {named} named rightly", flush=True)
    return caught >= count * (1 if precision == "float32" else 0.9) and named >= 0.9 * caught


def memory_in_use(scratch: Path) -> float:
    """The PSS of this process's descendants and the size of their temporary files, in MiB."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    with contextlib.suppress(OSError):
        total += sum(each.stat().st_size for each in scratch.rglob("*"))
    return total / 2**20


def measure(listed: Path, options: tuple[str, ...]) -> tuple[float, float, float]:
    """Seconds, seconds of CPU, and the peak of memory."""
    before, peak = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), 0.0
    command = (*processes.DISTTEST, *options, SUITE)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        seconds = threads.submit(processes.run, command, {"JOBS": listed, "TMPDIR": listed.parent})
        while concurrent.futures.wait([seconds], timeout=0.5).not_done:
            peak = max(peak, memory_in_use(listed.parent))
    return seconds.result(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, peak


def cost(repeats: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        (listed := Path(folder, "jobs.json")).write_text(json.dumps([(2, LARGE)]), "utf-8")
        rounds = [(measure(listed, ()), measure(listed, (OPTION,))) for _ in range(repeats)]
    plain, compared = (
        [statistics.median(column) for column in zip(*side, strict=True)]
        for side in zip(*rounds, strict=True)
    )
    for name, (seconds, cpu, memory) in (("plain", plain), ("compared", compared)):
        print(f"{name}: {seconds:.1f} s, {cpu:.1f} s of CPU, {memory:.0f} MiB")
    return compared[0] <= 5 * plain[0] and compared[2] - plain[2] < 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["correct", "bugs", "cost"])
    parser.add_argument("--correct", type=int, default=300, help="how many correct jobs")
    parser.add_argument("--repeats", type=int, default=3, help="of the cost")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    parts = {
        "correct": lambda: [false_alarms(options.correct, options.seed)],
        "bugs": lambda: [bugs(each, options.seed) for each in ("float32", "bfloat16")],
        "cost": lambda: [cost(options.repeats)],
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(parts)}")
    met = [each for name in options.parts for each in parts[name]()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
