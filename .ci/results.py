"""results.py FOLDER: prints the totals of the CI run whose results are there."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def junit_files(folder: Path) -> Iterator[Path]:
    """Bazel's are those that its events name, since bazel-testlogs also holds older ones."""
    yield from folder.glob("*.xml")
    for log in folder.glob("*.json"):
        for line in log.read_text("utf-8").splitlines():
            for output in json.loads(line).get("testResult", {}).get("testActionOutput", []):
                if output["name"] == "test.xml":
                    yield Path(unquote(urlparse(output["uri"]).path))


def outcome(case: ElementTree.Element) -> str:
    children = {child.tag for child in case}
    if children & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in children else "passed"


def count(folder: Path) -> int:
    cases = (c for path in junit_files(folder) for c in ElementTree.parse(path).iter("testcase"))
    totals = Counter(map(outcome, cases))
    failed_steps = sorted(path.stem for path in folder.glob("*.failed"))
    if failed_steps:
        print("Failed steps:", ", ".join(failed_steps))
    # A step can fail outside any test case, and the last line must not read as a pass then.
    failed = max(totals["failed"], len(failed_steps))
    print(f"{totals['passed']} passed, {failed} failed, {totals['skipped']} skipped")
    return 1 if failed or not totals["passed"] else 0


if __name__ == "__main__":
    sys.exit(count(Path(sys.argv[1])))
