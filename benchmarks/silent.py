"""Counts the silent bugs that --sanitize catches, and the legal twins that it fails or warns of."""

import argparse
import collections
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import processes
import silent_programs

TARGET = 0.95


def first_lines(source: str) -> dict[str, str]:
    """Of each test's failure; empty for a test that passed."""
    with tempfile.TemporaryDirectory() as folder:
        tests, results = Path(folder, "silent_test.py"), Path(folder, "results.xml")
        tests.write_text(source, "utf-8")
        options = ("--sanitize", "-Werror::disttest.CollectiveWarning", f"--junitxml={results}")
        processes.run((*processes.DISTTEST, *options, tests), {}, exit_codes=(0, 1))
        return {
            case.attrib["name"].partition("[")[0]: "".join(
                child.attrib["message"].partition("\n")[0] or child.tag
                for child in case
                if child.tag in ("failure", "error", "skipped")
            )
            for case in ElementTree.parse(results).iter("testcase")
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bugs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    source, due = silent_programs.write(options.bugs, options.seed)
    seen = first_lines(source)
    counts: collections.Counter[str] = collections.Counter()
    for name, finding in due.items():
        if finding and finding in seen[name]:
            counts["caught"] += 1
        elif finding or seen[name]:
            counts["missed" if finding else "false alarms"] += 1
            print(f"{name}: {seen[name] or 'passed'}")
    print(f"{counts['caught']} of {options.bugs} caught; {counts['false alarms']} false alarms")
    return int(counts["caught"] < TARGET * options.bugs or counts["false alarms"] > 0)


if __name__ == "__main__":
    sys.exit(main())
