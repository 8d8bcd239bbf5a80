"""The files of examples/findings. Each has a bug, the first line of its report, and its fix."""

import dataclasses
import re
from pathlib import Path

from tests.support.runs import ROOT, Case


@dataclasses.dataclass
class Example:
    path: Path
    source: str
    ranks: str
    kind: str
    words: str

    @property
    def name(self):
        return self.path.stem

    @property
    def start(self):
        """How the report on its bug begins."""
        return f"{self.ranks}: {self.kind}"

    def cases(self, cases):
        """Its test_bug and test_fixed among the cases of a run."""
        own = {name: case for name, case in cases.items() if self.name in case.classname.split(".")}
        return [
            next((case for name, case in own.items() if test in name), Case("not run"))
            for test in ("test_bug", "test_fixed")
        ]


def read_all():
    examples = []
    for path in sorted((ROOT / "examples" / "findings").glob("*.py")):
        source = path.read_text("utf-8")
        report = re.search(r'^REPORT = "(ranks? [^:]+): (\w+): (.*)"', source, re.M)
        assert report, f'{path.name} needs a line like REPORT = "rank 1: Deadlock: some words"'
        examples.append(Example(path, source, *report.groups()))
    return examples
