"""Runs the distributed tests in torch's wheel under its harness and under ours, and compares."""

import argparse
import collections
import sys
import tempfile
from collections.abc import Sequence
from xml.etree import ElementTree

import processes
from processes import DISTTEST, PROGRAMS

SUITE = PROGRAMS / "torch_suite.py"
OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def run(program: Sequence[str], tests: Sequence[object]) -> tuple[float, dict[str, str]]:
    with tempfile.NamedTemporaryFile() as xml:
        seconds = processes.run((*program, *tests, f"--junitxml={xml.name}"), {}, exit_codes=(0, 1))
        return seconds, {
            case.get("name", ""): next(
                (OUTCOMES[c.tag] for c in case if c.tag in OUTCOMES), "passed"
            )
            for case in ElementTree.parse(xml.name).iter("testcase")
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="compare every Nth test")
    every = parser.parse_args().every
    our_seconds, ours = run(DISTTEST, [SUITE])
    tests: Sequence[object] = [SUITE]
    if every > 1:
        tests = [f"{SUITE}::TestSpawned::{name}" for name in list(ours)[::every]]
        our_seconds, ours = run(DISTTEST, tests)
    their_seconds, theirs = run((sys.executable, "-m", "pytest"), tests)
    different = [name for name in {**theirs, **ours} if theirs.get(name) != ours.get(name)]
    for name in different:
        print(f"{name}: {theirs.get(name)} under torch's harness, {ours.get(name)} under disttest")
    print(f"{len(ours)} tests, {dict(collections.Counter(ours.values()))}, {len(different)} differ")
    ratio = their_seconds / our_seconds
    print(f"torch's harness {their_seconds:.0f} s, disttest {our_seconds:.0f} s: {ratio:.1f} times")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()
