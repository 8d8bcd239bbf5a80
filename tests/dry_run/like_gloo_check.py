"""On random programs at world size 4, a dry run gives the verdicts of real gloo.

FIRST_SEED and PROGRAMS choose other programs than the usual ones.
"""

import os
import re

from tests.dry_run.expectations import SCENARIOS
from tests.support.runs import run_disttest

VARIABLES = {"FIRST_SEED": 0, "PROGRAMS": 30}


def verdicts(backend):
    variables = {name: os.environ.get(name, usual) for name, usual in VARIABLES.items()}
    options = (f"--backend={backend}", "--world-size=4", "--case-timeout=30")
    run = run_disttest(SCENARIOS / "random_programs.py", *options, env=variables)
    assert len(run.cases) == int(variables["PROGRAMS"]), run.output
    return {re.findall(r"\d+", name)[0]: verdict(case) for name, case in run.cases.items()}


def verdict(case):
    """The outcome; and for a failure whether calls disagree, or else the kind."""
    if case.outcome != "failed":
        return case.outcome
    return "mismatch" if "mismatched " in case.text else re.search(r": (\w+)", case.first_line)[1]


def test_verdicts_equal_those_of_gloo():
    real = verdicts("gloo")
    assert {"passed", "Deadlock", "mismatch"} <= set(real.values())
    assert verdicts("dry_run") == real
