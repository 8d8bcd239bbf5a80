"""Injects random faults beside healthy tests, with every core loaded, and checks each verdict."""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import processes
import psutil
from processes import DISTTEST, PROGRAMS
from programs.chaos_plan import KINDS_BY_FAULT, Trial, trials

from disttest._platform.processes import adopt_orphans


@contextlib.contextmanager
def cores_loaded() -> Iterator[None]:
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    hogs = [subprocess.Popen([sys.executable, "-c", spin]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def mistake(trial: Trial, case: ElementTree.Element | None) -> str | None:
    if case is None:
        return "wrong verdict"
    problems = [child for child in case if child.tag in ("failure", "error", "skipped")]
    if trial.fault is None:
        return "false alarm" if problems else None
    if [problem.tag for problem in problems] != ["failure"]:
        return "wrong verdict"
    line = problems[0].get("message", "")
    if not line.startswith(f"rank {trial.rank}: "):
        return "wrong rank"
    lacks_own_line = "chaos_suite.py:" not in line and trial.fault != "sigkill"
    if lacks_own_line or "site-packages" in line:
        return "wrong line"
    return None if re.match(rf"rank \d+: {KINDS_BY_FAULT[trial.fault]}\b", line) else "wrong kind"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=500)
    options = parser.parse_args()
    adopt_orphans()
    with tempfile.NamedTemporaryFile() as xml, tempfile.TemporaryDirectory() as folder:
        (packages := Path(folder, "site-packages")).mkdir()
        shutil.copy(PROGRAMS / "chaos_library.py", packages / "installed_library.py")
        command = (
            *DISTTEST,
            PROGRAMS / "chaos_suite.py",
            f"--junitxml={xml.name}",
            f"-opythonpath={packages}",
        )
        with cores_loaded():
            variables = {"SEED": options.seed, "FAULTS": options.faults}
            seconds = processes.run(command, variables, exit_codes=(0, 1))
        found = ElementTree.parse(xml.name).iter("testcase")
        cases = {int(re.findall(r"\d+", case.get("name", ""))[0]): case for case in found}
    counts = dict.fromkeys(
        ("wrong verdict", "wrong rank", "wrong kind", "wrong line", "false alarm"), 0
    )
    for trial in trials(options.seed, options.faults):
        case = cases.get(trial.number)
        if name := mistake(trial, case):
            counts[name] += 1
            print(f"{name}: {trial}\n{'' if case is None else ''.join(case.itertext())}\n")
    orphans = psutil.Process().children(recursive=True)
    for orphan in orphans:
        orphan.kill()
    counts["orphan"] = len(orphans)
    print(
        f"{options.faults} faults and as many healthy tests, seed {options.seed}, {seconds:.0f} s"
    )
    print(", ".join(f"{name}: {count}" for name, count in counts.items()))
    sys.exit(any(counts.values()))


if __name__ == "__main__":
    main()
