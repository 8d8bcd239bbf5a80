"""Gathers a CI run's JUnit files and counts them.

results.py collect FOLDER          copies in the files that Bazel's events, FOLDER/*.json, name
results.py count FOLDER [STEP...]  prints the totals, given the steps that failed
"""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def collect(folder: Path) -> None:
    """Copies, since bazel-testlogs also holds older results and later steps write there."""
    lines = [line for log in folder.glob("*.json") for line in log.read_text("utf-8").splitlines()]
    for number, line in enumerate(lines):
        for output in json.loads(line).get("testResult", {}).get("testActionOutput", []):
            if output["name"] == "test.xml":
                shutil.copyfile(unquote(urlparse(output["uri"]).path), folder / f"{number}.xml")


def outcome(case: ElementTree.Element) -> str:
    children = {child.tag for child in case}
    if children & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in children else "passed"


def count(folder: Path, failed_steps: list[str]) -> int:
    totals = Counter(
        outcome(case)
        for path in folder.glob("*.xml")
        for case in ElementTree.parse(path).iter("testcase")
    )
    if failed_steps:
        print("Failed steps:", ", ".join(failed_steps))
    # A step can fail outside any test case, and the last line must not read as a pass then.
    failed = max(totals["failed"], len(failed_steps))
    print(f"{totals['passed']} passed, {failed} failed, {totals['skipped']} skipped")
    return 1 if failed or not totals["passed"] else 0


if __name__ == "__main__":
    command, folder, *steps = sys.argv[1:]
    sys.exit(collect(Path(folder)) if command == "collect" else count(Path(folder), steps))
